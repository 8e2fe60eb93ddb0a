"""The spellings of the numbers within bounds, as a regex.

A reader takes `7` as an exact integer but `7.0` as the nearest float, so the two get bounds of their own. Rounding
keeps order: a decimal that lies between the spellings of two valid floats is read as a valid float.
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache

from stopping.formats.limits import MAX_LISTED_MULTIPLES, MAX_MODULUS, MAX_REMAINDERS, FormatError
from stopping.formats.regexes import EMPTY, NOTHING, RegexTable
from stopping.regex.characters import ranges_of

INTEGER_DIGITS = 40
# Up to this many digits, a float holds a decimal's value apart from every other's.
EXACT_DIGITS = 15
# A bound is rounded inward to this many places. Anything smaller is written with an exponent.
_LEAST_PLACES, _MOST_PLACES = 24, 100
_MAX_EXPONENT = 307


@dataclass(frozen=True)
class Bounds:
    """Each bound is its value and whether it is exclusive."""

    lower: tuple[float, bool] | None = None
    upper: tuple[float, bool] | None = None
    multiples: tuple[float, ...] = ()
    integer: bool = False

    def within(self, value: float) -> bool:
        if self.lower and (value <= self.lower[0] if self.lower[1] else value < self.lower[0]):
            return False
        return not (self.upper and (value >= self.upper[0] if self.upper[1] else value > self.upper[0]))

    def admits(self, value: float) -> bool:
        """Whether validators agree that `value` is valid, be their division decimal or binary."""
        if not self.within(value) or (self.integer and value != int(value)):
            return False
        return all(
            _decimal(value) % _decimal(step) == 0 and (isinstance(step, int) or (value / step).is_integer())
            for step in self.multiples
        )


def number_regex(regexes: RegexTable, bounds: Bounds) -> int:
    if bounds.multiples:
        return _multiples(regexes, bounds)
    least = _magnitude(bounds)
    low, high = _scaled(bounds, 0, max(INTEGER_DIGITS, least + 1))
    integers = _signed(regexes, low, high, lambda a, b: _decimals(regexes, a, b, 0, whole=True))
    if bounds.integer:
        return integers
    first, last = _innermost(bounds.lower, 1), _innermost(bounds.upper, -1)
    if first > last:
        return integers
    written = [Decimal(repr(bound[0])) for bound in (bounds.lower, bounds.upper) if bound]
    places = min(max([_LEAST_PLACES, *(1 - int(bound.as_tuple().exponent) for bound in written)]), _MOST_PLACES)
    scale, cap = 10**places, 10 ** (INTEGER_DIGITS + places) - 1
    low, high = max(math.ceil(_decimal(first) * scale), -cap), min(math.floor(_decimal(last) * scale), cap)
    digits = regexes.repeat(_digit(regexes), 0, None)
    fractions = _signed(regexes, low, high, lambda a, b: _decimals(regexes, a, b, places, tail=digits))
    plain = regexes.either([integers, fractions])
    negative = regexes.then(regexes.literal("-"), _scientific(regexes, -last, -first))
    spellings = [plain, _scientific(regexes, first, last), negative]
    if bounds == Bounds():
        sign = regexes.repeat(regexes.one_of(ranges_of("+-")), 0, 1)
        spellings.append(
            regexes.then(plain, regexes.one_of(ranges_of("eE")), sign, regexes.repeat(_digit(regexes), 1, 2))
        )
    return regexes.either(spellings)


def _multiples(regexes: RegexTable, bounds: Bounds) -> int:
    steps = [_decimal(step) for step in bounds.multiples] + [Fraction(1)] * bounds.integer
    step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    places = next(n for n in range(400) if (step * 10**n).denominator == 1)
    modulus, zeros = int(step * 10**places), 0
    digits = EXACT_DIGITS if places else max(EXACT_DIGITS, _magnitude(bounds) + 1, len(str(modulus)) + 1)
    low, high = _scaled(bounds, places, digits)
    while not places and modulus % 10 ** (zeros + 1) == 0:
        zeros += 1
    unit = 10**zeros
    padding = regexes.repeat(regexes.literal("0"), 0, None)
    point = not bounds.integer and digits == EXACT_DIGITS

    def magnitudes(first: int, last: int) -> int:
        if places:
            return _decimals(regexes, first, last, places, modulus, whole=True, tail=padding)
        head = _decimals(regexes, max(-(-first // unit), 1), last // unit, 0, modulus // unit, whole=True)
        whole = regexes.either(
            [regexes.then(head, regexes.literal("0" * zeros)), NOTHING if first else regexes.literal("0")]
        )
        return regexes.then(whole, regexes.repeat(regexes.then(regexes.literal(".0"), padding), 0, int(point)))

    exact = all(Fraction(step) == _decimal(step) for step in bounds.multiples)
    # Factors of 2 and 5 concern the last few digits only. The rest needs a state for each remainder at every digit.
    if exact and modulus // unit <= MAX_MODULUS and modulus // math.gcd(modulus, unit * 10**10) <= MAX_REMAINDERS:
        return _signed(regexes, low, high, magnitudes)
    # The bounds' own floats may lie a hair inside their spellings, so look one step further.
    listed = range((low // modulus) * modulus, high + modulus + 1, modulus)
    if (high - low) // modulus > MAX_LISTED_MULTIPLES:
        reason = "is too large a divisor" if exact else "is not exact in binary, so validators disagree on it"
        raise FormatError(
            f"multipleOf {bounds.multiples[-1]} {reason}: count in whole units with an integer, or set a minimum and "
            f"a maximum at most {MAX_LISTED_MULTIPLES - 1} steps apart"
        )
    return _trie(regexes, [text for value in listed for text in _spellings(value, places, bounds)])


def _spellings(scaled: int, places: int, bounds: Bounds) -> Iterator[str]:
    whole, fraction = divmod(abs(scaled), 10**places)
    head, digits = "-" * (scaled < 0) + str(whole), str(fraction).zfill(places).rstrip("0")
    if not digits and bounds.admits(int(head)):
        yield head
    if not bounds.integer and bounds.admits(float(f"{head}.{digits}")):
        for length in range(max(len(digits), 1), max(places, 1) + 1):
            yield f"{head}.{digits.ljust(length, '0')}"


def _trie(regexes: RegexTable, words: list[str]) -> int:
    rests: defaultdict[str, list[str]] = defaultdict(list)
    for word in words:
        rests[word[:1]].append(word[1:])
    return regexes.either(
        [regexes.then(regexes.literal(c), _trie(regexes, r)) if c else EMPTY for c, r in rests.items()]
    )


def _decimals(
    regexes: RegexTable, low: int, high: int, places: int, modulus: int = 1, whole: bool = False, tail: int = NOTHING
) -> int:
    """The unsigned decimals that, times 10**places, are multiples of `modulus` from `low` to `high`.

    `whole` allows those with no point. `tail` is what may follow the last place, and with none there is no point.
    """
    if low > high:
        return NOTHING
    (low_whole, low_part), (high_whole, high_part) = (_split(bound, places) for bound in (low, high))
    zeros = regexes.repeat(regexes.literal("0"), 0, None)

    def branch(after: Callable[[str], int], digits: str = "0123456789") -> int:
        grouped: defaultdict[int, str] = defaultdict(str)
        for digit in digits:
            grouped[after(digit)] += digit
        return regexes.either([regexes.then(regexes.one_of(ranges_of(group)), rest) for rest, group in grouped.items()])

    def may_stop(place: int, at_low: bool, remainder: int) -> bool:
        return not (at_low and low_part[place:].strip("0")) and remainder * 10 ** (places - place) % modulus == 0

    @cache
    def fraction(place: int, at_low: bool, at_high: bool, remainder: int) -> int:
        if place == places:
            return NOTHING if remainder else zeros if at_high else tail
        if place and modulus == 1 and tail != zeros and not at_low and not at_high:
            return tail

        def after(digit: str) -> int:
            if (at_low and digit < low_part[place]) or (at_high and digit > high_part[place]):
                return NOTHING
            still_low, still_high = at_low and digit == low_part[place], at_high and digit == high_part[place]
            return fraction(place + 1, still_low, still_high, (remainder * 10 + int(digit)) % modulus)

        return regexes.either([branch(after), EMPTY if place and may_stop(place, at_low, remainder) else NOTHING])

    def ended(count: int, to_low: int, to_high: int, remainder: int) -> int:
        to_low = to_low if count == len(low_whole) else count - len(low_whole)
        to_high = to_high if count == len(high_whole) else count - len(high_whole)
        if to_low < 0 or to_high > 0:
            return NOTHING
        parts = [EMPTY] if whole and may_stop(0, to_low == 0, remainder) else []
        if tail != NOTHING:
            parts.append(regexes.then(regexes.literal("."), fraction(0, to_low == 0, to_high == 0, remainder)))
        return regexes.either(parts)

    def extended(count: int, to_low: int, to_high: int, remainder: int, digit: str) -> tuple[int, int, int, int]:
        """`to_low` and `to_high` compare the digits so far with as many digits of each bound."""
        to_low = (to_low or _compare(digit, low_whole[count])) if count < len(low_whole) else 1
        return count + 1, to_low, to_high or _compare(digit, high_whole[count]), (remainder * 10 + int(digit)) % modulus

    # Found a digit at a time and built from the last digit back, since a bound may be too long to recurse along.
    layers = [{extended(0, 0, 0, 0, digit) for digit in "123456789"}]
    while len(layers) < len(high_whole):
        layers.append({extended(*state, digit) for state in layers[-1] for digit in "0123456789"})
    built: dict[tuple[int, int, int, int], int] = {}

    def longer(state: tuple[int, int, int, int], digits: str = "0123456789") -> int:
        return branch(lambda digit: built[extended(*state, digit)], digits) if state[0] < len(high_whole) else NOTHING

    for layer in reversed(layers):
        for state in sorted(layer):
            built[state] = regexes.either([ended(*state), longer(state)])
    zero = regexes.then(regexes.literal("0"), ended(*extended(0, 0, 0, 0, "0")))
    return regexes.either([zero, longer((0, 0, 0, 0), "123456789")])


def _scientific(regexes: RegexTable, first: float, last: float) -> int:
    """`d.ddde±n`, for each n whose whole decade is within the bounds."""
    decades = [
        n for n in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1) if first <= float(f"1e{n}") < float(f"1e{n + 1}") <= last
    ]
    if not decades:
        return NOTHING
    exponents = []
    for sign, low, high in (
        ("", decades[0], decades[-1]),
        ("+", decades[0], decades[-1]),
        ("-", -decades[-1], -decades[0]),
    ):
        padded = regexes.then(regexes.literal("0"), _decimals(regexes, max(low, 0), min(high, 9), 0, whole=True))
        plain = _decimals(regexes, max(low, 0), high, 0, whole=True)
        exponents.append(regexes.then(regexes.literal(sign), regexes.either([plain, padded])))
    point = regexes.repeat(regexes.then(regexes.literal("."), regexes.repeat(_digit(regexes), 1, None)), 0, 1)
    return regexes.then(
        regexes.one_of(ranges_of("123456789")), point, regexes.one_of(ranges_of("eE")), regexes.either(exponents)
    )


def _signed(regexes: RegexTable, low: int, high: int, magnitudes: Callable[[int, int], int]) -> int:
    if low > high:
        return NOTHING
    negative = regexes.then(regexes.literal("-"), magnitudes(max(-high, 0), -low)) if low < 0 else NOTHING
    return regexes.either([negative, magnitudes(max(low, 0), high) if high >= 0 else NOTHING])


def _scaled(bounds: Bounds, places: int, digits: int) -> tuple[int, int]:
    """The first and last valid values, in units of 10**-places, that have at most `digits` digits."""
    ends = []
    for bound, sign in ((bounds.lower, -1), (bounds.upper, 1)):
        end = 10**digits - 1
        if bound:
            exact = sign * Fraction(bound[0]) * 10**places
            end = min(end, math.ceil(exact) - 1 if bound[1] else math.floor(exact))
        ends.append(sign * end)
    return ends[0], ends[1]


def _innermost(bound: tuple[float, bool] | None, inward: int) -> float:
    """The valid float nearest to a bound."""
    if bound is None:
        return -inward * sys.float_info.max
    value = float(bound[0])
    outside = inward * value < inward * bound[0] or (bound[1] and value == bound[0])
    return math.nextafter(value, inward * math.inf) if outside else value


def _magnitude(bounds: Bounds) -> int:
    """The digits of the valid integer nearest to zero."""
    return len(str(int(max(0, bounds.lower[0] if bounds.lower else 0, -bounds.upper[0] if bounds.upper else 0))))


def _split(scaled: int, places: int) -> tuple[str, str]:
    whole, part = divmod(scaled, 10**places)
    return str(whole), str(part).zfill(places)


def _decimal(value: float) -> Fraction:
    return Fraction(repr(value))


def _digit(regexes: RegexTable) -> int:
    return regexes.one_of(ranges_of("0123456789"))


def _compare(one: str, other: str) -> int:
    return (one > other) - (one < other)

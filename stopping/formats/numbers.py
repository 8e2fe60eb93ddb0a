"""Build the regex of the JSON numbers that satisfy a schema's bounds and `multipleOf`.

A JSON parser reads `7` as an exact integer but `7.0` as the nearest float, so the two forms get separate bounds.
Rounding preserves order, so a decimal that lies between the spellings of two valid floats is read as a valid float.

Multiples are exact in decimal: 19.99 is a multiple of 0.01, though a validator that divides floats finds a remainder.
They have no more digits than a float holds, so parsing one and printing it again gives the same multiple.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction
from functools import partial

from stopping.formats.decimals import DIGITS, EXACT_DIGITS, Decimals, states_needed
from stopping.formats.limits import MAX_DIVISION_STATES, MAX_LISTED_MULTIPLES
from stopping.formats.regexes import NOTHING, RegexTable
from stopping.regex.characters import ranges_of

INTEGER_DIGITS = 40
# Every 64-bit integer fits.
_INTEGER_MULTIPLE_DIGITS = 20
# A bound is rounded inward to this many places. Anything smaller is written with an exponent.
_LEAST_PLACES, _MOST_PLACES = 24, 100
_MAX_EXPONENT = 307
# A multiple takes no higher exponent, or a model that meant 1.234 in cents could be led on to write 1.234e1.
_MAX_MULTIPLE_EXPONENT = -3


@dataclass(frozen=True)
class Bounds:
    """Each bound is its value and whether it is exclusive. No value is a multiple of one of `non_multiples`."""

    lower: tuple[float, bool] | None = None
    upper: tuple[float, bool] | None = None
    multiples: tuple[float, ...] = ()
    integer: bool = False
    non_multiples: tuple[float, ...] = ()

    def within(self, value: float) -> bool:
        """Whether `value` lies between the bounds, and outside the gaps that `non_multiples` leave."""
        if self.lower and (value <= self.lower[0] if self.lower[1] else value < self.lower[0]):
            return False
        if self.upper and (value >= self.upper[0] if self.upper[1] else value > self.upper[0]):
            return False
        return all(_decimal(value) % _decimal(step) for step in self.non_multiples)

    def admits(self, value: float) -> bool:
        if not self.within(value) or (self.integer and value != int(value)):
            return False
        return not any(_decimal(value) % _decimal(step) for step in self.multiples)


def number_regex(regexes: RegexTable, bounds: Bounds) -> int:
    # Keyed by `repr`, because bounds of 2 and 2.0 compare equal but do not allow the same numbers.
    return regexes.shared(repr(bounds), partial(_number_regex, bounds))


def lowered_ceiling(bounds: Bounds) -> int | None:
    """The magnitude past which valid numbers are barred, if dividing them all would need too many states."""
    bounds = _simplified(bounds)
    if not (bounds.multiples or bounds.non_multiples):
        return None
    step, barred, places = _divisors(bounds)
    wanted, reach = _reach(bounds, step, barred, places)
    return None if _scaled(bounds, places, wanted) == _scaled(bounds, places, reach) else int(reach // 10**places)


def _simplified(bounds: Bounds) -> Bounds:
    """Without the divisors that every integer has."""
    return replace(bounds, multiples=tuple(s for s in bounds.multiples if not bounds.integer or 1 % _decimal(s)))


def _number_regex(bounds: Bounds, regexes: RegexTable) -> int:
    bounds = _simplified(bounds)
    if bounds.multiples or bounds.non_multiples:
        return _multiples(regexes, bounds)
    digits = max(INTEGER_DIGITS, len(str(_nearest(bounds))) + 1, _stated_digits(bounds))
    low, high = _scaled(bounds, 0, 10**digits - 1)
    integers = _signed(regexes, low, high, lambda a, b: Decimals(a, b, pointed=False).regex(regexes))
    first, last = _innermost(bounds.lower, 1), _innermost(bounds.upper, -1)
    if bounds.integer or first > last:
        return integers
    places = min(max([_LEAST_PLACES, *(1 + _places(b[0]) for b in (bounds.lower, bounds.upper) if b)]), _MOST_PLACES)
    scale, cap = 10**places, 10 ** (INTEGER_DIGITS + places)
    low, high = math.ceil(_decimal(first) * scale), math.floor(_decimal(last) * scale)
    fractions = _signed(regexes, low, high, lambda a, b: _up_to(cap, Decimals(a, b, places, bare=False)).regex(regexes))
    plain = regexes.either([integers, fractions])
    negative = regexes.then(regexes.literal("-"), _scientific(regexes, -last, -first))
    spellings = [plain, _scientific(regexes, first, last), negative]
    if bounds == Bounds():
        sign = regexes.repeat(regexes.one_of(ranges_of("+-")), 0, 1)
        digits = regexes.repeat(regexes.one_of(ranges_of(DIGITS)), 1, 2)
        spellings.append(regexes.then(plain, regexes.one_of(ranges_of("eE")), sign, digits))
    return regexes.either(spellings)


def _multiples(regexes: RegexTable, bounds: Bounds) -> int:
    step, barred, needed = _divisors(bounds)
    places = needed if step else needed + _LEAST_PLACES
    modulus = int(step * 10**places) if step else 1
    others = tuple(int(other * 10**places) for other in barred)
    _, reach = _reach(bounds, step, barred, needed)
    low, high = _scaled(bounds, places, reach * 10 ** (places - needed))
    every = Decimals(low, high, places, modulus, others, pointed=not bounds.integer, exact=True)
    return _signed(regexes, low, high, partial(_spelled_multiples, regexes, every))


def _divisors(bounds: Bounds) -> tuple[Fraction | None, list[Fraction], int]:
    """The one step that divides every value, the steps that divide none, and the decimal places that they need."""
    step, barred = None, [_decimal(other) for other in bounds.non_multiples]
    if steps := [*map(_decimal, bounds.multiples), *[Fraction(1)] * bounds.integer]:
        step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
        # The multiples of `step` that another number divides are the multiples of one larger step.
        barred = [step * (other / step).numerator for other in barred]
    places = next(n for n in range(400) if all((each * 10**n).denominator == 1 for each in (step or 1, *barred)))
    return step, barred, places


def _reach(bounds: Bounds, step: Fraction | None, barred: list[Fraction], places: int) -> tuple[int, int]:
    """The largest magnitude that should be allowed and the largest that can be, in units of 10**-places."""
    moduli = [int(divisor * 10**places) for divisor in (step, *barred) if divisor]
    if all(isinstance(divisor, int) for divisor in (*bounds.multiples, *bounds.non_multiples)):
        digits = max(_INTEGER_MULTIPLE_DIGITS, _stated_digits(bounds))
    else:
        # With more digits, dividing floats would find no remainder where there is one.
        digits = EXACT_DIGITS + (0 if bounds.non_multiples else places)
    nearest: int = _nearest(bounds) * 10**places
    digits = max(digits, len(str(max(nearest, *moduli))) + 1)
    if bounds.lower and bounds.upper:
        farthest = math.ceil(max(-_decimal(bounds.lower[0]), _decimal(bounds.upper[0])) * 10**places)
        width = (_decimal(bounds.upper[0]) - _decimal(bounds.lower[0])) * 10**places
        if width <= MAX_LISTED_MULTIPLES * min(moduli) and not bounds.non_multiples:
            return farthest, farthest
    wanted = nearest + 10**digits - 1
    # A lexer has no arithmetic, so it needs a state for each remainder at each digit.
    while states_needed(math.lcm(*moduli), digits) > MAX_DIVISION_STATES:
        digits -= 1
    return wanted, nearest + 10**digits - 1


def _spelled_multiples(regexes: RegexTable, every: Decimals, low: int, high: int) -> int:
    spellings = [replace(every, low=low, high=high).regex(regexes)]
    for places in range(every.places + _MAX_MULTIPLE_EXPONENT + 1):
        mantissas = replace(every, low=max(low, 10**places), high=min(high, 10 ** (places + 1) - 1), places=places)
        exponent = places - every.places
        spellings.append(regexes.then(mantissas.regex(regexes), _exponents(regexes, exponent, exponent)))
    return regexes.either(spellings)


def _scientific(regexes: RegexTable, first: float, last: float) -> int:
    """`d.ddde±n`, from `first` to `last`."""
    first, last = max(first, float(f"1e-{_MAX_EXPONENT}")), min(last, float(f"1e{_MAX_EXPONENT + 1}"))
    if first > last:
        return NOTHING
    lowest, highest = (Decimal(repr(end)).adjusted() for end in (first, last))
    spellings, unit = [], 10**_LEAST_PLACES
    # Only the first decade and the last can lie partly outside the bounds.
    for start, end in ((lowest, lowest), (lowest + 1, highest - 1), (highest, highest)):
        if start <= end:
            low = max(math.ceil(_decimal(first) / Fraction(10) ** start * unit), unit)
            high = math.floor(_decimal(last) / Fraction(10) ** end * unit)
            mantissas = _up_to(10 * unit, Decimals(low, high, _LEAST_PLACES)).regex(regexes)
            spellings.append(regexes.then(mantissas, _exponents(regexes, start, end)))
    return regexes.either(spellings)


def _up_to(limit: int, decimals: Decimals) -> Decimals:
    """`decimals`, restricted to values below `limit`."""
    return decimals if decimals.high < limit else replace(decimals, high=limit - 1, open_ended=True)


def _exponents(regexes: RegexTable, first: int, last: int) -> int:
    ways = []
    for sign, low, high in (("", first, last), ("+", first, last), ("-", -last, -first)):
        plain = Decimals(max(low, 0), high, pointed=False)
        padded = regexes.then(regexes.literal("0"), replace(plain, high=min(high, 9)).regex(regexes))
        ways.append(regexes.then(regexes.literal(sign), regexes.either([plain.regex(regexes), padded])))
    return regexes.then(regexes.one_of(ranges_of("eE")), regexes.either(ways))


def _signed(regexes: RegexTable, low: int, high: int, magnitudes: Callable[[int, int], int]) -> int:
    if low > high:
        return NOTHING
    negative = magnitudes(max(-high, 0), -low) if low < 0 else NOTHING
    positive = negative if low == -high < 0 else magnitudes(max(low, 0), high) if high >= 0 else NOTHING
    return regexes.either([regexes.then(regexes.literal("-"), negative), positive])


def _scaled(bounds: Bounds, places: int, reach: int) -> tuple[int, int]:
    """The first and last valid values, in units of 10**-places, of a magnitude up to `reach`."""
    ends = []
    for bound, sign in ((bounds.lower, -1), (bounds.upper, 1)):
        end = reach
        if bound:
            # An integer is compared with a large float's exact value, and a short decimal as if with its spelling.
            exact = sign * (Fraction(bound[0]) if abs(bound[0]) >= 2**53 else _decimal(bound[0])) * 10**places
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


def _nearest(bounds: Bounds) -> int:
    """The whole part of the magnitude that is nearest to zero."""
    return int(max(0, bounds.lower[0] if bounds.lower else 0, -bounds.upper[0] if bounds.upper else 0))


def _stated_digits(bounds: Bounds) -> int:
    """The digits of the longest integer bound, such as 2**256. A float such as 1e308 only means "no bound"."""
    ends = [bound[0] for bound in (bounds.lower, bounds.upper) if bound]
    return max((len(str(abs(end))) for end in ends if isinstance(end, int)), default=0)


def _places(value: float) -> int:
    return -int(Decimal(repr(value)).as_tuple().exponent)


def _decimal(value: float) -> Fraction:
    return Fraction(repr(value))

"""The unsigned decimals in a range that are multiples of one number and of no others, as a regex.

All arithmetic is on integers, in units of the last decimal place. The regex is built as an acyclic automaton, a digit
at a time. Prefixes that allow the same continuations share a state, represented by the first such prefix found.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from stopping.formats.limits import MAX_STATES, TooComplex
from stopping.formats.regexes import EMPTY, NOTHING, RegexTable
from stopping.regex.characters import ranges_of

DIGITS = "0123456789"
# Decimals with up to this many significant digits all map to different floats.
EXACT_DIGITS = 15


@dataclass(frozen=True)
class Decimals:
    """The values from `low` to `high`, in units of 10**-places, that `modulus` divides and none of `barred` does.

    `bare` allows those with no point, and `pointed` those with one. If `exact`, only zeros follow the last place or
    the last digit that a float holds. Otherwise any digits may follow the last place, but after `high` only zeros may,
    unless the range is `open_ended`.
    """

    low: int
    high: int
    places: int = 0
    modulus: int = 1
    barred: tuple[int, ...] = ()
    bare: bool = True
    pointed: bool = True
    exact: bool = False
    open_ended: bool = False

    def regex(self, regexes: RegexTable) -> int:
        return _Builder(regexes, self).build() if self.low <= self.high else NOTHING


def states_needed(modulus: int, digits: int) -> int:
    """About how many states tell the multiples of `modulus` from the other numbers of up to `digits` digits."""
    # The factors 2 and 5 concern the last digits only (Alexeev, "Minimal DFA for testing divisibility").
    remainders = [modulus // math.gcd(modulus, 10**last) for last in range(digits + 1)]
    ends = [min(10**last * count // modulus, count) for last, count in enumerate(remainders)]
    width = min(*(count + sum(ends[:last]) for last, count in enumerate(remainders)), 10**digits // modulus + 1)
    return sum(min(10**read, width, 10 ** (digits - read)) for read in range(digits))


class _Prefix(NamedTuple):
    """Digits as one integer, and how many of them follow the point, if it has been written."""

    value: int
    place: int | None = None


class _Builder:
    def __init__(self, regexes: RegexTable, decimals: Decimals) -> None:
        self._regexes, self._decimals = regexes, decimals
        self._moduli = (decimals.modulus, *decimals.barred)
        self._digit, self._point = regexes.one_of(ranges_of(DIGITS)), regexes.literal(".")
        self._unchecked = self._moduli == (1,) and not (decimals.exact and decimals.pointed)
        # Digits past the last place would take a value at `high` beyond it.
        self._end = decimals.high + (decimals.open_ended or not decimals.pointed)
        # A divisor such as 0.3333333333333333 is itself a multiple.
        self._significant = max(EXACT_DIGITS, len(str(decimals.modulus).rstrip("0")))
        self._unit: int = 10**decimals.places
        self._low_digits, self._high_digits = (len(str(end // self._unit)) for end in (decimals.low, decimals.high))

    def build(self) -> int:
        """Build the regex from the last digit back, in a loop: a bound may have too many digits for recursion."""
        first = {digit: _Prefix(int(digit)) for digit in DIGITS}
        layer: dict[Hashable, _Prefix] = {}
        start = self._moves(first, layer)
        layers: list[dict[Hashable, tuple[int, dict[str, Hashable]]]] = []
        found = 0
        while layer:
            if (found := found + len(layer)) > MAX_STATES:
                raise TooComplex("multipleOf needs too many states: use a smaller divisor, or closer bounds")
            following: dict[Hashable, _Prefix] = {}
            layers.append({state: self._explore(prefix, following) for state, prefix in layer.items()})
            layer = following
        built: dict[Hashable, int] = {}
        for explored in reversed(layers):
            built = {state: self._joined(end, moves, built) for state, (end, moves) in explored.items()}
        return self._joined(NOTHING, start, built)

    def _joined(self, end: int, moves: dict[str, Hashable], built: dict[Hashable, int]) -> int:
        regexes = self._regexes
        grouped: defaultdict[int, str] = defaultdict(str)
        for character, state in moves.items():
            grouped[built[state]] += character
        return regexes.either([end, *(regexes.then(regexes.one_of(ranges_of(c)), rest) for rest, c in grouped.items())])

    def _moves(self, longer: dict[str, _Prefix], layer: dict[Hashable, _Prefix]) -> dict[str, Hashable]:
        moves = {character: state for character, prefix in longer.items() if (state := self._state(prefix))}
        for character, state in moves.items():
            layer.setdefault(state, longer[character])
        return moves

    def _explore(self, prefix: _Prefix, following: dict[Hashable, _Prefix]) -> tuple[int, dict[str, Hashable]]:
        """What may follow a prefix: a regex that needs no more states, or a character that leads to one."""
        regexes, decimals, (value, place) = self._regexes, self._decimals, prefix
        spans = self._spans(prefix)
        # Where every digit will do, a counted repeat makes a far smaller grammar than a state for each digit.
        free = self._unchecked and decimals.low <= value * spans[0] and (value + 1) * spans[-1] <= self._end
        if place is None:
            if free:
                more = (len(str(span // self._unit)) - 1 for span in (spans[0], spans[-1]))
                return regexes.then(regexes.repeat(self._digit, *more), self._any_fraction()), {}
            longer = {digit: _Prefix(value * 10 + int(digit)) for digit in DIGITS} if value else {}
            if decimals.pointed and not (decimals.exact and value >= 10**EXACT_DIGITS):
                longer["."] = _Prefix(value, 0)
            return EMPTY if decimals.bare and self._holds(value * self._unit) else NOTHING, self._moves(
                longer, following
            )
        least = int(place == 0)
        if free:
            return regexes.repeat(self._digit, least, None), {}
        holds = self._holds(value * spans[0])
        if not self._room(prefix):
            return regexes.repeat(regexes.literal("0"), least, None) if holds else NOTHING, {}
        longer = {digit: _Prefix(value * 10 + int(digit), place + 1) for digit in DIGITS}
        return EMPTY if holds and place else NOTHING, self._moves(longer, following)

    def _any_fraction(self) -> int:
        regexes, decimals = self._regexes, self._decimals
        fraction = regexes.then(self._point, regexes.repeat(self._digit, 1, None)) if decimals.pointed else NOTHING
        return regexes.either([fraction, EMPTY if decimals.bare else NOTHING])

    def _state(self, prefix: _Prefix) -> Hashable:
        """A key for what may follow a prefix, or None if nothing may.

        For each length that the number may have, the key holds the distances to the bounds and to the next multiples.
        """
        low, value = self._decimals.low, prefix.value
        ways = []
        for span in self._spans(prefix):
            first = value * span
            gaps = [gap if (gap := -first % modulus) < span else None for modulus in self._moduli]
            if gaps[0] is not None:
                ways.append((span, max(low - first, 0), min(self._end - first, span), *gaps))
        return (prefix.place, self._room(prefix), *ways) if ways else None

    def _spans(self, prefix: _Prefix) -> list[int]:
        """For each length within the bounds, how many values of that length start with the prefix."""
        decimals, (value, place) = self._decimals, prefix
        if place is not None:
            spans = [10 ** (decimals.places - place)]
        elif value:
            read = len(str(value))
            more = range(max(self._low_digits - read, 0), self._high_digits - read + 1)
            spans = [self._unit * 10**digits for digits in more]
        else:
            spans = [self._unit]
        return [span for span in spans if value * span <= decimals.high and decimals.low < (value + 1) * span]

    def _room(self, prefix: _Prefix) -> int:
        """How many more digits after the point need not be zero."""
        room = self._decimals.places - (prefix.place or 0)
        if self._decimals.exact and prefix.value:
            return min(room, self._significant - len(str(prefix.value)))
        return room

    def _holds(self, value: int) -> bool:
        decimals = self._decimals
        in_range = decimals.low <= value <= decimals.high
        return in_range and value % decimals.modulus == 0 and all(value % other for other in decimals.barred)

"""Choose the members or items that let a container close, at the least cost that a quick search finds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from stopping.formats.layout import Array, Member, Object, Option, Position

# With clauses this is as hard as SAT, so the search is bounded. Real schemas take a few steps.
_MAX_STEPS = 400


class _Choice(NamedTuple):
    member: Member
    option: Option


class Completer:
    """`sizes` has each shape's shortest length, and may change between calls. Infinite sizes are never chosen."""

    def __init__(self, values: Sequence[Sequence[int]], sizes: Sequence[float]) -> None:
        self._values, self._sizes = values, sizes
        self._steps = 0

    def size(self, value: int) -> float:
        return min(map(self._sizes.__getitem__, self._values[value]), default=inf)

    def items(self, array: Array, position: Position) -> list[int] | None:
        """The values of the items to add, or None if no way to close is found."""
        first, missing = position.written, array.needed & ~position.bits
        if array.least > first and not array.item(array.least - 1):
            return None
        chosen = [array.item(index)[0] for index in range(first, array.least)]
        while missing:
            ways = []
            for index in range(first, max(first + len(chosen), len(array.items) - 1) + 1):
                kept = chosen[index - first].bits if index < first + len(chosen) else 0
                options = [o for o in array.item(index) if o.bits & missing and not kept & ~o.bits]
                ways += [(index, option) for option in options if self.size(option.value) < inf]
            if not ways:
                return None
            index, option = max(ways, key=lambda way: ((way[1].bits & missing).bit_count(), -way[0]))
            chosen += [array.item(later)[0] for later in range(first + len(chosen), index + 1)]
            chosen[index - first], missing = option, missing & ~option.bits
        return [option.value for option in chosen]

    def members(self, shape: Object, position: Position) -> list[tuple[int, int]] | None:
        """The keys and values of the members to add, or None if no way to close is found."""
        needed = [*shape.due(position), *(m for m in shape.unordered if m.bit & shape.needed & ~position.bits)]
        self._steps = 0
        chosen = self._satisfied(shape, position, [_Choice(member, member.options[0]) for member in needed])
        if chosen is not None and position.written + len(chosen) < shape.least:
            chosen = self._filled(shape, position, chosen)
        return None if chosen is None else [(member.key, option.value) for member, option in chosen]

    def _satisfied(self, shape: Object, position: Position, chosen: list[_Choice]) -> list[_Choice] | None:
        """`chosen`, with whatever else the clauses ask for."""
        if shape.most is not None and position.written + len(chosen) > shape.most:
            return None
        bits = position.bits
        for _, option in chosen:
            bits |= option.bits
        broken = next((clause for clause in shape.clauses if not clause.holds(bits)), None)
        if broken is None:
            return chosen
        for _, changed in sorted(self._mendings(shape, bits, chosen, broken.present), key=lambda way: way[0]):
            self._steps += 1
            if self._steps > _MAX_STEPS:
                break
            if (found := self._satisfied(shape, position, changed)) is not None:
                return found
        return None

    def _mendings(
        self, shape: Object, bits: int, chosen: list[_Choice], wanted: int
    ) -> Iterator[tuple[float, list[_Choice]]]:
        """Each way to set one of the `wanted` bits, with its cost: another value for a member, or a new member."""
        for index, (member, old) in enumerate(chosen):
            for option in member.options:
                if option.bits & wanted and not old.bits & ~option.bits and self.size(option.value) < inf:
                    changed = [*chosen[:index], _Choice(member, option), *chosen[index + 1 :]]
                    yield self.size(option.value), changed
        for member in (*shape.unordered, *shape.undeclared):
            for option in () if member.bit & bits else member.options:
                if option.bits & wanted and (cost := self._cost(choice := _Choice(member, option))) < inf:
                    yield cost, [*chosen, choice]

    def _filled(self, shape: Object, position: Position, chosen: list[_Choice]) -> list[_Choice] | None:
        """`chosen`, with the cheapest further members that reach `minProperties`."""
        spares = [_Choice(member, member.options[0]) for member in (*shape.unordered, *shape.undeclared)]
        # A declared name means something, so it is better filler than one that is made up.
        for spare in sorted(spares, key=lambda choice: (not choice.member.bit, self._cost(choice))):
            if (short := shape.least - position.written - len(chosen)) <= 0:
                break
            taken = spare.member.bit & position.bits or any(spare.member.bit & member.bit for member, _ in chosen)
            if not taken and self._cost(spare) < inf:
                added = [spare] * (1 if spare.member.bit else short)
                chosen = self._satisfied(shape, position, chosen + added) or chosen
        return chosen if position.written + len(chosen) >= shape.least else None

    def _cost(self, choice: _Choice) -> float:
        return self._sizes[choice.member.key] + self.size(choice.option.value)

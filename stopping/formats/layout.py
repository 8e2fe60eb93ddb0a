"""A compiled schema, as a table of shapes.

A *shape* is one kind of scalar, array or object, with its constraints. A *value* is the list of shapes that are allowed
in one place. Both are referred to by index. A *position* is the progress through a container. It has a bit for each
declared name that has been written, and a bit for each *mark*: a condition that at least one member or item must meet,
such as `contains`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stopping.formats.scalars import Scalar

ROOT = 0


class Position(NamedTuple):
    written: int = 0
    bits: int = 0


START = Position()


class Option(NamedTuple):
    """A member or item with this value sets these bits. One that fits several options sets the bits of them all."""

    value: int
    bits: int = 0


class Member(NamedTuple):
    """A property: its key's shape, and the options for its value.

    Any valid value fits the first option. `bit` is 0 for an undeclared name.
    """

    key: int
    bit: int
    options: tuple[Option, ...]


class Clause(NamedTuple):
    """Holds if one of the bits `present` is set, or one of the bits `absent` is clear."""

    present: int
    absent: int

    def holds(self, bits: int) -> bool:
        return bool(bits & self.present or ~bits & self.absent)


@dataclass(frozen=True, eq=False)
class Object:
    # The required properties, which keep their order, and the other declared ones, which may come at any point.
    ordered: tuple[Member, ...]
    unordered: tuple[Member, ...]
    undeclared: tuple[Member, ...]
    # What must hold at the closing bracket.
    needed: int
    clauses: tuple[Clause, ...]
    least: int
    most: int | None
    # Whether an undeclared name may come before the last required one, and whether it may come only once.
    welcoming: bool
    distinct: bool
    # The keys and values of its shortest text, once `pruning` has found them.
    shortest: tuple[tuple[int, int], ...] = ()

    def may_close(self, position: Position) -> bool:
        written, bits = position
        return written >= self.least and not self.needed & ~bits and all(c.holds(bits) for c in self.clauses)

    def due(self, position: Position) -> tuple[Member, ...]:
        """The required properties that are still to come."""
        return self.ordered[(position.bits & self._ordered_bits).bit_count() :]

    def members(self, position: Position) -> Iterator[Member]:
        """The members that may come next."""
        missing, due = self.needed & ~position.bits, self.due(position)
        full = self.most is not None and position.written + missing.bit_count() >= self.most
        yield from due[:1]
        allowed = missing if full else ~position.bits
        yield from (member for member in self.unordered if member.bit & allowed)
        if not full and (self.welcoming or not due):
            yield from self.undeclared

    @cached_property
    def _ordered_bits(self) -> int:
        return sum(member.bit for member in self.ordered)


@dataclass(frozen=True, eq=False)
class Array:
    # The options for each item of the prefix, followed by the options for all later items.
    items: tuple[tuple[Option, ...], ...]
    needed: int
    least: int
    most: int | None
    distinct: bool
    # The values of its shortest text, once `pruning` has found them.
    shortest: tuple[int, ...] = ()

    def may_close(self, position: Position) -> bool:
        return position.written >= self.least and not self.needed & ~position.bits

    def item(self, index: int) -> tuple[Option, ...]:
        """The options for the item at `index`, or none if the array cannot be that long."""
        if self.most is not None and index >= self.most:
            return ()
        return self.items[min(index, len(self.items) - 1)]


Shape = Scalar | Array | Object


@dataclass(frozen=True, eq=False)
class Layout:
    """The table. Each value lists its shapes, the shortest first. A shape that is in no value or key is unused."""

    shapes: tuple[Shape, ...]
    values: tuple[tuple[int, ...], ...]
    # The bytes of each shape's shortest text.
    sizes: tuple[float, ...]
    # The shortest text of each container that needs several items or names, all different.
    texts: dict[int, bytes] = field(default_factory=dict)

    @cached_property
    def has_dead_ends(self) -> bool:
        """Whether a text can keep every rule so far, and yet have no valid ending."""
        return any(
            shape.distinct or (shape.needed if isinstance(shape, Array) else shape.clauses)
            for shape in self.shapes
            if isinstance(shape, Array | Object)
        )

"""A schema as a table of shapes, cut down to those that some finite document has.

A *value* is a list of the shapes that may stand in one place. Both are named by their index. A container is read from
*position* to position: an array's is its count of items, and an object's is an index into its own table.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from stopping.formats.limits import MAX_NESTING, MAX_SHORTEST_BYTES, FormatError
from stopping.formats.scalars import Literals, Scalar, Text

ROOT = 0


class Member(NamedTuple):
    key: int
    value: int
    then: int


class Position(NamedTuple):
    members: tuple[Member, ...]
    # Where leaving out an optional property leads.
    skip: int | None
    may_close: bool
    # The next member on the shortest way to the end, if one is to be written.
    best: Member | None = None


@dataclass(frozen=True, eq=False)
class Object:
    """Members and skips lead to later positions, except at a last one, where every member leads back to it."""

    positions: tuple[Position, ...]

    def may_close(self, position: int) -> bool:
        return self.positions[position].may_close

    def members(self, position: int | None) -> Iterator[Member]:
        while position is not None:
            yield from self.positions[position].members
            position = self.positions[position].skip


@dataclass(frozen=True, eq=False)
class Array:
    prefix: tuple[int, ...]
    rest: int
    least: int
    most: int | None

    def may_close(self, position: int) -> bool:
        return position >= self.least

    def item(self, position: int) -> int | None:
        if self.most is not None and position >= self.most:
            return None
        return self.prefix[position] if position < len(self.prefix) else self.rest


Shape = Scalar | Array | Object


@dataclass(frozen=True, eq=False)
class Layout:
    """A value lists its shapes from the shortest to the longest. A shape that none lists and no key is, is unused."""

    shapes: tuple[Shape, ...]
    values: tuple[tuple[int, ...], ...]


def prune(shapes: list[Shape], values: list[tuple[int, ...]]) -> Layout:
    """Remove every way into a part that cannot be completed, and find the shortest way through the others."""
    sizes = _Sizes(shapes, values)
    if sizes.value(ROOT) == inf:
        raise FormatError(
            "no document satisfies the schema: look for bounds that cross, or a required value that has none"
        )
    if any(MAX_SHORTEST_BYTES < size < inf for size in sizes.shapes):
        raise FormatError(f"a value takes over {MAX_SHORTEST_BYTES} bytes at its shortest: lower minItems or minLength")
    live = [sorted((s for s in value if sizes.shapes[s] < inf), key=sizes.shapes.__getitem__) for value in values]
    layout = Layout(tuple(map(sizes.pruned, shapes)), tuple(map(tuple, live)))
    depths: dict[int, int] = {}
    for index in sorted({value[0] for value in live if value}, key=sizes.shapes.__getitem__):
        inner = (depths[live[value][0]] for value in _shortest_contents(layout.shapes[index]))
        depths[index] = 1 + max(inner, default=0)
        if depths[index] > MAX_NESTING:
            raise FormatError(f"required values nest over {MAX_NESTING} levels deep: flatten the schema")
    return layout


def _shortest_contents(shape: Shape) -> Iterator[int]:
    if isinstance(shape, Array):
        yield from (*shape.prefix, shape.rest)[: shape.least]
    elif isinstance(shape, Object):
        position = shape.positions[0]
        while position.best and not position.may_close:
            yield position.best.value
            position = shape.positions[position.best.then]


class _Sizes:
    """The bytes of each shape's shortest document, lowered until nothing changes."""

    def __init__(self, shapes: list[Shape], values: list[tuple[int, ...]]) -> None:
        self._values = values
        self.shapes = [_scalar_size(shape) for shape in shapes]
        for _ in range(2 * MAX_NESTING):
            before = list(self.shapes)
            for index, shape in reversed(list(enumerate(shapes))):
                if isinstance(shape, Array):
                    self.shapes[index] = self._array(shape)
                elif isinstance(shape, Object):
                    self.shapes[index] = 2 if shape.may_close(0) else self._object(shape)[1]
            if before == self.shapes:
                return
        raise FormatError(f"required values nest over {MAX_NESTING} levels deep: flatten the schema")

    def value(self, value: int) -> float:
        return min((self.shapes[shape] for shape in self._values[value]), default=inf)

    def pruned(self, shape: Shape) -> Shape:
        if isinstance(shape, Object):
            return self._object(shape)[0]
        if isinstance(shape, Array):
            ends = [place for place, value in enumerate((*shape.prefix, shape.rest)) if self.value(value) == inf]
            return replace(shape, most=min(ends + ([] if shape.most is None else [shape.most]), default=None))
        return shape

    def _array(self, array: Array) -> float:
        if array.most is not None and array.least > array.most:
            return inf
        size = sum(self.value(value) + 1 for value in array.prefix[: array.least])
        if array.least > len(array.prefix):
            size += (array.least - len(array.prefix)) * (self.value(array.rest) + 1)
        # Capped, since sizes multiply with depth and an overflow would read as impossible.
        return size if size == inf else min(max(size + 1, 2), 1e15)

    def _object(self, shape: Object) -> tuple[Object, float]:
        positions = list(shape.positions)
        # From each position: the bytes to the end, and the same if a member must come first.
        rest, onward = [inf] * len(positions), [inf] * len(positions)
        for at, (members, skip, may_close, _) in reversed(list(enumerate(positions))):
            rest[at] = 1 if may_close else inf
            sizes = {m: self.shapes[m.key] + self.value(m.value) + 2 + rest[m.then] for m in members}
            live = tuple(member for member in members if sizes[member] < inf)
            best = min(live, key=sizes.__getitem__, default=None)
            onward[at] = sizes[best] if best else inf
            if skip is not None and onward[skip] < onward[at]:
                best, onward[at] = positions[skip].best, onward[skip]
            rest[at] = min(rest[at], onward[at])
            positions[at] = Position(live, skip if skip is not None and onward[skip] < inf else None, may_close, best)
        return Object(tuple(positions)), rest[0]


def _scalar_size(shape: Shape) -> float:
    possible = shape.possible if isinstance(shape, Text) else isinstance(shape, Literals) and bool(shape.words)
    return len(shape.ending(shape.start, b"")) if possible and isinstance(shape, Scalar) else inf

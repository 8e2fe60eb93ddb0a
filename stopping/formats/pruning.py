"""Remove the shapes that no finite document can have from a layout, and find the shortest text of each other shape."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from math import inf

from stopping.formats.completion import Completer
from stopping.formats.layout import ROOT, START, Array, Layout, Member, Object, Option, Shape
from stopping.formats.limits import MAX_NESTING, MAX_SHORTEST_BYTES, FormatError
from stopping.formats.mending import shortest_text
from stopping.formats.scalars import Literals, Scalar, Text


class ShapeError(FormatError):
    """An error located by a value's index. The builder maps that to a place, since only it knows the schemas."""

    def __init__(self, value: int, message: str) -> None:
        super().__init__(message)
        self.value = value


def prune(shapes: list[Shape], values: list[tuple[int, ...]]) -> Layout:
    """Remove every way into a part that cannot be completed."""
    impossible: set[int] = set()
    while True:
        layout = _Pruner(shapes, values, impossible).layout()
        for index in _needing_different_parts(layout):
            if (text := shortest_text(layout, index)) is None:
                impossible.add(index)
                break
            layout.texts[index] = text
        else:
            return layout


def _needing_different_parts(layout: Layout) -> list[int]:
    """The containers whose shortest text needs several distinct items or names, inner ones first."""
    used = {index: layout.shapes[index] for value in layout.values for index in value}
    found = [i for i, s in used.items() if isinstance(s, Array | Object) and s.distinct and len(s.shortest) > 1]
    return sorted(found, key=layout.sizes.__getitem__)


class _Pruner:
    def __init__(self, shapes: list[Shape], values: list[tuple[int, ...]], impossible: set[int]) -> None:
        self._shapes, self._values, self._sizes = list(shapes), values, list(map(_scalar_size, shapes))
        self._completer = Completer(values, self._sizes)
        self._containers = [i for i, s in enumerate(shapes) if not isinstance(s, Scalar) and i not in impossible]

    def layout(self) -> Layout:
        sizes = self._sizes
        self._measure()
        if self._completer.size(ROOT) == inf:
            raise ShapeError(
                self._first_impossible(),
                "no document satisfies the schema: look for bounds that cross, or a required value that has none",
            )
        live = [tuple(sorted((s for s in value if sizes[s] < inf), key=sizes.__getitem__)) for value in self._values]
        depths: dict[int, int] = {}
        for _, value in sorted((sizes[shapes[0]], value) for value, shapes in enumerate(live) if shapes):
            if sizes[live[value][-1]] > MAX_SHORTEST_BYTES:
                advice = "lower minItems or minLength"
                raise ShapeError(value, f"a value takes over {MAX_SHORTEST_BYTES} bytes at its shortest: {advice}")
            depths[value] = 1 + max((depths[inner] for inner in _contents(self._shapes[live[value][0]])), default=0)
            if depths[value] > MAX_NESTING:
                raise ShapeError(value, f"required values nest over {MAX_NESTING} levels deep: flatten the schema")
        return Layout(tuple(map(self._pruned, self._shapes)), tuple(live), tuple(sizes))

    def _measure(self) -> None:
        """Lower the containers' sizes to a fixed point. This ends, because a shortest text holds only shorter ones."""
        todo = self._containers[::-1]
        for _ in range(2 * MAX_NESTING):
            if not sum(map(self._shorten, todo)):
                return
            todo = [index for index in todo if self._sizes[index] > 2]
        raise FormatError(f"required values nest over {MAX_NESTING} levels deep: flatten the schema")

    def _shorten(self, index: int) -> bool:
        shape, completer = self._shapes[index], self._completer
        if isinstance(shape, Array) and (items := completer.items(shape, START)) is not None:
            size = sum((completer.size(value) + 1) * len(list(run)) for value, run in groupby(items))
            shape = replace(shape, shortest=tuple(items))
        elif isinstance(shape, Object) and (members := completer.members(shape, START)) is not None:
            size = sum(self._sizes[key] + completer.size(value) + 2 for key, value in members)
            shape = replace(shape, shortest=tuple(members))
        else:
            return False
        # Capped, since sizes multiply with depth and an overflow would read as impossible.
        if size == inf or (size := min(max(size + 1, 2), 1e15)) >= self._sizes[index]:
            return False
        self._shapes[index], self._sizes[index] = shape, size
        return True

    def _pruned(self, shape: Shape) -> Shape:
        if isinstance(shape, Object):
            return replace(shape, unordered=self._members(shape.unordered), undeclared=self._members(shape.undeclared))
        if isinstance(shape, Array):
            items = tuple(map(self._options, shape.items))
            ends = [index for index, options in enumerate(items) if not options]
            return replace(
                shape, items=items, most=min(ends + ([] if shape.most is None else [shape.most]), default=None)
            )
        return shape

    def _members(self, members: tuple[Member, ...]) -> tuple[Member, ...]:
        named = (member for member in members if self._sizes[member.key] < inf)
        return tuple(Member(key, bit, live) for key, bit, options in named if (live := self._options(options)))

    def _options(self, options: tuple[Option, ...]) -> tuple[Option, ...]:
        live = tuple(option for option in options if self._completer.size(option.value) < inf)
        return live if live[:1] == options[:1] else ()

    def _first_impossible(self) -> int:
        """Follow required parts down from the root, for as long as one of them is to blame."""
        path = [ROOT]
        while True:
            parts = (part for shape in self._values[path[-1]] for part in _required_parts(self._shapes[shape]))
            blamed = next((part for part in parts if self._completer.size(part) == inf and part not in path), None)
            if blamed is None:
                return path[-1]
            path.append(blamed)


def _required_parts(shape: Shape) -> Iterator[int]:
    if isinstance(shape, Array):
        yield from (options[0].value for options in shape.items[: shape.least])
    elif isinstance(shape, Object):
        yield from (m.options[0].value for m in (*shape.ordered, *shape.unordered) if m.bit & shape.needed)


def _contents(shape: Shape) -> list[int]:
    if isinstance(shape, Object):
        return [value for _, value in shape.shortest]
    return list(shape.shortest) if isinstance(shape, Array) else []


def _scalar_size(shape: Shape) -> float:
    possible = shape.possible if isinstance(shape, Text) else isinstance(shape, Literals) and bool(shape.words)
    return len(shape.ending(shape.start, b"")) if possible and isinstance(shape, Scalar) else inf

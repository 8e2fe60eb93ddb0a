"""Write the shortest text of a layout's values, and the shortest ending of a partly written container."""

from __future__ import annotations

import json
from collections.abc import Collection, Container, Hashable

from stopping.formats.completion import Completer
from stopping.formats.keywords import identity
from stopping.formats.layout import Array, Layout, Object, Position
from stopping.formats.scalars import Scalar, cost


class Closer:
    """Writes shortest texts and caches them. It avoids the bytes in `avoid` where it can.

    A container's ending may repeat an item or a name that must be unique. `mending` corrects that.
    """

    def __init__(self, layout: Layout, avoid: bytes) -> None:
        self._layout, self._avoid = layout, avoid
        self._shapes: dict[int, bytes] = dict(layout.texts)
        self._values: dict[int, bytes] = {}
        self._members: dict[tuple[int, Hashable], bytes | None] = {}
        self._spares: dict[int, list[tuple[Hashable, bytes]]] = {}

    @property
    def _completer(self) -> Completer:
        """A new completer for each search, because it counts its steps and threads may share a closer."""
        return Completer(self._layout.values, self._layout.sizes)

    def value(self, value: int) -> bytes:
        if value not in self._values:
            first, *others = self._layout.values[value]
            # Another container might hold this very value, but a scalar is always safe to try.
            scalars = [shape for shape in others if isinstance(self._layout.shapes[shape], Scalar)]
            self._values[value] = min(map(self.shape, [first, *scalars]), key=lambda text: cost(text, self._avoid))
        return self._values[value]

    def shape(self, index: int) -> bytes:
        if index not in self._shapes:
            match self._layout.shapes[index]:
                case Array(shortest=items):
                    self._shapes[index] = b"[%s]" % b",".join(map(self.value, items))
                case Object(shortest=members):
                    self._shapes[index] = b"{%s}" % self._joined(members)
                case scalar:
                    self._shapes[index] = scalar.ending(scalar.start, self._avoid)
        return self._shapes[index]

    def rest(self, index: int, position: Position, seen: Container[Hashable] = ()) -> bytes | None:
        """The shortest ending of a container from `position`, or None. `seen` has an array's items so far."""
        shape = self._layout.shapes[index]
        assert isinstance(shape, Array | Object)
        bracket = b"]" if isinstance(shape, Array) else b"}"
        if shape.may_close(position):
            return bracket
        if not position.written:
            return self.shape(index)[1:]
        if isinstance(shape, Array):
            body = self._array_rest(index, shape, position, seen)
        else:
            body = self._object_rest(index, shape, position)
        return body and b"," + body + bracket

    def _array_rest(self, index: int, array: Array, position: Position, seen: Container[Hashable]) -> bytes | None:
        if (items := self._completer.items(array, position)) is None:
            return None
        if index in self._layout.texts and len(array.items) == 1 and not array.needed:
            if index not in self._spares:
                self._spares[index] = _items_of(self._layout.texts[index].decode())
            return b",".join([text for item, text in self._spares[index] if item not in seen][-len(items) :])
        return b",".join(map(self.value, items))

    def _object_rest(self, index: int, shape: Object, position: Position) -> bytes | None:
        simple = not shape.clauses and position.written >= shape.least
        key = index, position.bits & shape.needed if simple else position
        if key not in self._members:
            members = self._completer.members(shape, position)
            self._members[key] = None if members is None else self._joined(members)
        return self._members[key]

    def _joined(self, members: Collection[tuple[int, int]]) -> bytes:
        return b",".join(self.shape(key) + b":" + self.value(value) for key, value in members)


def _items_of(array: str) -> list[tuple[Hashable, bytes]]:
    """Each item of a compact array, with its spelling."""
    decoder, items, start = json.JSONDecoder(), [], 1
    while start < len(array):
        item, end = decoder.raw_decode(array, start)
        items.append((identity(item), array[start:end].encode()))
        start = end + 1
    return items

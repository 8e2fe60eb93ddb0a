"""The shortest texts of a layout's values and of what is left of its containers."""

from __future__ import annotations

from stopping.formats.layout import Array, Layout, Object
from stopping.formats.scalars import Scalar, cost


class Closer:
    """Writes without the bytes `avoid` where it can, and remembers what it has written."""

    def __init__(self, layout: Layout, avoid: bytes) -> None:
        self._layout, self._avoid = layout, avoid
        self._shapes: dict[int, bytes] = {}
        self._values: dict[int, bytes] = {}
        self._members: dict[tuple[int, int], bytes] = {}

    def value(self, value: int) -> bytes:
        if value not in self._values:
            first, *others = self._layout.values[value]
            # Another container might hold this very value, but a scalar is always safe to try.
            scalars = [shape for shape in others if isinstance(self._layout.shapes[shape], Scalar)]
            self._values[value] = min(map(self.shape, [first, *scalars]), key=lambda text: cost(text, self._avoid))
        return self._values[value]

    def shape(self, index: int) -> bytes:
        if index not in self._shapes:
            shape = self._layout.shapes[index]
            if isinstance(shape, Scalar):
                self._shapes[index] = shape.ending(shape.start, self._avoid)
            else:
                self._shapes[index] = (b"[" if isinstance(shape, Array) else b"{") + self.rest(index, 0, b"")
        return self._shapes[index]

    def rest(self, index: int, position: int, comma: bytes = b",") -> bytes:
        """The end of a container from `position`, with `comma` before the first member if there is one."""
        shape = self._layout.shapes[index]
        assert isinstance(shape, Array | Object)
        if shape.may_close(position):
            return b"]" if isinstance(shape, Array) else b"}"
        if isinstance(shape, Object):
            return comma + self._object_rest(index, position)
        items = [self.value(value) for value in shape.prefix[position : shape.least]]
        if (more := shape.least - position - len(items)) > 0:
            items += [self.value(shape.rest)] * more
        return comma + b",".join(items) + b"]"

    def _object_rest(self, index: int, position: int) -> bytes:
        if (index, position) not in self._members:
            shape = self._layout.shapes[index]
            assert isinstance(shape, Object)
            members: list[bytes] = []
            at = shape.positions[position]
            while at.best and not at.may_close:
                members.append(self.shape(at.best.key) + b":" + self.value(at.best.value))
                at = shape.positions[at.best.then]
            self._members[index, position] = b",".join(members) + b"}"
        return self._members[index, position]

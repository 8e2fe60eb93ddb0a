"""Follow a JSON document through a layout a byte at a time, and say how to close it from there.

Every reading of a document agrees on where its brackets are, so there is one stack, and each level holds all the shapes
that are still possible there. Nested unions therefore cost their sum and not their product. States never change.
"""

from __future__ import annotations

import json
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from stopping.formats.closing import Closer
from stopping.formats.layout import ROOT, Array, Layout, Object
from stopping.formats.limits import MAX_PLAN_BYTES, MAX_WHITE_SPACE
from stopping.formats.scalars import Scalar, Scan, cost

_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT, _COMMA, _COLON, _QUOTE = b'[]{},:"'
_KEY_LETTERS = (string.ascii_letters + string.digits).encode()
_KEY_DETOURS = 8


class Want(NamedTuple):
    """If a `value` comes, the container `shape` goes on at position `then`."""

    shape: int
    value: int
    then: int


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """The place of one value. `tails` is what must follow each shape, and `names` the keys before it."""

    parent: Slot | None
    name: int | str
    depth: int
    wants: list[Want]
    tails: dict[int, bytes]
    names: frozenset[str] = frozenset()


@dataclass(slots=True)
class BeforeValue:
    slot: Slot
    needs_colon: bool = False
    spaces: int = 0


@dataclass(slots=True)
class InScalar:
    slot: Slot
    scans: list[tuple[int, Scan]]


@dataclass(slots=True)
class InContainer:
    """After an opening bracket, a member, or an object's comma. `places` are shapes with their positions."""

    slot: Slot
    places: list[tuple[int, int]]
    count: int = 0
    names: frozenset[str] = frozenset()
    after_comma: bool = False
    spaces: int = 0


@dataclass(slots=True)
class InKey:
    slot: Slot
    scans: list[tuple[int, Scan]]
    wants: dict[int, list[Want]]
    key: bytes
    names: frozenset[str]


@dataclass(slots=True)
class Done:
    slot: Slot


State = BeforeValue | InScalar | InContainer | InKey | Done


class Walker:
    def __init__(self, layout: Layout, avoid: bytes) -> None:
        self._layout, self._avoid, self._closer = layout, avoid, Closer(layout, avoid)
        # The one table, under the type that each state knows its shapes to have.
        self._arrays = cast(tuple[Array, ...], layout.shapes)
        self._objects = cast(tuple[Object, ...], layout.shapes)
        self._scalars = cast(tuple[Scalar, ...], layout.shapes)
        self._containers = cast(tuple[Array | Object, ...], layout.shapes)
        root = Slot(None, 0, 0, [Want(-1, ROOT, 0)], dict.fromkeys(layout.values[ROOT], b""))
        self.start: State = BeforeValue(root)

    def advance(self, state: State, data: bytes) -> State | None:
        for byte in data:
            following = self._step(state, byte)
            if following is None:
                return None
            state = following
        return state

    def closing(self, state: State) -> bytes | None:
        """The shortest text that ends the document, or None if that is too long to plan."""
        endings = [
            head + tail for head, shape in self._heads(state) if (tail := state.slot.tails.get(shape)) is not None
        ]
        if len(endings) == 1:
            return endings[0]
        return b"" if isinstance(state, Done) else min(endings, key=lambda text: cost(text, self._avoid), default=None)

    def depth(self, state: State) -> int:
        return state.slot.depth + isinstance(state, InContainer | InKey)

    def pointer(self, state: State, closing: bytes, wanted: bytes) -> str:
        """The first value that `closing` cuts or fills in, where the model would have written `wanted`."""
        while wanted and wanted[:1] == closing[:1] and (following := self._step(state, wanted[0])):
            state, closing, wanted = following, closing[1:], wanted[1:]
        if isinstance(state, InScalar):
            ended = self._ended(state)
            if ended is None or any(self._scanned(state.scans, byte) for byte in wanted[:1] or b"0123456789.e"):
                return _path(state.slot)
            state = ended
        for byte in closing:
            if isinstance(state, BeforeValue):
                break
            if isinstance(state, InContainer) and byte in b"]}" and self._could_grow(state):
                break
            before, state = state, self._step(state, byte) or state
            if state.slot.depth > before.slot.depth:
                break
        return _path(state.slot)

    def _step(self, state: State, byte: int) -> State | None:
        if isinstance(state, InScalar):
            if scans := self._scanned(state.scans, byte):
                state = InScalar(state.slot, scans)
                return (self._ended(state) or state) if byte == _QUOTE else state
            # Only the byte after it says that a number has ended.
            ended = self._ended(state)
            return ended and self._step(ended, byte)
        if isinstance(state, InKey):
            return self._in_key(state, byte)
        if isinstance(state, Done):
            return None
        if byte in b" \t\r\n":
            return replace(state, spaces=state.spaces + 1) if state.spaces < MAX_WHITE_SPACE else None
        if isinstance(state, InContainer):
            return self._in_container(state, byte)
        if state.needs_colon:
            return BeforeValue(state.slot) if byte == _COLON else None
        return self._begin(state.slot, byte)

    def _begin(self, slot: Slot, byte: int) -> State | None:
        shapes = dict.fromkeys(shape for want in slot.wants for shape in self._layout.values[want.value])
        if byte in (_OPEN_ARRAY, _OPEN_OBJECT):
            kind = Array if byte == _OPEN_ARRAY else Object
            places = [(shape, 0) for shape in shapes if isinstance(self._layout.shapes[shape], kind)]
            return InContainer(slot, places) if places else None
        starts = [(s, self._scalars[s].start) for s in shapes if isinstance(self._layout.shapes[s], Scalar)]
        scans = self._scanned(starts, byte)
        return InScalar(slot, scans) if scans else None

    def _in_container(self, state: InContainer, byte: int) -> State | None:
        is_array = isinstance(self._containers[state.places[0][0]], Array)
        if byte == (_CLOSE_ARRAY if is_array else _CLOSE_OBJECT) and not state.after_comma:
            return self._filled(state.slot, {s for s, at in state.places if self._containers[s].may_close(at)})
        needs_comma = state.count > 0 and not state.after_comma
        if needs_comma and byte != _COMMA:
            return None
        if is_array:
            wants = [Want(s, item, at + 1) for s, at in state.places if (item := self._arrays[s].item(at)) is not None]
            if not wants:
                return None
            slot = self._slot(state.slot, state.count, wants)
            return BeforeValue(slot) if needs_comma else self._begin(slot, byte)
        if not needs_comma:
            return self._in_key(self._before_key(state), byte)
        places = [(shape, at) for shape, at in state.places if self._objects[shape].positions[at].best]
        return InContainer(state.slot, places, state.count, state.names, after_comma=True) if places else None

    def _before_key(self, state: InContainer) -> InKey:
        keyed: dict[int, list[Want]] = {}
        for shape, at in state.places:
            for key, value, then in self._objects[shape].members(at):
                keyed.setdefault(key, []).append(Want(shape, value, then))
        return InKey(state.slot, [(key, self._scalars[key].start) for key in keyed], keyed, b"", state.names)

    def _in_key(self, state: InKey, byte: int) -> State | None:
        scans, key = self._scanned(state.scans, byte), state.key + bytes((byte,))
        if byte == _QUOTE and (wants := [want for whole in self._whole(scans) for want in state.wants[whole]]):
            return BeforeValue(self._slot(state.slot, json.loads(key), wants, state.names), needs_colon=True)
        return InKey(state.slot, scans, state.wants, key, state.names) if scans else None

    def _scanned(self, scans: Iterable[tuple[int, Scan]], byte: int) -> list[tuple[int, Scan]]:
        return [(shape, after) for shape, scan in scans if (after := self._scalars[shape].step(scan, byte))]

    def _whole(self, scans: Iterable[tuple[int, Scan]]) -> list[int]:
        return [shape for shape, scan in scans if self._scalars[shape].accepts(scan)]

    def _ended(self, state: InScalar) -> State | None:
        return self._filled(state.slot, set(self._whole(state.scans)))

    def _filled(self, slot: Slot, shapes: set[int]) -> State | None:
        """The state after a value that has each of `shapes`."""
        if not shapes:
            return None
        if slot.parent is None:
            return Done(slot)
        met = [(shape, then) for shape, value, then in slot.wants if not shapes.isdisjoint(self._layout.values[value])]
        places = list(dict.fromkeys(met))
        if isinstance(slot.name, int):
            return InContainer(slot.parent, places, slot.name + 1)
        return InContainer(slot.parent, places, 1, slot.names | {slot.name})

    def _slot(self, parent: Slot, name: int | str, wants: list[Want], names: frozenset[str] = frozenset()) -> Slot:
        tails: dict[int, bytes] = {}
        for container, value, then in wants:
            if container in parent.tails:
                tail = self._closer.rest(container, then) + parent.tails[container]
                for shape in self._layout.values[value]:
                    if len(tail) < (len(tails[shape]) if shape in tails else MAX_PLAN_BYTES):
                        tails[shape] = tail
        return Slot(parent, name, parent.depth + 1, wants, tails, names)

    def _heads(self, state: State) -> Iterator[tuple[bytes, int]]:
        """Ways to end the value in the state's slot, each with the shape that it then has."""
        closer = self._closer
        match state:
            case InScalar(_, scans):
                for shape, scan in scans:
                    yield self._scalars[shape].ending(scan, self._avoid), shape
            case BeforeValue(slot, needs_colon):
                for shape in slot.tails:
                    yield b":" * needs_colon + closer.shape(shape), shape
            case InContainer(after_comma=True):
                yield from self._heads(self._before_key(state))
            case InContainer(_, places, count):
                for shape, at in places:
                    yield closer.rest(shape, at, b"," * (count > 0)), shape
            case InKey(_, scans, wants):
                for key, scan in scans:
                    head = self._key_ending(self._scalars[key], scan, state) + b":"
                    for shape, value, then in wants[key]:
                        yield head + closer.value(value) + closer.rest(shape, then), shape

    def _key_ending(self, key: Scalar, scan: Scan, state: InKey) -> bytes:
        """End a key as a new name if one is near: a repeated name would replace a value that the model wrote."""
        shortest = key.ending(scan, self._avoid)
        if not state.names or json.loads(state.key + shortest) not in state.names:
            return shortest
        for kept in reversed(range(max(len(shortest) - _KEY_DETOURS, 0), len(shortest))):
            for byte in _KEY_LETTERS:
                head, after = shortest[:kept] + bytes((byte,)), cast(Scan | None, scan)
                for each in head:
                    after = after and key.step(after, each)
                if (
                    after
                    and json.loads(state.key + (ending := head + key.ending(after, self._avoid))) not in state.names
                ):
                    return ending
        return shortest

    def _could_grow(self, state: InContainer) -> bool:
        for index, at in state.places:
            shape = self._containers[index]
            if (shape.item(at) if isinstance(shape, Array) else shape.positions[at].best) is not None:
                return True
        return False


def _path(slot: Slot) -> str:
    steps = []
    while slot.parent is not None:
        steps.append("/" + str(slot.name).replace("~", "~0").replace("/", "~1"))
        slot = slot.parent
    return "".join(reversed(steps))

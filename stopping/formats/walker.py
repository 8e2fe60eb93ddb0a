"""Follow a JSON document through a compiled schema (see `layout`) a byte at a time, and say how to close it.

The alternatives of a union all agree on where the brackets are. So there is one stack, and each level holds all the
shapes that are still possible there. The cost of nested unions is therefore the sum of their sizes, not the product.
"""

from __future__ import annotations

import json
import string
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import cast

from stopping.formats.closing import Closer
from stopping.formats.keywords import identity
from stopping.formats.layout import ROOT, START, Array, Layout, Object, Position
from stopping.formats.limits import MAX_PLAN_BYTES, MAX_PLAN_DEPTH, MAX_WHITE_SPACE
from stopping.formats.scalars import Scalar, Scan, cost
from stopping.formats.states import BeforeValue, Contents, Done, InContainer, InKey, InScalar, Slot, State, Want

_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT, _COMMA, _COLON, _QUOTE = b'[]{},:"'
_KEY_LETTERS = (string.ascii_letters + string.digits).encode()
_KEY_DETOURS = 8


class Walker:
    """The `Planner` for a JSON Schema. Its closings avoid the bytes in `avoid` where they can."""

    def __init__(self, layout: Layout, avoid: bytes, root: int = ROOT) -> None:
        self._layout, self._avoid, self._closer = layout, avoid, Closer(layout, avoid)
        # The same table four times, cast to the type of shape that each kind of state refers to.
        self._arrays = cast(tuple[Array, ...], layout.shapes)
        self._objects = cast(tuple[Object, ...], layout.shapes)
        self._scalars = cast(tuple[Scalar, ...], layout.shapes)
        self._containers = cast(tuple[Array | Object, ...], layout.shapes)
        tails = dict.fromkeys(layout.values[root], b"")
        self.start: State = BeforeValue(Slot(None, 0, 0, [Want(-1, root, START)], tails))

    def advance(self, state: State, data: bytes) -> State | None:
        for byte in data:
            following = self.step(state, byte)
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
        while wanted and wanted[:1] == closing[:1] and (following := self.step(state, wanted[0])):
            state, closing, wanted = following, closing[1:], wanted[1:]
        if isinstance(state, InScalar):
            ended = self._ended(state)
            if ended is None or any(self._scanned(state.scans, byte) for byte in wanted[:1] or b"0123456789.e"):
                return state.slot.pointer
            state = ended
        for byte in closing:
            if isinstance(state, BeforeValue):
                break
            if isinstance(state, InContainer) and byte in b"]}" and self._could_grow(state):
                break
            before, state = state, self.step(state, byte) or state
            if state.slot.depth > before.slot.depth:
                break
        return state.slot.pointer

    def step(self, state: State, byte: int) -> State | None:
        if isinstance(state, InScalar):
            if scans := self._scanned(state.scans, byte):
                state = InScalar(state.slot, scans, state.text + bytes((byte,)) if state.slot.compared else b"")
                return self._ended(state) if byte == _QUOTE and self._whole(scans) else state
            # Only the byte after it says that a number has ended.
            ended = self._ended(state)
            return ended and self.step(ended, byte)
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
        if byte in (_OPEN_ARRAY, _OPEN_OBJECT):
            kind = Array if byte == _OPEN_ARRAY else Object
            places = {shape: START for shape in self._shapes(slot.wants) if isinstance(self._containers[shape], kind)}
            return InContainer(slot, places) if places else None
        scans = self._scanned(self._starts(slot.wants), byte)
        return InScalar(slot, scans, bytes((byte,))) if scans else None

    def _shapes(self, wants: list[Want]) -> Iterable[int]:
        return dict.fromkeys(shape for want in wants for shape in self._layout.values[want.value])

    def _starts(self, wants: list[Want]) -> list[tuple[int, Scan]]:
        return [(s, self._scalars[s].start) for s in self._shapes(wants) if isinstance(self._layout.shapes[s], Scalar)]

    def _is_array(self, state: InContainer) -> bool:
        return isinstance(self._containers[next(iter(state.places))], Array)

    def _in_container(self, state: InContainer, byte: int) -> State | None:
        is_array = self._is_array(state)
        if byte == (_CLOSE_ARRAY if is_array else _CLOSE_OBJECT) and not state.after_comma:
            closed = {shape for shape, at in state.places.items() if self._containers[shape].may_close(at)}
            parts = state.contents.parts
            return self._filled(state.slot, closed, ("array", *parts) if is_array else frozenset(dict(parts).items()))
        needs_comma = state.contents.written > 0 and not state.after_comma
        if needs_comma and byte != _COMMA:
            return None
        if is_array:
            if not (wants := self._next_item(state)):
                return None
            slot = self._slot(state.slot, state.contents.written, wants, state.contents)
            return BeforeValue(slot) if needs_comma else self._begin(slot, byte)
        if not needs_comma:
            return self._in_key(self._before_key(state), byte)
        places = {shape: at for shape, at in state.places.items() if any(self._objects[shape].members(at))}
        return InContainer(state.slot, places, state.contents, after_comma=True) if places else None

    def _next_item(self, state: InContainer) -> list[Want]:
        return [
            Want(shape, value, Position(written + 1, bits | more))
            for shape, (written, bits) in state.places.items()
            for value, more in self._arrays[shape].item(written)
        ]

    def _before_key(self, state: InContainer) -> InKey:
        keyed: dict[int, list[Want]] = {}
        for shape, at in state.places.items():
            for key, _, options in self._objects[shape].members(at):
                wants = keyed.setdefault(key, [])
                wants += [Want(shape, value, Position(at.written + 1, at.bits | more)) for value, more in options]
        return InKey(state.slot, [(key, self._scalars[key].start) for key in keyed], keyed, b"", state.contents)

    def _in_key(self, state: InKey, byte: int) -> State | None:
        scans, key = self._scanned(state.scans, byte), state.key + bytes((byte,))
        if byte == _QUOTE and (wants := [want for whole in self._whole(scans) for want in state.wants[whole]]):
            if (name := json.loads(key)) in state.contents.seen:
                wants = self._repeatable(wants)
            return BeforeValue(self._slot(state.slot, name, wants, state.contents), needs_colon=True) if wants else None
        return InKey(state.slot, scans, state.wants, key, state.contents) if scans else None

    def _repeatable(self, wants: list[Want]) -> list[Want]:
        return [want for want in wants if not self._containers[want.shape].distinct]

    def _scanned(self, scans: Iterable[tuple[int, Scan]], byte: int) -> list[tuple[int, Scan]]:
        return [(shape, after) for shape, scan in scans if (after := self._scalars[shape].step(scan, byte))]

    def _whole(self, scans: Iterable[tuple[int, Scan]]) -> list[int]:
        return [shape for shape, scan in scans if self._scalars[shape].accepts(scan)]

    def _ended(self, state: InScalar) -> State | None:
        shapes = set(self._whole(state.scans))
        value = identity(json.loads(state.text)) if shapes and state.slot.compared else None
        return self._filled(state.slot, shapes, value)

    def _filled(self, slot: Slot, shapes: set[int], value: Hashable) -> State | None:
        """The state after a value that fits each of `shapes`. If the slot is `compared`, `value` is its identity."""
        if not shapes:
            return None
        if slot.parent is None:
            return Done(slot)
        wants, (written, seen, parts) = slot.wants, slot.before
        if isinstance(slot.name, str):
            seen, value = seen.plus(slot.name), (slot.name, value)
        elif slot.compared:
            wants, seen = self._repeatable(wants) if value in seen else wants, seen.plus(value)
        places: dict[int, Position] = {}
        for shape, wanted, then in wants:
            if not shapes.isdisjoint(self._layout.values[wanted]):
                places[shape] = then._replace(bits=then.bits | places[shape].bits) if shape in places else then
        contents = Contents(written + 1, seen, (*parts, value) if slot.parent.compared else ())
        return InContainer(slot.parent, places, contents) if places else None

    def _slot(self, parent: Slot, name: int | str, wants: list[Want], before: Contents) -> Slot:
        tails: dict[int, bytes] = {}
        distinct = False
        for container, value, then in wants:
            distinct |= self._containers[container].distinct
            is_planned = container in parent.tails and parent.depth < MAX_PLAN_DEPTH
            if is_planned and (rest := self._closer.rest(container, then, before.seen)):
                tail = rest + parent.tails[container]
                for shape in self._layout.values[value]:
                    if len(tail) < (len(tails[shape]) if shape in tails else MAX_PLAN_BYTES):
                        tails[shape] = tail
        compared = parent.compared or (distinct and isinstance(name, int))
        return Slot(parent, name, parent.depth + 1, wants, tails, before, compared, parent.guarded or distinct)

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
            case InContainer(_, places, contents):
                for shape, at in places.items():
                    if rest := closer.rest(shape, at, contents.seen):
                        yield rest, shape
            case InKey(_, scans, wants):
                for key, scan in scans:
                    head = self._key_ending(self._scalars[key], scan, state) + b":"
                    for shape, value, then in wants[key]:
                        if rest := closer.rest(shape, then):
                            yield head + closer.value(value) + rest, shape

    def _key_ending(self, key: Scalar, scan: Scan, state: InKey) -> bytes:
        """End a key as an unused name if a short one exists. A repeated name would replace a value of the model's."""
        shortest = key.ending(scan, self._avoid)
        if not state.contents.seen or json.loads(state.key + shortest) not in state.contents.seen:
            return shortest
        for kept in reversed(range(max(len(shortest) - _KEY_DETOURS, 0), len(shortest))):
            for byte in _KEY_LETTERS:
                head, after = shortest[:kept] + bytes((byte,)), cast(Scan | None, scan)
                for each in head:
                    after = after and key.step(after, each)
                ending = after and head + key.ending(after, self._avoid)
                if ending and json.loads(state.key + ending) not in state.contents.seen:
                    return ending
        return shortest

    def _could_grow(self, state: InContainer) -> bool:
        return bool(self._next_item(state) if self._is_array(state) else self._before_key(state).scans)

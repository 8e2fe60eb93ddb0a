"""Find closings that repeat nothing which must be unique: items under `uniqueItems`, and names that are counted.

The walker's shortest closing is tried first. If it fails at some byte, the search varies it at each earlier byte, the
latest first, and closes from there. The attempt that got furthest is varied next.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from math import inf

from stopping.formats.layout import Array, Layout
from stopping.formats.scalars import cost
from stopping.formats.states import BeforeValue, InContainer, InKey, InScalar, State
from stopping.formats.walker import Walker

# The search ends after this many tries with no gain, and a few more for each item or name that it has to avoid.
_TRIES, _TRIES_FOR_EACH = 200, 4


class Mender(Walker):
    """A walker whose closings are valid even where repeats are forbidden. `closing` is None if the search fails."""

    def closing(self, state: State) -> bytes | None:
        if not self._is_guarded(state):
            return super().closing(state)
        order, tried, tries, least_left = count(), set[bytes](), _TRIES, inf
        sources = [(0, next(order), iter([(b"", state)]))]
        while sources and len(tried) < tries:
            if (candidate := next(sources[0][2], None)) is None:
                heapq.heappop(sources)
                continue
            head, state = candidate
            rest = super().closing(state)
            if (text := head + (rest or b"")) in tried:
                continue
            tried.add(text)
            if rest is None:
                continue
            if (path := self._path_to_failure(state, rest)) is None:
                return text
            if (left := len(rest) - len(path)) < least_left:
                least_left, tries = left, len(tried) + _TRIES + _TRIES_FOR_EACH * _count_seen(path[-1])
            heapq.heappush(sources, (left, next(order), self._variations(head, rest, path)))
        return None

    def _path_to_failure(self, state: State, text: bytes) -> list[State] | None:
        """The state before each byte up to the one that is refused, or None if none is."""
        path = []
        for byte in text:
            path.append(state)
            if (following := self.step(state, byte)) is None:
                return path
            if not self._is_guarded(state := following):
                break
        return None

    def _variations(self, head: bytes, rest: bytes, path: list[State]) -> Iterator[tuple[bytes, State]]:
        for offset, state in reversed(list(enumerate(path))):
            for choice in self._choices(state):
                if not cost(choice, self._avoid)[0] and (following := self.advance(state, choice)) is not None:
                    yield head + rest[:offset] + choice, following

    def _is_guarded(self, state: State) -> bool:
        """Whether the state lies within a container that refuses repeats."""
        if isinstance(state, InKey):
            shapes = [want.shape for wants in state.wants.values() for want in wants]
        else:
            shapes = list(state.places) if isinstance(state, InContainer) else []
        return state.slot.guarded or any(self._containers[shape].distinct for shape in shapes)

    def _choices(self, state: State) -> Iterator[bytes]:
        """Texts that may come next and lead to different values. White space would only spell the same ones again."""
        if isinstance(state, InContainer) and (state.after_comma or not state.contents.written):
            if self._is_array(state):
                state = BeforeValue(self._slot(state.slot, 0, self._next_item(state), state.contents))
            else:
                state = self._before_key(state)
        if isinstance(state, BeforeValue) and not state.needs_colon:
            yield from (b"[", b"{")
            state = InScalar(state.slot, self._starts(state.slot.wants))
        if isinstance(state, InScalar | InKey):
            for shape, scan in state.scans:
                yield from self._scalars[shape].choices(scan)
        yield from (b",", b"]", b"}")


def _count_seen(state: State) -> int:
    total, slot = len(state.contents.seen) if isinstance(state, InContainer | InKey) else 0, state.slot
    while slot.parent is not None:
        total, slot = total + len(slot.before.seen), slot.parent
    return total


def shortest_text(layout: Layout, shape: int) -> bytes | None:
    """A valid text of one container, if one is found."""
    mender = Mender(replace(layout, values=(*layout.values, (shape,))), b"", root=len(layout.values))
    bracket = b"[" if isinstance(layout.shapes[shape], Array) else b"{"
    state = mender.advance(mender.start, bracket)
    rest = None if state is None else mender.closing(state)
    return None if rest is None else bracket + rest

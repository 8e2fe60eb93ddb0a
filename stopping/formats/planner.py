"""The `Planner` interface, by which a document finds its closing text, and the planners for regexes and grammars."""

from __future__ import annotations

from typing import Any, Protocol, TypeVar

from stopping.formats.layout import Layout
from stopping.formats.mending import Mender
from stopping.formats.scalars import Scan, Text
from stopping.formats.walker import Walker

State = TypeVar("State")


class Planner(Protocol[State]):
    start: State

    def advance(self, state: State, data: bytes) -> State | None:
        """The state after `data`, or None if the format does not allow it."""

    def closing(self, state: State) -> bytes | None:
        """A short text after which the format is satisfied, if one is known."""

    def depth(self, state: State) -> int:
        """How many brackets are open."""


def planner_for(outline: Layout | Text | None, avoid: bytes) -> Planner[Any]:
    if isinstance(outline, Layout):
        return (Mender if outline.has_dead_ends else Walker)(outline, avoid)
    return _NoPlanner() if outline is None else _RegexPlanner(outline, avoid)


class _RegexPlanner:
    def __init__(self, text: Text, avoid: bytes) -> None:
        self._text, self._avoid, self.start = text, avoid, text.start

    def advance(self, state: Scan, data: bytes) -> Scan | None:
        for byte in data:
            following = self._text.step(state, byte)
            if following is None:
                return None
            state = following
        return state

    def closing(self, state: Scan) -> bytes:
        return self._text.ending(state, self._avoid)

    def depth(self, state: Scan) -> int:
        return 0


class _NoPlanner:
    start = True

    def advance(self, state: bool, data: bytes) -> bool:
        return state

    def closing(self, state: bool) -> None:
        return None

    def depth(self, state: bool) -> int:
        return 0

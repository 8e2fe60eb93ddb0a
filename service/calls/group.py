"""What the calls of one request have in common. Over gRPC a request is one call, and over HTTP one for each choice."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

from engine.interface import Scoring
from service.calls.memory import Hold
from service.calls.validation import Request
from service.network.callers import Caller
from service.threads import LIGHT_BYTES
from stopline.v1 import generation_pb2 as pb
from stopping.request import Compiled

_HEAVY_FIELDS = ("format", "resume_token", "replay", "tools")


@dataclass(eq=False, slots=True)
class PromptScores:
    """The model scores a prompt once, for the first of its choices. The others wait for that."""

    # For each token but the first, as `Score.pack` gives it.
    rows: tuple[bytes, ...] = ()
    # Set also if the first choice has ended without them.
    settled: trio.Event = field(default_factory=trio.Event)
    _claimed: bool = False

    @asynccontextmanager
    async def needed(self, scoring: Scoring) -> AsyncIterator[Scoring]:
        """What the model must score for the choice that runs in the block."""
        if scoring.prompt and self._claimed:
            await self.settled.wait()
        self._claimed = True
        try:
            yield scoring._replace(prompt=False) if self.rows else scoring
        finally:
            self.settled.set()


@dataclass(eq=False, slots=True)
class Prompt:
    """One `Start` of the request, which may serve for many choices."""

    start: pb.Start
    work: int
    choices: int = 0
    # That of its first choice, once it has been checked.
    request: Request | None = None
    scores: PromptScores = field(default_factory=PromptScores)


@dataclass(eq=False, slots=True)
class CallGroup:
    """Its `Start`s differ in nothing but their input."""

    caller: Caller
    hold: Hold
    streamed: bool
    # Whether all output stays in memory until the request ends.
    keeps_output: bool
    # For `Standing.group`.
    number: int = 0
    # The first call's, whose rules serve for all.
    request: Request | None = None
    compiled: Compiled | None = None
    # What each choice holds for those rules.
    rule_bytes: int = 0
    # The calls are set up one at a time, so that each finds what the others have made, and they take only one thread.
    setting_up: trio.Lock = field(default_factory=trio.Lock)
    _prompts: dict[int, Prompt] = field(default_factory=dict)

    def prompt_of(self, start: pb.Start) -> Prompt:
        """The choices of one prompt give the very same `start`."""
        if id(start) not in self._prompts:
            self._prompts[id(start)] = Prompt(start, work_for(start))
        return self._prompts[id(start)]


def work_for(start: pb.Start) -> int:
    """Its size for `Threads.run`. Some fields can be much work however short they are."""
    is_plain = not (start.stopping.stop_patterns or any(map(start.HasField, _HEAVY_FIELDS)))
    return start.ByteSize() + (0 if is_plain else LIGHT_BYTES)

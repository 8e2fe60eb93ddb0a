"""State that the calls of one request share.

A gRPC request is one call, and an HTTP request has one for each choice.
"""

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
    """A prompt's log probabilities. They are computed once, for its first choice, and the other choices wait."""

    # For each token but the first, as `Score.pack` gives it.
    rows: tuple[bytes, ...] = ()
    # Set once `rows` is filled in, or the first choice has ended without filling it.
    settled: trio.Event = field(default_factory=trio.Event)
    _claimed: bool = False

    @asynccontextmanager
    async def needed(self, scoring: Scoring) -> AsyncIterator[Scoring]:
        """Wrap one choice's run. Gives `scoring`, without the prompt if another choice has already scored that."""
        if scoring.prompt and self._claimed:
            await self.settled.wait()
        self._claimed = True
        try:
            yield scoring._replace(prompt=False) if self.rows else scoring
        finally:
            self.settled.set()


@dataclass(eq=False, slots=True)
class Prompt:
    """One `Start` of the request, which several choices may share. `work` is its size for `Threads.run`."""

    start: pb.Start
    work: int
    choices: int = 0
    # The first choice's request, once it has been validated.
    request: Request | None = None
    scores: PromptScores = field(default_factory=PromptScores)


@dataclass(eq=False, slots=True)
class CallGroup:
    """One request's calls. Their `Start`s differ only in their input, so the rules are validated and compiled once."""

    caller: Caller
    hold: Hold
    streamed: bool
    # Whether all output stays in memory until the request ends.
    keeps_output: bool
    # Tells the scheduler which calls belong to one request: see `Standing.group`.
    number: int = 0
    # The first call's request. Its rules serve for all the calls.
    request: Request | None = None
    compiled: Compiled | None = None
    # The bytes that each choice holds for those rules.
    rule_bytes: int = 0
    # Calls are set up one at a time, so that each reuses the earlier ones' work, and the group takes only one thread.
    setting_up: trio.Lock = field(default_factory=trio.Lock)
    _prompts: dict[int, Prompt] = field(default_factory=dict)

    def prompt_of(self, start: pb.Start) -> Prompt:
        """Prompts are told apart by identity: the choices of one prompt pass the same `start` object."""
        if id(start) not in self._prompts:
            self._prompts[id(start)] = Prompt(start, work_for(start))
        return self._prompts[id(start)]


def work_for(start: pb.Start) -> int:
    """The cost of validating `start`, in bytes, for `Threads.run`. Some fields always need a thread."""
    is_plain = not (start.stopping.stop_patterns or any(map(start.HasField, _HEAVY_FIELDS)))
    return start.ByteSize() + (0 if is_plain else LIGHT_BYTES)

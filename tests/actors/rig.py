"""The real request actors, link, batcher, engine and scheduler, joined by memory channels on Trio's virtual clock."""

from __future__ import annotations

import math
import random
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from unittest import mock

import trio
import trio.testing

from actors.batcher import run_batcher
from actors.drafter import Drafter
from actors.link import BatcherLost, Link
from actors.request import INBOX_CAPACITY, Drained, End, ModelFault, RequestConfig, Steering, run_request
from actors.runtime import Closed, Died, mailbox
from actors.wire import Decoder, encode
from engine.core import Engine
from engine.interface import Score
from engine.scheduler import Scheduler
from engine.states import States
from stopping import Generation, InvalidRequest
from stopping.request import compile_rules
from tests.actors.toy import CONTEXT, Answer, Ask, ToyBackend, ToyHybrid

STEP = 0.01
STEP_TIMEOUT = 5.0
MOST_UNREAD = 4

_compiled = cache(compile_rules)


@dataclass(frozen=True)
class Setup:
    blocks: int = 32
    step_tokens: int = 64
    max_running: int = 8
    prefix_caching: bool = True
    runs_ahead: bool = False
    cheap_rows: int = 0
    # The most by which the wire or a thread is late.
    lag: float = 0.0
    # How long every answer takes to reach the batcher.
    latency: float = 0.0
    # With any, the model is a hybrid.
    slots: int = 0


class _Watched(Generation):
    """Notes where each steer, end or news of time took effect, so that the same can be done to a solo run."""

    def __init__(self, ask: Ask) -> None:
        compiled = _compiled(ask.rules.stop_patterns, ask.rules.format, ask.rules.tools)
        super().__init__(ask.model, ask.rules, ask.prompt, compiled=compiled)
        self.position, self.events, self.ended_from_outside = -1, [], False

    def advance(self, tokens, overruled=()):
        progress = super().advance(tokens, overruled)
        self.position = max(self.position, 0) + len(progress.tokens)
        if len(progress.tokens) < len(tokens) and not progress.finish:
            self.events.append((self.position, None))
        return progress

    def steer(self, steer):
        position = self.position
        progress = super().steer(steer)
        self.position, self.ended_from_outside = position, progress.finish is not None
        self.events.append((position, steer))
        return progress

    def time_allows(self, tokens):
        position, earlier = max(self.position, 0), len(self.events)
        progress = super().time_allows(tokens)
        # In place of any `end` that it has called itself.
        self.events[earlier:] = [(position, tokens)]
        self.ended_from_outside |= tokens == 0
        return progress

    def end(self, reason):
        self.events.append((self.position, reason))
        self.ended_from_outside = True
        return super().end(reason)


class Caller:
    """One call: what the service does for it, and what its reader has seen."""

    def __init__(self, ask: Ask, stalled: bool = False) -> None:
        self.ask, self.answer, self.generation = ask, Answer(), _Watched(ask)
        self.handle, self.inbox = mailbox(INBOX_CAPACITY)
        self.scope, self.done = trio.CancelScope(), trio.Event()
        self.outcome = None
        self.prompt_logprobs, self.cached = [], 0
        self._stalled, self._paused = stalled, False

    def put(self, progress, sampled=None):
        self.answer.add(progress)
        if sampled:
            self.answer.logprobs += tuple(score.logprob for score in sampled.scores[: len(progress.tokens)])
            self.prompt_logprobs += [Score.unpack(row).logprob for row in sampled.prompt_scores]
            self.cached = sampled.cached

    def steered(self, steer):
        pass

    def hurried(self, tokens):
        pass

    def backed_up(self):
        self._paused = self._stalled and len(self.answer.tokens) >= MOST_UNREAD
        return self._paused

    def catch_up(self, for_good=True):
        self._stalled = not for_good
        if self._paused:
            self._paused = False
            self._tell(Drained())

    def end(self, reason):
        self._tell(End(reason))

    async def steer(self, steer):
        with suppress(Closed, Died):
            await self.handle.ask(lambda done: Steering(steer, done))

    def _tell(self, message):
        with suppress(Closed):
            self.handle.try_tell(message)


class _Carrier:
    """The sending end of a wire that takes time, and passes all through the real codec."""

    def __init__(self, channel, delay):
        self._channel, self._delay, self._decoder = channel, delay, Decoder()

    async def send(self, frame):
        if delay := self._delay():
            await trio.sleep(delay)
        self._channel.send_nowait(self._decoder.feed(encode(frame)))


class Rig:
    def __init__(self, setup: Setup, rng: random.Random) -> None:
        self.setup, self._rng = setup, rng
        backend, self._states = ToyHybrid() if setup.slots else ToyBackend(), States(setup.slots, 2)
        backend.allocate(setup.blocks, setup.slots)
        sizes = setup.blocks, setup.step_tokens, setup.max_running
        scheduler = Scheduler(*sizes, setup.prefix_caching, states=self._states if setup.slots else None)
        self.engine, self.link = Engine(backend, scheduler, CONTEXT), Link()
        self.step = STEP
        self.lost: str | None = None
        self._callers: list[Caller] = []
        self._batcher = trio.CancelScope()
        self._down, self._up = trio.open_memory_channel(math.inf), trio.open_memory_channel(math.inf)

    @asynccontextmanager
    async def running(self):
        with (
            mock.patch("trio.to_thread.run_sync", self._in_thread),
            mock.patch("actors.request.run_errand", self._in_thread),
        ):
            async with trio.open_nursery() as self.nursery:
                self.nursery.start_soon(self._run_batcher)
                self.nursery.start_soon(self._run_link)
                with trio.fail_after(600):
                    yield self
                self.nursery.cancel_scope.cancel()

    def start(self, ask: Ask, stalled=False, **config) -> Caller:
        self._callers.append(caller := Caller(ask, stalled))
        self.nursery.start_soon(self._serve, caller, config)
        return caller

    async def answer(self, ask: Ask, **config) -> Caller:
        caller = self.start(ask, **config)
        await caller.done.wait()
        return caller

    def hang_batcher(self):
        self._batcher.cancel()

    def kill_batcher(self):
        self.hang_batcher()
        self._down[1].close()
        self._up[0].close()

    async def assert_idle(self):
        await trio.sleep(1)
        assert (len(self.engine), self.engine.scheduler.used_blocks) == (0, 0)
        assert (self.link.load.running, self.link.load.waiting, self.link.load.used_blocks) == (0, 0, 0)
        assert self._states.free == self.setup.slots

    def _lag(self):
        return self.setup.lag and self._rng.choice([0, 0, self._rng.uniform(0, self.setup.lag)])

    async def _in_thread(self, function, *arguments):
        """The virtual clock cannot wait for a real thread. Like one, this cannot be cancelled once it has begun."""
        await trio.lowlevel.checkpoint_if_cancelled()
        with trio.CancelScope(shield=True):
            await trio.sleep(self._lag())
        return function(*arguments)

    async def _run_batcher(self):
        with self._batcher, suppress(trio.ClosedResourceError):
            await run_batcher(self.engine, self._down[1], _Carrier(self._up[0], lambda: self.step + self._lag()))

    async def _run_link(self):
        down = _Carrier(self._down[0], lambda: self.setup.latency + self._lag())
        try:
            await self.link.run(down, self._up[1], STEP_TIMEOUT)
        except BatcherLost as error:
            self.lost = str(error)
            for caller in self._callers:
                caller.scope.cancel()

    async def _serve(self, caller: Caller, config):
        ask, setup = caller.ask, self.setup
        config = RequestConfig(ask.scoring, runs_ahead=setup.runs_ahead, cheap_rows=setup.cheap_rows, **config)
        drafter = Drafter(ask.prompt) if setup.cheap_rows and not ask.rules.format else None
        caller.outcome = "dropped"
        try:
            with caller.scope, caller.inbox:
                if not self.lost:
                    lease = self.link.lease(
                        caller.handle, ask.prompt, len(ask.prompt), ask.sampling, ask.scoring, ask.salt
                    )
                    await run_request(caller.inbox, caller.generation, lease, caller, config, drafter)
                    caller.outcome = "finished"
        except ModelFault:
            caller.outcome = "fault"
        except InvalidRequest:
            caller.outcome = "refused"
        caller.done.set()


def run_seeded(seed: int, function, *arguments):
    """Trio shuffles the tasks that are ready. These are the hooks by which Hypothesis makes that repeatable."""
    with mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True):
        trio._core._run._r.seed(seed)
        return trio.run(function, *arguments, clock=trio.testing.MockClock(autojump_threshold=0))

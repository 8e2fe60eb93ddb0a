"""The batcher actor, which owns the engine. It has its process to itself, so a step may block the event loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import assert_never

import trio

from actors.messages import Admit, Extend, FromBatcher, Grant, Limits, Load, Measure, Pause, Release, Step, ToBatcher
from engine.backend import BLOCK
from engine.core import Engine
from engine.interface import Failed, Sampled

# After a step, how long to wait for the requests that were in it. One that is late sits out a step.
PATIENCE = 0.015
# How long to listen for news between steps when nobody owes an answer.
GLANCE = 0.001


async def run_batcher(
    engine: Engine,
    inbox: trio.abc.ReceiveChannel[Sequence[ToBatcher]],
    out: trio.abc.SendChannel[Sequence[FromBatcher]],
) -> None:
    """Step for as long as anyone has credit. Returns when the front end has gone."""
    credit = _Credit(engine)
    wait, measuring, since = math.inf, False, 0.0
    with suppress(trio.EndOfChannel, trio.BrokenResourceError):
        while True:
            with trio.move_on_after(wait):
                while True:
                    for message in await inbox.receive():
                        if isinstance(message, Measure):
                            measuring = True
                            await _rehearse(engine, out)
                        else:
                            credit.apply(message)
                    if not credit.owing:
                        break
            if wait == math.inf:
                since = trio.current_time()
            results = engine.step()
            now = trio.current_time()
            timed = [report_step(engine, now - since)] if measuring and results is not None else []
            since = now
            credit.spend(results or ())
            wait = math.inf if results is None else PATIENCE if credit.owing else GLANCE
            await out.send([*(results or ()), *timed, _load(engine)])


async def _rehearse(engine: Engine, out: trio.abc.SendChannel[Sequence[FromBatcher]]) -> None:
    """So that even the first calls are judged by this machine's pace."""
    scheduler = engine.scheduler
    await out.send([Limits(scheduler.total_blocks * BLOCK, BLOCK, scheduler.step_tokens, scheduler.max_running)])
    if engine.backend.capabilities.accelerated:
        # Its first large step compiles kernels.
        engine.rehearse(scheduler.step_tokens)
    for size in (scheduler.step_tokens, 1):
        began = trio.current_time()
        tokens = engine.rehearse(size)
        await out.send([Step(tokens, trio.current_time() - began, scheduler.usual_length)])


def report_step(engine: Engine, seconds: float) -> Step:
    scheduler = engine.scheduler
    shared = scheduler.shared_blocks * BLOCK
    return Step(engine.last_tokens, seconds, scheduler.usual_length, shared, engine.last_unfinished, scheduler.leads)


class _Credit:
    """The engine holds credit for one output a request. Any more waits here."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._left: dict[int, int] = {}
        # Those who were in the last step, and cannot be in the next until they answer.
        self.owing: set[int] = set()

    def apply(self, message: Admit | Grant | Extend | Pause | Release) -> None:
        engine, request = self._engine, message.request
        self.owing.discard(request)
        match message:
            case Grant():
                engine.grant(request, message.position, message.constraints, message.forced, message.draft)
                self._left[request] = 1
            case Extend():
                self._left[request] += 1
                if self._left[request] == 1:
                    engine.renew(request)
            case Admit():
                options = message.sampling, message.scoring, message.salt, message.standing
                engine.admit(request, message.tokens, message.prompt_length, *options)
            case Pause():
                engine.pause(request)
            case Release():
                engine.release(request)
                self._left.pop(request, None)
            case _:
                assert_never(message)

    def spend(self, results: Sequence[Sampled | Failed]) -> None:
        self.owing = set()
        for result in results:
            if isinstance(result, Sampled):
                self._left[result.request] -= 1
                if self._left[result.request]:
                    self._engine.renew(result.request)
                else:
                    self.owing.add(result.request)


def _load(engine: Engine) -> Load:
    scheduler = engine.scheduler
    running = scheduler.running
    return Load(running, len(engine) - running, scheduler.used_blocks, scheduler.preemptions)

"""The batcher actor, which owns the engine and steps it for the requests that have credit.

It has a process to itself, so a step may block the event loop.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import assert_never

import trio

from actors.messages import Admit, Extend, FromBatcher, Grant, Limits, Load, Measure, Pause, Release, Step, ToBatcher
from engine.backend import BLOCK
from engine.core import Engine
from engine.interface import Failed, Sampled

# Seconds to wait after a step for its requests' next grants. A request whose grant is late misses one step.
PATIENCE = 0.015
# Seconds to wait for messages between steps when no grant is outstanding.
GLANCE = 0.001
# The next step is launched early if this share of the current step's requests can be in it. The others miss it.
SHARE_AHEAD = 0.75


async def run_batcher(
    engine: Engine,
    inbox: trio.abc.ReceiveChannel[Sequence[ToBatcher]],
    out: trio.abc.SendChannel[Sequence[FromBatcher]],
) -> None:
    """Step the engine while any request has credit, and idle otherwise. Returns when the front end has gone."""
    credit = _Credit(engine)
    wait, measuring, since = math.inf, False, 0.0

    async def hear() -> None:
        nonlocal measuring
        for message in await inbox.receive():
            if isinstance(message, Measure):
                measuring = True
                await _rehearse(engine, out)
            else:
                credit.apply(message)

    with suppress(trio.EndOfChannel, trio.BrokenResourceError):
        while True:
            if not engine.in_flight:
                with trio.move_on_after(wait):
                    await hear()
                    while credit.owing:
                        await hear()
            if wait == math.inf:
                since = trio.current_time()
            results = await _step_with_overlap(engine, credit, hear) if engine.overlaps else engine.step()
            now = trio.current_time()
            timed = [report_step(engine, now - since)] if measuring and results is not None else []
            since = now
            credit.spend(results or ())
            wait = math.inf if results is None else PATIENCE if credit.owing else GLANCE
            await out.send([*(results or ()), *timed, _load(engine)])


async def _step_with_overlap(
    engine: Engine, credit: _Credit, hear: Callable[[], Awaitable[None]]
) -> list[Sampled | Failed] | None:
    """Return the oldest step's results. While the device runs it, launch the next step if its credit comes in time."""
    if not engine.in_flight:
        engine.launch()
    if not engine.in_flight:
        return None
    due = engine.due()
    # If most requests are in lock step, waiting is useless: they give no credit until they have these results.
    while len(credit.running_ahead.intersection(due)) >= SHARE_AHEAD * len(due):
        with trio.move_on_after(GLANCE):
            await hear()
        due, done = engine.due(), engine.is_done()
        renewed = credit.ahead(due)
        if len(renewed) >= SHARE_AHEAD * len(due) and (done or not credit.owing):
            engine.launch_ahead(renewed)
            break
        if done:
            break
    return engine.collect()


async def _rehearse(engine: Engine, out: trio.abc.SendChannel[Sequence[FromBatcher]]) -> None:
    """Send the limits and time two dummy steps, so that `--max-wait` has timings even for the first calls."""
    scheduler = engine.scheduler
    await out.send([Limits(scheduler.total_blocks * BLOCK, BLOCK, scheduler.step_tokens, scheduler.max_running)])
    if engine.backend.capabilities.accelerated:
        # On an accelerator the first large step compiles kernels, so it must not be the one that is timed.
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
    """Each request's unspent credit. The engine holds one step's worth, and any more waits here."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._left: dict[int, int] = {}
        # Requests that were in the last step, and cannot be in the next until they send more credit.
        self.owing: set[int] = set()
        # Requests that have sent credit early since their last grant.
        self.running_ahead: set[int] = set()

    def apply(self, message: Admit | Grant | Extend | Pause | Release) -> None:
        if isinstance(message, Extend):
            self._extend(message.requests)
            return
        engine, request = self._engine, message.request
        self.owing.discard(request)
        match message:
            case Grant():
                engine.grant(request, message.position, message.constraints, message.forced, message.draft)
                self._left[request] = 1
                self.running_ahead.discard(request)
            case Admit():
                options = message.sampling, message.scoring, message.salt, message.standing
                engine.admit(request, message.tokens, message.prompt_length, *options)
            case Pause():
                engine.pause(request)
            case Release():
                engine.release(request)
                self._left.pop(request, None)
                self.running_ahead.discard(request)
            case _:
                assert_never(message)

    def _extend(self, requests: Sequence[int]) -> None:
        self.owing.difference_update(requests)
        for request in requests:
            self._left[request] += 1
            if self._left[request] == 1:
                self._engine.renew(request)
            else:
                self.running_ahead.add(request)

    def ahead(self, due: Sequence[int]) -> set[int]:
        """The requests in `due` that have credit for another step after the one in flight."""
        return {request for request in due if self._left[request] > 1}

    def spend(self, results: Sequence[Sampled | Failed]) -> None:
        self.owing = set()
        for result in results:
            if isinstance(result, Sampled) and result.request in self._left:
                self._left[result.request] -= 1
                if self._left[result.request]:
                    self._engine.renew(result.request)
                else:
                    self.owing.add(result.request)


def _load(engine: Engine) -> Load:
    scheduler = engine.scheduler
    running = scheduler.running
    return Load(running, len(engine) - running, scheduler.used_blocks, scheduler.preemptions)

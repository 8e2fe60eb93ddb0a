"""Runs many small jobs, such as one step's format masks, off the event loop in a single call to a thread.

Handing work to a thread costs ten times as much as a typical mask. So jobs ("errands") that are submitted in the same
turn of the loop share one hand-over (a "trip"). If one job is slow, those behind it move to their own threads after
`PATIENCE` seconds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import outcome
import trio

Result = TypeVar("Result")

# Shorter than `actors.batcher.PATIENCE`, so that a request that was held up can still be in the next step.
PATIENCE = 0.008


class _Trip:
    def __init__(self) -> None:
        self.waiting: deque[Callable[[], Any]] = deque()
        self.results: dict[Callable[[], Any], outcome.Outcome[Any]] = {}
        self.over = trio.Event()

    def leave(self) -> None:
        token = trio.lowlevel.current_trio_token()
        trio.lowlevel.start_thread_soon(self._do_all, lambda _: self._come_back(token), "errands")

    def take_back(self, work: Callable[[], Any]) -> bool:
        """Remove a job from the queue. Returns False if the thread has already begun it."""
        with suppress(ValueError):
            self.waiting.remove(work)
            return True
        return False

    def _do_all(self) -> None:
        with suppress(IndexError):
            while True:
                work = self.waiting.popleft()
                self.results[work] = outcome.capture(work)

    def _come_back(self, token: trio.lowlevel.TrioToken) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(self.over.set)


_boarding = trio.lowlevel.RunVar[_Trip | None]("boarding", None)


async def run_errand(work: Callable[[], Result]) -> Result:
    """Run `work` in a thread. As with `trio.to_thread.run_sync`, work that has begun cannot be cancelled."""
    await trio.lowlevel.checkpoint_if_cancelled()
    trip = _boarding.get() or _Trip()
    trip.waiting.append(work)
    if not _boarding.get():
        _boarding.set(trip)
        await trio.lowlevel.cancel_shielded_checkpoint()
        _boarding.set(None)
        trip.leave()
    while work not in trip.results:
        with trio.move_on_after(PATIENCE, shield=True):
            await trip.over.wait()
        if trip.take_back(work):
            return await trio.to_thread.run_sync(work)
    result: Result = trip.results.pop(work).unwrap()
    return result

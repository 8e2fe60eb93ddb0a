"""Runs requests' blocking work in threads, fairly between callers, and stops it when its caller has left."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

from service.shares import Turns

Result = TypeVar("Result")

# Work on up to this many bytes runs on the event loop, since a thread would cost more than it saves.
LIGHT_BYTES = 1024
SMALL_BYTES = 32 << 10
# For each lane, the largest input in bytes and the number of threads. A job needs many times its input in memory, so
# large ones run one at a time, and small ones have their own threads.
LANES = ((SMALL_BYTES, 8), (512 << 10, 2), (math.inf, 1))


class Threads:
    def __init__(self) -> None:
        self._lanes = [(most, Turns(threads)) for most, threads in LANES]

    async def run(self, caller: str, size: int, work: Callable[[], Result]) -> Result:
        """Run `work`, which reads about `size` bytes, in the lane for that size.

        A cancel waits for the work's next `stop_if_abandoned`, so its thread and memory stay counted while it runs.
        """
        if size <= LIGHT_BYTES:
            await trio.lowlevel.checkpoint_if_cancelled()
            return work()
        async with next(turns for most, turns in self._lanes if size <= most).taken(caller):
            return await trio.to_thread.run_sync(_leaving_nothing, work)


def _leaving_nothing(work: Callable[[], Result]) -> Result:
    """Clear an error's frames, which would otherwise keep all that `work` had built alive and uncounted."""
    try:
        return work()
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def stop_if_abandoned() -> None:
    """Raise `trio.Cancelled` if this thread's work was cancelled. Long work calls this every few milliseconds."""
    # Trio raises RuntimeError outside its own threads, where nothing can be cancelled.
    with suppress(RuntimeError):
        trio.from_thread.check_cancelled()

"""Work for callers that runs in threads, and stops when its caller has left."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import trio

from service.shares import Turns

Result = TypeVar("Result")

# For work on up to this many bytes, a trip to a thread would cost more than it saves.
LIGHT_BYTES = 1024
SMALL_BYTES = 32 << 10
# The most bytes that a job of each lane reads, and the lane's threads. A job needs many times its input in memory, so
# large ones go one at a time, and hold up no small ones.
LANES = ((SMALL_BYTES, 8), (512 << 10, 2), (math.inf, 1))


class Threads:
    def __init__(self) -> None:
        self._lanes = [(most, Turns(threads)) for most, threads in LANES]

    async def run(self, caller: str, size: int, work: Callable[[], Result]) -> Result:
        """Do `work`, which reads about `size` bytes.

        A cancel waits for the work's next `stop_if_abandoned`, so that it is counted for as long as it runs.
        """
        if size <= LIGHT_BYTES:
            await trio.lowlevel.checkpoint_if_cancelled()
            return work()
        async with next(turns for most, turns in self._lanes if size <= most).taken(caller):
            return await trio.to_thread.run_sync(_leaving_nothing, work)


def _leaving_nothing(work: Callable[[], Result]) -> Result:
    """An error's frames would hold all that the work had built, uncounted, for as long as anything holds the error."""
    try:
        return work()
    except BaseException as error:
        cause: BaseException | None = error
        while cause:
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        raise


def stop_if_abandoned() -> None:
    """Long work calls this every few milliseconds. In a thread that nobody waits for, it raises `trio.Cancelled`."""
    # Outside a thread of Trio's there is nobody to leave.
    with suppress(RuntimeError):
        trio.from_thread.check_cancelled()

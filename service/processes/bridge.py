"""Runs Trio in guest mode on the asyncio loop that grpc.aio needs.

Both run on one thread, so either may call the other's synchronous functions, and a token costs no thread switch.
Neither can await the other's coroutines directly: use `in_asyncio` and `in_trio`, which also pass on cancellation.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import outcome
import trio
import uvloop

Result = TypeVar("Result")

# In seconds. While Trio's turns are shorter than this, they are never delayed.
LONG_TURN = 0.004


class _Guest:
    """Runs Trio's turns on the asyncio loop, and gives way to incoming gRPC calls.

    grpc.aio accepts calls one at a time, each over several turns of the loop. With a long Trio turn between any two,
    one caller's burst would keep the next caller waiting for seconds. So Trio waits while calls keep coming, but for no
    longer than its recent turns took.
    """

    def __init__(self) -> None:
        self.last_call = self._last_turn = self._turn_seconds = 0.0

    def run(self, turn: Callable[[], object]) -> None:
        now, long = time.monotonic(), self._turn_seconds
        if long > LONG_TURN and now < min(self.last_call + long / 2, self._last_turn + long):
            asyncio.get_running_loop().call_later(0.001, self.run, turn)
            return
        turn()
        self._last_turn = time.monotonic()
        # A decaying maximum, since each step has one long turn among several short ones.
        self._turn_seconds = max(self._last_turn - now, 0.9 * long)


_guest = _Guest()


def note_call() -> None:
    """Record that grpc.aio has just accepted a call, and so may have more waiting."""
    _guest.last_call = time.monotonic()


def run(main: Callable[[], Awaitable[Result]]) -> Result:
    """Run a Trio function with an asyncio loop under it. Trio handles the signals."""

    async def host() -> Result:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[outcome.Outcome[Result]] = loop.create_future()
        trio.lowlevel.start_guest_run(
            main,
            run_sync_soon_threadsafe=lambda turn: loop.call_soon_threadsafe(_guest.run, turn),
            run_sync_soon_not_threadsafe=lambda turn: loop.call_soon(_guest.run, turn),
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        return (await done).unwrap()

    loop = uvloop.new_event_loop()
    try:
        return loop.run_until_complete(host())
    finally:
        loop.close()


async def in_asyncio(work: Coroutine[Any, Any, Result]) -> Result:
    """From Trio, await asyncio code. Cancelling the wait cancels the work."""
    done = trio.Event()
    task = asyncio.get_running_loop().create_task(work)
    task.add_done_callback(lambda _: done.set())
    try:
        await done.wait()
    finally:
        task.cancel()
    return task.result()


async def in_trio(nursery: trio.Nursery, work: Callable[[], Awaitable[Result]]) -> Result:
    """From asyncio, await Trio code, which runs in `nursery`. If either side is cancelled, so is the other."""
    future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
    scope = trio.CancelScope()

    async def run_there() -> None:
        try:
            with scope:
                result = await work()
                if not future.done():
                    future.set_result(result)
        except Exception as error:
            if not future.done():
                future.set_exception(error)
        finally:
            future.cancel()

    nursery.start_soon(run_there)
    try:
        return await future
    finally:
        scope.cancel()

"""Trio as a guest of grpc.aio's asyncio loop. The whole bridge is here.

Both run on one thread, so either may call the other's synchronous functions, and a token costs no thread switch.
Awaiting is what does not cross, and with it cancellation: that takes the two functions below.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import outcome
import trio
import uvloop

Result = TypeVar("Result")


def run(main: Callable[[], Awaitable[Result]]) -> Result:
    """Run a Trio function with an asyncio loop under it. Signals are Trio's."""

    async def host() -> Result:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[outcome.Outcome[Result]] = loop.create_future()
        trio.lowlevel.start_guest_run(
            main,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            run_sync_soon_not_threadsafe=loop.call_soon,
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
    """From Trio, await asyncio code. If this is cancelled, so is that."""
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

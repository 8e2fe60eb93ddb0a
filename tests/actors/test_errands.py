import threading
from functools import partial

import pytest
import trio

from actors.errands import run_errand
from tests.running import PATIENCE


async def test_errands_that_come_up_together_share_a_thread_and_get_their_own_results(mock_clock):
    results = {}

    async def ask(number):
        results[number] = await run_errand(lambda: (number, threading.get_ident()))

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(ask, number)
    [thread] = {thread for _, thread in results.values()}
    assert thread != threading.get_ident()
    assert results == {number: (number, thread) for number in range(20)}


async def test_a_long_errand_holds_up_no_other_and_is_waited_for_when_cancelled():
    free, done = threading.Event(), []

    async def ask(work):
        done.append(await run_errand(work))
        if len(done) == 10:
            nursery.cancel_scope.cancel()
            free.set()

    async with trio.open_nursery() as nursery:
        for number in range(11):
            nursery.start_soon(ask, partial(free.wait, PATIENCE) if number == 5 else partial(str, number))
    assert (len(done), done[-1]) == (11, True)


async def test_an_errands_exception_is_its_askers_alone():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run_errand, list)
        with pytest.raises(IndexError):
            await run_errand([].pop)

import threading
import weakref

import pytest
import trio
import trio.testing

from service.shares import Shares, Turns
from service.threads import LANES, Threads, stop_if_abandoned


def fill(shares, caller):
    while shares.has_room(caller):
        shares.add(caller, 1)
    return shares.held_by(caller)


def test_a_caller_gets_its_share_of_a_limit_that_another_has_reached_but_new_names_do_not_go_on_for_ever():
    shares = Shares(12)
    assert [fill(shares, caller) for caller in "abcde"] == [12, 6, 4, 2, 0]


async def test_a_free_slot_goes_round_the_callers_and_a_cancelled_wait_takes_none():
    turns, order, left = Turns(1), [], trio.CancelScope()

    async def take(caller, scope):
        with scope:
            async with turns.taken(caller):
                order.append(caller)

    async with trio.open_nursery() as nursery, turns.taken("first"):
        for caller in "aaacbb":
            nursery.start_soon(take, caller, left if caller == "c" else trio.CancelScope())
            await trio.testing.wait_all_tasks_blocked()
        left.cancel()
        await trio.testing.wait_all_tasks_blocked()
    assert "".join(order) == "ababa"


async def test_a_caller_leaves_one_of_several_slots_to_the_others():
    turns, inside = Turns(3), []

    async def stay(caller):
        async with turns.taken(caller):
            inside.append(caller)
            await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        for caller in "aaaab":
            nursery.start_soon(stay, caller)
            await trio.testing.wait_all_tasks_blocked()
        assert "".join(inside) == "aab"
        nursery.cancel_scope.cancel()


async def test_large_work_goes_one_at_a_time_holds_up_no_small_work_and_stops_when_its_caller_leaves():
    threads, begun, stopped, running = Threads(), [], [], threading.Event()

    def endless():
        begun.append(True)
        running.set()
        try:
            while True:
                stop_if_abandoned()
        finally:
            stopped.append(True)

    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(threads.run, "a", LANES[-2][0] + 1, endless)
        assert await threads.run("a", LANES[0][0], running.wait)
        nursery.cancel_scope.cancel()
    assert begun == stopped == [True]


async def test_work_that_fails_in_a_thread_holds_nothing_through_its_error():
    built = []

    def parse():
        value = {"large"}
        built.append(weakref.ref(value))
        raise ValueError

    def work():
        try:
            parse()
        except ValueError:
            raise LookupError from None

    with pytest.raises(LookupError) as caught:
        await Threads().run("a", 1 << 20, work)
    assert (caught.type, built[0]()) == (LookupError, None)

import asyncio
import time

import trio

from service.processes import bridge


def test_a_burst_of_calls_is_picked_up_without_a_long_turn_of_trios_between_any_two_and_does_not_stop_trio():
    turns = 0

    async def take_long_turns():
        nonlocal turns
        while True:
            time.sleep(0.02)  # noqa: ASYNC251
            turns += 1
            await trio.lowlevel.checkpoint()

    async def pick_up_calls():
        calls = 0
        while turns < 8:
            bridge.note_call()
            calls += 1
            await asyncio.sleep(0)
        return calls

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(take_long_turns)
            calls = await bridge.in_asyncio(pick_up_calls())
            nursery.cancel_scope.cancel()
        return calls

    assert bridge.run(main) > 5 * turns

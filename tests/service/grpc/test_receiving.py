import asyncio

from service.errors import CallError
from service.grpc.receiving import LOOK_EVERY, MOST_GROWTH, Receiver


class Arriving:
    """A call whose message is whole when `whole` is set."""

    def __init__(self, whole):
        self._whole = whole

    async def read(self):
        await self._whole.wait()
        return b"message"


def outcomes(callers, growth):
    async def run():
        receiver, whole = Receiver(idle_timeout=600), asyncio.Event()
        reads = [asyncio.create_task(receiver.read(Arriving(whole), caller)) for caller in callers]
        await asyncio.sleep(0)
        await asyncio.sleep(2 * LOOK_EVERY)
        buffered = b"x" * growth
        for _ in range(3):
            await asyncio.sleep(LOOK_EVERY)
        whole.set()
        del buffered
        return await asyncio.gather(*reads, return_exceptions=True)

    return [result.status.name if isinstance(result, CallError) else "read" for result in asyncio.run(run())]


def test_calls_that_have_sent_nothing_yet_are_left_alone():
    assert outcomes("aaaaab", 0) == ["read"] * 6


def test_when_arriving_messages_take_too_much_each_callers_oldest_is_spared():
    assert outcomes("aaaab", 2 * MOST_GROWTH) == ["read", "read", "RESOURCE_EXHAUSTED", "RESOURCE_EXHAUSTED", "read"]

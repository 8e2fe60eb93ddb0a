import asyncio
from types import SimpleNamespace

import pytest

from service import heap
from service.calls.memory import MB, Memory
from service.grpc import listening


@pytest.mark.parametrize(("callers", "refused"), [("abaa", "a-aa"), ("abcd", "--cd")])
@pytest.mark.parametrize(("looks", "most"), [(1, listening.MOST_UNCOUNTED), (1000, listening.MOST_SUDDEN)])
def test_streams_are_refused_only_once_the_process_has_outgrown_its_requests(
    monkeypatch, callers, refused, looks, most
):
    monkeypatch.setattr(listening, "LOOKS_REMEMBERED", looks)
    sizes, steer = [100 * MB], asyncio.Event()
    monkeypatch.setattr(listening, "LOOK_EVERY", 0)
    monkeypatch.setattr(heap, "resident_bytes", lambda: sizes[-1])

    async def next_message():
        await steer.wait()
        return b"steer"

    async def listen():
        with (memory := Memory(100)).hold("a") as hold:
            hold.grow(10 * MB, "it")
        listener, context = listening.Listener(memory), SimpleNamespace(read=next_message)
        reads, ended = [asyncio.create_task(listener.read(context, caller)) for caller in callers], []
        for growth in (0, most + (10 * MB if looks == 1 else 0), 1):
            sizes.append(sizes[-1] + growth)
            for _ in range(20):
                await asyncio.sleep(0)
            ended.append("".join(caller if read.done() else "-" for caller, read in zip(callers, reads, strict=True)))
        steer.set()
        return ended, await asyncio.gather(*reads, return_exceptions=True)

    ended, results = asyncio.run(listen())
    assert ended == ["----", "----", refused]
    assert (results[1], results[3].retry_after) == (b"steer", 1)

import heapq
import itertools
from functools import partial
from types import SimpleNamespace

import pytest

from actors.link import Link
from service.calls import writers
from service.calls.call import Call
from service.calls.writers import LONGEST_HOLD, MOST_SAVED, WRITE_DELAY, WRITES_A_SECOND, Writers
from service.errors import CallError, Status
from service.telemetry.metrics import Metrics
from stopline.v1 import generation_pb2 as pb
from stopping import Progress


class Loop:
    """An event loop on a virtual clock."""

    def __init__(self):
        self.now, self._timers, self._order = 0.0, [], itertools.count()

    def call_later(self, delay, callback):
        heapq.heappush(self._timers, (self.now + delay, next(self._order), callback))

    def call_soon(self, callback):
        self.call_later(0, callback)

    def run(self):
        while self._timers:
            self.now, _, callback = heapq.heappop(self._timers)
            callback()


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    monkeypatch.setattr(writers, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    monkeypatch.setattr(writers, "time", SimpleNamespace(monotonic=lambda: loop.now))
    return loop


def waits_of_writes(loop, streams, step, seconds=2, urgent=()):
    """For each stream, how long each of its writes came after the oldest token in it."""
    all_writers, oldest, waits = Writers(), {}, [[] for _ in range(streams)]

    def write(stream):
        waits[stream].append(loop.now - oldest.pop(stream))

    def take_step():
        for stream in range(streams):
            if stream not in oldest:
                oldest[stream] = loop.now
                all_writers.wake(partial(write, stream), stream in urgent)

    for index in range(round(seconds / step)):
        loop.call_later(index * step, take_step)
    loop.run()
    assert not oldest
    return waits


@pytest.mark.parametrize(("streams", "step"), [(1, 0.002), (16, 0.01), (200, 0.1)])
def test_under_a_light_load_no_write_is_held(loop, streams, step):
    for waits in waits_of_writes(loop, streams, step):
        assert waits == pytest.approx([WRITE_DELAY] * round(2 / step))


def test_a_heavy_load_is_written_at_the_rate_and_shared_evenly(loop):
    counts = list(map(len, waits_of_writes(loop, 200, 0.012)))
    assert sum(counts) == pytest.approx(WRITES_A_SECOND * (loop.now + MOST_SAVED), rel=0.05)
    assert min(counts) > 0.8 * max(counts)


def test_however_many_streams_there_are_none_is_held_for_long(loop):
    # The last writes are slower, as the queue empties.
    assert max(max(waits[:-1]) for waits in waits_of_writes(loop, 2000, 0.012)) < 1.3 * LONGEST_HOLD


def test_an_urgent_write_passes_those_that_are_held(loop):
    assert max(waits_of_writes(loop, 256, 0.012, urgent={255})[255]) == pytest.approx(WRITE_DELAY)


def test_news_is_urgent_until_the_first_text_has_been_taken_and_at_the_end():
    wakes, group = [], SimpleNamespace(caller=SimpleNamespace(name=""), number=0)
    call = Call(group, SimpleNamespace(start=pb.Start()), wakes.append, 1, Metrics(Link(), lambda: 0))
    for text in ("", "a", "b"):
        call.put(Progress((1,), text, "", None))
        call.put(Progress((1,), "", "", None))
        assert call.take_delta().text == text
    call.put(Progress((1,), "c", "", None))
    call.fail(CallError(Status.UNAVAILABLE, "gone"))
    assert wakes == [True, True, False, False, True]

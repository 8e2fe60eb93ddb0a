"""HTTP/2: sending callers elsewhere, readers that stall, callers that leave, and what a connection may hold."""

import httpx2
import pytest
import trio
import trio.testing
from h2.errors import ErrorCodes
from hyperframe.frame import ContinuationFrame, GoAwayFrame, HeadersFrame, SettingsFrame

from tests.service.http.connections import calling, listening, until

NOTICE, WINDOW = (2**31 - 1, 0), 65_535


async def test_bodies_larger_than_any_window_go_both_ways():
    body = bytes(range(256)) * 2000
    async with listening() as server, calling(server.port) as caller:
        assert await caller.read(await caller.ask("/echo", body)) == body


async def test_an_answer_to_head_has_no_body():
    async with listening() as server, calling(server.port) as caller:
        assert await caller.read(await caller.ask("/echo", method="HEAD")) == b""


@pytest.mark.parametrize("upgrade", [None, "/held"])
async def test_a_drain_sends_goaway_and_running_streams_go_on_to_their_end(upgrade):
    async with listening() as server, calling(server.port, upgrade) as caller:
        running = 1 if upgrade else await caller.ask("/held")
        await caller.wait(lambda: caller.bodies[running])
        server.draining.set()
        await caller.wait(lambda: len(caller.goaways) == 2)
        assert caller.goaways == [NOTICE, (running, 0)]
        late = await caller.ask("/echo")
        await caller.wait(lambda: late in caller.ends)
        assert caller.ends[late] == "REFUSED_STREAM"
        server.release.set()
        assert await caller.read(running) == b"first last"


async def test_a_request_that_crosses_the_goaway_is_served():
    async with listening() as server, calling(server.port) as caller:
        await caller.settle()
        server.draining.set()
        await trio.testing.wait_all_tasks_blocked()
        crossing = await caller.ask("/echo")
        assert await caller.read(crossing) == b"nothing"
        await caller.wait(lambda: caller.goaways == [NOTICE, (crossing, 0)])


async def test_an_idle_connection_gets_goaway_at_its_age():
    async with listening(max_connection_age=0.05) as server, calling(server.port) as caller:
        await caller.wait(lambda: caller.goaways == [NOTICE, (0, 0)])


async def test_a_connection_made_during_a_drain_is_served_before_it_is_sent_away():
    async with listening() as server:
        server.draining.set()
        async with calling(server.port) as caller:
            await caller.settle()
            assert not caller.goaways
            assert await caller.read(await caller.ask("/echo")) == b"nothing"
            await caller.wait(lambda: caller.goaways == [NOTICE, (1, 0)])


async def test_an_answer_that_asks_for_a_new_connection_comes_after_a_goaway():
    async with listening() as server, calling(server.port) as caller:
        await caller.read(await caller.ask("/last"))
        assert caller.goaways[0] == NOTICE


async def test_httpx_keeps_its_running_stream_through_a_drain_and_then_moves_to_a_new_connection():
    client = httpx2.AsyncClient(http1=False, http2=True, timeout=None, trust_env=False)
    async with listening() as server, client:
        url = f"http://127.0.0.1:{server.port}"
        async with client.stream("GET", f"{url}/held") as running:
            server.draining.set()
            await trio.testing.wait_all_tasks_blocked()
            server.release.set()
            assert await running.aread() == b"first last"
        for _ in range(2):
            await trio.testing.wait_all_tasks_blocked()
            assert (await client.post(f"{url}/echo", content=b"again")).content == b"again"
        assert len({id(exchange.connection) for exchange in server.begun}) == 3


async def test_a_callers_own_goaway_leaves_its_streams_running():
    async with listening() as server, calling(server.port) as caller:
        running = await caller.ask("/held")
        await caller.send(GoAwayFrame().serialize())
        await caller.settle()
        server.release.set()
        assert await caller.read(running) == b"first last"


@pytest.mark.parametrize("resets", [False, True])
async def test_an_idle_connection_is_closed_with_a_goaway(resets):
    async with listening(idle_timeout=0.3) as server, calling(server.port) as caller:
        if resets:
            caller.h2.reset_stream(await caller.ask("/held"))
            await caller.send()
        await caller.wait(lambda: caller.closed)
        assert [code for _, code in caller.goaways] == [0]


async def test_a_stream_with_no_window_holds_up_its_writer_and_no_other():
    async with listening() as server, calling(server.port) as caller:
        stalled = await caller.ask("/endless")
        await caller.wait(lambda: len(caller.bodies[stalled]) == WINDOW)
        for _ in range(20):
            assert await caller.read(await caller.ask("/echo")) == b"nothing"
        assert server.written <= WINDOW
        caller.h2.increment_flow_control_window(WINDOW, stalled)
        await caller.send()
        await caller.wait(lambda: len(caller.bodies[stalled]) == 2 * WINDOW)


async def test_a_stalled_stream_is_reset_and_its_connection_goes_on():
    async with listening(stall_timeout=0.3) as server, calling(server.port) as caller:
        stalled = await caller.ask("/endless")
        await caller.wait(lambda: stalled in caller.ends)
        assert (caller.ends[stalled], server.ended[0].stall.status.name) == ("INTERNAL_ERROR", "DEADLINE_EXCEEDED")
        assert await caller.read(await caller.ask("/echo")) == b"nothing"


@pytest.mark.parametrize("path", ["/held", "/endless"])
@pytest.mark.parametrize("how", ["reset", "close"])
async def test_a_caller_that_leaves_stops_its_work_and_has_not_stalled(path, how):
    async with listening(stall_timeout=3600) as server, calling(server.port) as caller:
        stream = await caller.ask(path)
        await caller.wait(lambda: len(caller.bodies[stream]) in (len("first "), WINDOW))
        caller.h2.reset_stream(stream)
        await (caller.send() if how == "reset" else caller.wire.aclose())
        await until(lambda: server.ended)
        assert server.ended[0].stall is None


async def test_a_body_that_goes_on_after_its_answer_costs_only_its_own_stream(monkeypatch):
    monkeypatch.setattr("service.http.exchange.UNWANTED_BODY_SECONDS", 0)
    async with listening() as server, calling(server.port) as caller:
        server.release.set()
        early = await caller.ask("/held", end=False)
        await until(lambda: server.ended)
        await trio.testing.wait_all_tasks_blocked()
        caller.h2.send_data(early, b"more")
        assert await caller.read(await caller.ask("/echo")) == b"nothing"
        assert caller.bodies[early] == b"first last"


LARGE = b"\0" * (1 << 14)


@pytest.mark.parametrize(
    ("frames", "code"),
    [
        (b"\xff\xff\xff\0\0\0\0\0\1", ErrorCodes.FRAME_SIZE_ERROR),
        (
            HeadersFrame(1, LARGE).serialize() + ContinuationFrame(1, LARGE).serialize() * 4,
            ErrorCodes.ENHANCE_YOUR_CALM,
        ),
        (SettingsFrame(settings={1: 0}).serialize() * 700, ErrorCodes.ENHANCE_YOUR_CALM),
    ],
    ids=["a frame of 16 MiB", "endless headers", "endless settings"],
)
async def test_what_would_pile_up_is_refused_before_it_is_read(frames, code):
    async with listening() as server, calling(server.port) as caller:
        await caller.settle()
        caller.answers_pings = False
        await caller.send(frames)
        await caller.wait(lambda: caller.goaways)
        assert caller.goaways == [(0, code)]

"""HTTP/1.1: what comes behind a running request neither hides its caller's leaving nor piles up."""

import pytest
import trio
import trio.testing

from service.http import http1
from service.http.server import MOST_HEADERS
from tests.service.http.connections import listening, until

OFFER = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: \r\n"


def request(path, body=b"{}", headers=""):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body


async def read_until(wire, ending, received=b""):
    while ending not in received:
        data = await wire.receive_some()
        assert data
        received += data
    return received


@pytest.mark.parametrize(
    ("headers", "behind"),
    [("", b""), (OFFER, b""), ("", request("/echo")), ("", request("/echo", bytes(12 << 20)))],
    ids=["nothing", "an offer to upgrade", "a request", "more than the socket holds"],
)
async def test_a_caller_that_leaves_is_noticed_whatever_it_sent_behind(monkeypatch, headers, behind):
    monkeypatch.setattr(http1, "ENDING_SECONDS", 0)
    async with listening() as server:
        async with await trio.open_tcp_stream("127.0.0.1", server.port) as wire:
            await wire.send_all(request("/silent", headers=headers) + behind)
            await until(lambda: server.begun)
        await until(lambda: server.ended)
        assert [(exchange.path, exchange.stall) for exchange in server.begun] == [("/silent", None)]


async def test_pipelined_requests_are_answered_in_order():
    async with listening() as server, await trio.open_tcp_stream("127.0.0.1", server.port) as wire:
        await wire.send_all(request("/held") + request("/echo", b"second"))
        await read_until(wire, b"first ")
        await wire.send_all(request("/echo", b"third"))
        server.release.set()
        received = await read_until(wire, b"third")
        assert received.index(b"last") < received.index(b"second")


async def test_a_large_request_right_behind_an_answer_is_served():
    body = bytes(1 << 20) + b"end"
    async with listening() as server, await trio.open_tcp_stream("127.0.0.1", server.port) as wire:
        await wire.send_all(request("/echo") + request("/echo", body))
        assert (await read_until(wire, b"\0end")).endswith(body)


async def test_too_much_behind_a_running_request_ends_the_connection_after_its_answer(monkeypatch):
    monkeypatch.setattr(http1, "ENDING_SECONDS", 0)
    async with listening() as server, await trio.open_tcp_stream("127.0.0.1", server.port) as wire:
        await wire.send_all(request("/held") + request("/echo", bytes(12 << 20)))
        await trio.testing.wait_all_tasks_blocked(0.05)
        server.release.set()
        assert b"".join([data async for data in wire]).endswith(b"last\r\n0\r\n\r\n")
        assert len(server.begun) == 1


@pytest.mark.parametrize(("count", "status"), [(MOST_HEADERS, b"200"), (MOST_HEADERS + 1, b"431")])
async def test_too_many_headers_are_refused(count, status):
    async with listening() as server, await trio.open_tcp_stream("127.0.0.1", server.port) as wire:
        await wire.send_all(request("/echo", headers="a: b\r\n" * (count - 2)))
        assert (await read_until(wire, b"\r\n")).split()[1] == status

"""The listener with a scripted handler, and an HTTP/2 caller that does only what it is told."""

import contextlib
import socket
from collections import defaultdict
from types import SimpleNamespace

import h2.connection
import h2.events
import trio
from hyperframe.frame import Frame, GoAwayFrame

from service.calls.memory import Memory
from service.http.server import serve_http
from service.settings import Settings
from tests.running import PATIENCE

PIECE = b"x" * 1000


async def until(condition):
    with trio.fail_after(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


@contextlib.asynccontextmanager
async def listening(**settings):
    """/endless streams for ever, /held waits in mid-answer for `release`, /silent never answers, and others echo."""
    server = SimpleNamespace(draining=trio.Event(), release=trio.Event(), begun=[], ended=[], written=0)

    async def handle(exchange):
        server.begun.append(exchange)
        try:
            if exchange.path == "/endless":
                await exchange.begin(200, "text/plain", {})
                while True:
                    await exchange.write(PIECE)
                    server.written += len(PIECE)
            elif exchange.path == "/held":
                await exchange.begin(200, "text/plain", {})
                await exchange.write(b"first ")
                await server.release.wait()
                await exchange.write(b"last")
            else:
                exchange.last |= exchange.path == "/last"
                body = await exchange.read_body(Memory(None).hold(""))
                if exchange.path == "/silent":
                    await trio.sleep_forever()
                await exchange.respond(200, "text/plain", bytes(body) or b"nothing")
        finally:
            server.ended.append(exchange)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.port = listener.getsockname()[1]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(serve_http, handle, listener, None, Settings(model="", **settings), server.draining)
            with trio.fail_after(PATIENCE):
                yield server
            nursery.cancel_scope.cancel()


class Caller:
    """Gives a stream no window unless `read` does, and keeps its streams through a GOAWAY, as h2 alone would not."""

    def __init__(self, wire):
        self.wire, self.h2, self._buffer = wire, h2.connection.H2Connection(), b""
        self.bodies, self.statuses, self.ends, self.goaways = defaultdict(bytes), {}, {}, []
        self.closed, self.answers_pings, self._pongs = False, True, 0

    async def send(self, extra=b""):
        await self.wire.send_all(self.h2.data_to_send() + extra)

    async def ask(self, path, body=b"", method="POST", end=True):
        stream = self.h2.get_next_available_stream_id()
        named = {":method": method, ":scheme": "http", ":authority": "a", ":path": path}
        self.h2.send_headers(stream, list(named.items()))
        for at in range(0, len(body), 1 << 14):
            await self.wait(lambda: self.h2.local_flow_control_window(stream) >= 1 << 14)
            self.h2.send_data(stream, body[at : at + (1 << 14)])
            await self.send()
        if end:
            self.h2.end_stream(stream)
        await self.send()
        return stream

    async def read(self, stream):
        """The whole of an answer."""
        self.h2.increment_flow_control_window(1 << 30, stream)
        await self.send()
        await self.wait(lambda: stream in self.ends)
        assert self.ends[stream] == "ended"
        return self.bodies[stream]

    async def settle(self):
        """Returns when the server has dealt with all that was sent."""
        before = self._pongs
        self.h2.ping(b"settling")
        await self.send()
        await self.wait(lambda: self._pongs > before)

    async def wait(self, condition):
        while not condition():
            assert not self.closed
            with contextlib.suppress(trio.BrokenResourceError):
                if data := await self.wire.receive_some():
                    self.take(data)
                    if self.answers_pings:
                        await self.send()
                    continue
            self.closed = True

    def take(self, data):
        self._buffer += data
        while len(self._buffer) >= (size := 9 + int.from_bytes(self._buffer[:3])):
            whole, self._buffer = self._buffer[:size], self._buffer[size:]
            frame, _ = Frame.parse_frame_header(memoryview(whole[:9]))
            if isinstance(frame, GoAwayFrame):
                frame.parse_body(memoryview(whole[9:]))
                self.goaways.append((frame.last_stream_id, frame.error_code))
                continue
            for event in self.h2.receive_data(whole):
                match event:
                    case h2.events.ResponseReceived():
                        self.statuses[event.stream_id] = int(dict(event.headers)[b":status"])
                    case h2.events.DataReceived():
                        self.bodies[event.stream_id] += event.data
                    case h2.events.StreamEnded():
                        self.ends[event.stream_id] = "ended"
                    case h2.events.StreamReset():
                        self.ends.setdefault(event.stream_id, event.error_code.name)
                    case h2.events.PingAckReceived():
                        self._pongs += 1


@contextlib.asynccontextmanager
async def calling(port, upgrade=None):
    """With `upgrade`, that path is asked for over HTTP/1.1, and answered on stream 1."""
    async with await trio.open_tcp_stream("127.0.0.1", port) as wire:
        caller = Caller(wire)
        if upgrade:
            offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: "
            settings, head = caller.h2.initiate_upgrade_connection(), b""
            await wire.send_all(b"GET %s HTTP/1.1\r\nHost: a\r\n%s%s\r\n\r\n" % (upgrade.encode(), offer, settings))
            while not head.endswith(b"\r\n\r\n"):
                head += await wire.receive_some(1)
            assert head.startswith(b"HTTP/1.1 101")
        else:
            caller.h2.initiate_connection()
        caller.h2.increment_flow_control_window(1 << 30)
        await caller.send()
        yield caller

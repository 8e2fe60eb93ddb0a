"""Serves an HTTP/1.1 connection with Hypercorn, and hands it to `http2` if the caller switches to that.

This overrides private parts of Hypercorn, so pyproject.toml bounds its version.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, RawData
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.trio.tcp_server import MAX_RECV, TCPServer
from hypercorn.trio.worker_context import EventWrapper, WorkerContext
from hypercorn.typing import ConnectionState

from service.http.http2 import Application, Opening

# The most bytes of pipelined requests that are buffered behind a running one, give or take one read.
MOST_PIPELINED_BYTES = 1 << 16
# A grace period: a caller may begin a large request just before Hypercorn has marked the previous response as ended.
ENDING_SECONDS = 1


class Http1Connection(TCPServer):
    def __init__(
        self, stream: Any, application: Application, config: Config, serve_http2: Callable[[Opening], Awaitable[None]]
    ) -> None:
        wrapped = ASGIWrapper(cast(Any, application))
        super().__init__(wrapped, config, WorkerContext(None), ConnectionState({}), stream)
        self._serve_http2 = serve_http2

    async def _read_data(self) -> None:
        # Not through its wrapper, which would switch to Hypercorn's HTTP/2.
        protocol = cast(H11Protocol, self.protocol.protocol)
        protocol.can_read = _ReadAhead(self.stream, protocol)
        opening = None
        try:
            with suppress(EOFError, trio.BrokenResourceError, trio.ClosedResourceError):
                while data := await self.stream.receive_some(MAX_RECV):
                    await protocol.handle(RawData(bytes(data)))
                await protocol.handle(RawData(b""))
        except H2ProtocolAssumedError as switch:
            opening = Opening(switch.data)
        except H2CProtocolRequiredError as switch:
            opening = Opening(switch.data, switch.headers, switch.settings)
        if opening:
            await self._serve_http2(opening)
        await protocol.handle(Closed())
        await self.idle_task.stop()


class _ReadAhead(EventWrapper):
    """Replaces the event that Hypercorn waits on behind a pipelined request, or one that offered an upgrade.

    Hypercorn reads nothing while it waits, and so would miss a disconnect. This keeps reading, and raises `EOFError`.
    """

    def __init__(self, stream: trio.abc.ReceiveStream, protocol: H11Protocol) -> None:
        super().__init__()
        self._stream, self._protocol, self._scope = stream, protocol, trio.CancelScope()

    async def set(self) -> None:
        self._scope.cancel()

    async def wait(self) -> None:
        parser = self._protocol.connection
        with trio.CancelScope() as self._scope:
            while len(parser.trailing_data[0]) < MOST_PIPELINED_BYTES:
                parser.receive_data(await self._receive())
            await trio.sleep(ENDING_SECONDS)
            # The buffer is full, and a disconnect would come after the unread data. So discard that data, and close the
            # connection after this response.
            await self._protocol.context.terminated.set()
            while True:
                await self._receive()

    async def _receive(self) -> bytes:
        if data := await self._stream.receive_some(MAX_RECV):
            return bytes(data)
        raise EOFError

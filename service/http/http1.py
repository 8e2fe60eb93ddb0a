"""One connection for as long as it speaks HTTP/1.1, served by Hypercorn.

Hypercorn does not promise the parts that are replaced here, so pyproject.toml bounds its version.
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

# How much of the requests that are sent behind a running one is kept, give or take one read.
MOST_PIPELINED_BYTES = 1 << 16
# A caller that has the whole of an answer may begin a large request a moment before Hypercorn has ended that answer.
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
    """What Hypercorn waits on while it may not parse: behind a pipelined request, or one that offered an upgrade.

    It would read nothing meanwhile, and so miss that the caller has left. This raises `EOFError` then.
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
            # The caller's close is behind the rest. So that is dropped, and the connection ends with this answer.
            await self._protocol.context.terminated.set()
            while True:
                await self._receive()

    async def _receive(self) -> bytes:
        if data := await self._stream.receive_some(MAX_RECV):
            return bytes(data)
        raise EOFError

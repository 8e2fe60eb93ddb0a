"""Accepts HTTP connections, and applies what HTTP/1.1 and HTTP/2 share: TLS, stall timeouts and header limits."""

from __future__ import annotations

import logging
import math
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio
from hypercorn.config import Config

from service.http.exchange import Connection, Exchange, open_exchange
from service.http.frames import MOST_HEADER_BYTES
from service.http.http1 import Http1Connection
from service.http.http2 import Http2Connection, Opening
from service.settings import Settings
from service.telemetry.logs import first_fault

log = logging.getLogger("stopline")

Handler = Callable[[Exchange], Awaitable[None]]

# Thousands of tiny headers fit in the bytes, and would be held as megabytes of objects for as long as the request.
MOST_HEADERS = 256


async def serve_http(
    handler: Handler, listener: socket.socket, tls: ssl.SSLContext | None, settings: Settings, draining: trio.Event
) -> None:
    """Serve until cancelled. `hypercorn.trio.serve` would let one connection's exception end the whole server."""
    config = Config()
    config.include_server_header, config.errorlog = False, logging.getLogger("hypercorn")
    # A connection is retired by its age, not by its number of requests.
    config.keep_alive_timeout, config.keep_alive_max_requests = settings.idle_timeout, 2**62

    async def serve_connection(plain: trio.SocketStream) -> None:
        connection = Connection(trio.current_time())
        stream: Any = _Impatient(plain, connection, settings.stall_timeout)
        if tls:
            stream = connection.tls = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
        application = partial(_application, handler, connection, settings)

        async def serve_http2(opening: Opening) -> None:
            retire_at = connection.opened + (settings.max_connection_age or math.inf)
            await Http2Connection(stream, application, settings.idle_timeout).serve(opening, draining, retire_at)

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_close_when_cancelled, plain)
                await Http1Connection(stream, application, config, serve_http2).run()
                nursery.cancel_scope.cancel()
        except* Exception as faults:
            # Log only the exception's type, since its text may quote the caller's data.
            log.debug("an HTTP connection failed with %s", type(first_fault(faults)).__name__)

    await trio.serve_listeners(serve_connection, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])


async def _application(
    handler: Handler, connection: Connection, settings: Settings, scope: Any, receive: Any, send: Any
) -> None:
    if scope["type"] != "http":
        await send({"type": "websocket.close"})
        return
    headers = scope["headers"]
    if len(headers) > MOST_HEADERS or sum(len(name) + len(value) for name, value in headers) > MOST_HEADER_BYTES:
        headers.clear()
        handler = _refuse_headers
    async with open_exchange(scope, receive, send, connection, settings) as exchange:
        await handler(exchange)


async def _refuse_headers(exchange: Exchange) -> None:
    way_out = f"send at most {MOST_HEADERS}, of {MOST_HEADER_BYTES} bytes in all"
    await exchange.respond(431, "text/plain", f"the request has too many headers: {way_out}\n".encode())


class _Impatient(trio.abc.Stream):
    """A stream that closes when a write stalls. Hypercorn shields its writes, so nothing else could cancel one."""

    def __init__(self, stream: trio.SocketStream, connection: Connection, patience: float) -> None:
        self._stream, self._connection, self._patience = stream, connection, patience
        self.socket, self.send_eof = stream.socket, stream.send_eof

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with trio.move_on_after(self._patience):
            return await self._stream.send_all(data)
        self._connection.stalled = True
        self.socket.close()
        raise trio.BrokenResourceError

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Close the socket at shutdown, or a write to a peer that reads nothing would keep the server from exiting."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()

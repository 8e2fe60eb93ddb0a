"""The HTTP routes, as an ASGI application that Hypercorn serves on Trio."""

from __future__ import annotations

import logging
import socket
import ssl
from typing import Any

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.logs import first_fault
from service.metrics import Metrics

log = logging.getLogger("stopline")


class HttpApi:
    def __init__(self, metrics: Metrics) -> None:
        self.ready = False
        self._metrics = metrics

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        """Serve until cancelled. `hypercorn.trio.serve` would let one connection's exception end the whole server."""
        config, context = Config(), WorkerContext(None)
        config.include_server_header, config.errorlog = False, logging.getLogger("hypercorn")

        async def serve_connection(plain: trio.SocketStream) -> None:
            stream: Any = trio.SSLStream(plain, tls, server_side=True, https_compatible=True) if tls else plain
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, plain)
                    await TCPServer(ASGIWrapper(self), config, context, ConnectionState({}), stream).run()
                    nursery.cancel_scope.cancel()
            except* Exception as faults:
                # Only the kind, since the text may quote the caller's.
                log.debug("an HTTP connection failed with %s", type(first_fault(faults)).__name__)

        await trio.serve_listeners(serve_connection, [trio.SocketListener(trio.socket.from_stdlib_socket(listener))])

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        status, kind, body = self._answer(scope["method"], scope["path"])
        headers = [(b"content-type", kind.encode()), (b"content-length", str(len(body)).encode())]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _answer(self, method: str, path: str) -> tuple[int, str, bytes]:
        if path not in ("/health", "/live", "/metrics"):
            return 404, "text/plain", b"not found: the routes are /health, /live and /metrics\n"
        if method not in ("GET", "HEAD"):
            return 405, "text/plain", b"use GET\n"
        if path == "/metrics":
            return 200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._metrics.registry)
        return (200, "text/plain", b"ok\n") if self.ready or path == "/live" else (503, "text/plain", b"not ready\n")


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes, so a peer that reads nothing would keep the server from exiting."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()

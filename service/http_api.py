"""The HTTP routes, as an ASGI application that Hypercorn serves on Trio."""

from __future__ import annotations

import logging
import socket
import ssl
from typing import Any

import hypercorn.trio
from hypercorn.config import Config
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.metrics import Metrics


class _Config(Config):
    def __init__(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        super().__init__()
        self._tls = tls
        self.bind = [f"fd://{listener.detach()}"]
        self.include_server_header = False
        self.errorlog = logging.getLogger("hypercorn")

    @property
    def ssl_enabled(self) -> bool:
        return self._tls is not None

    def create_ssl_context(self) -> ssl.SSLContext | None:
        return self._tls


class HttpApi:
    def __init__(self, metrics: Metrics) -> None:
        self.ready = False
        self._metrics = metrics

    async def serve(self, listener: socket.socket, tls: ssl.SSLContext | None = None) -> None:
        """Serve until cancelled."""
        await hypercorn.trio.serve(self, _Config(listener, tls), mode="asgi")

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        while scope["type"] == "lifespan":
            await send({"type": (await receive())["type"] + ".complete"})
        if scope["type"] != "http":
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

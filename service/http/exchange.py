"""One HTTP request and its response, over ASGI."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import trio

from service.calls.memory import Hold, Use
from service.calls.validation import MAX_MESSAGE_BYTES
from service.errors import CallError, Status
from service.http.errors import Refusal
from service.settings import Settings

# How long to go on reading a refused request's body. Closing a socket with unread data resets the connection, and the
# caller would never see the error.
UNWANTED_BODY_SECONDS = 5
# Bytes counted for each byte of body, since a growing buffer is sometimes copied.
HELD_A_BODY_BYTE = 2
WRITE_BYTES = 1 << 16


@dataclass(slots=True)
class Connection:
    opened: float
    tls: trio.SSLStream[Any] | None = None
    # Whether it was closed because the caller had stopped reading from it.
    stalled: bool = False

    def certificate_name(self) -> str | None:
        """As gRPC has it: the first alternative name, or else the common name."""
        certificate: Any = (self.tls and self.tls.getpeercert()) or {}
        common = (name for part in certificate.get("subject", ()) for kind, name in part if kind == "commonName")
        return next((name for _, name in certificate.get("subjectAltName", ())), None) or next(common, None)


class Exchange:
    def __init__(self, scope: Any, send: Any, connection: Connection, settings: Settings) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers: dict[str, str] = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self.connection = connection
        self.begun = False
        # Added to the response, whether it is a success or an error.
        self.response_headers: Mapping[str, str] = {}
        # Formats an error as an event. Set once a stream has begun.
        self.error_event: Callable[[CallError], bytes] | None = None
        # Whether to close the connection after this response, so that the caller reconnects.
        self.last = trio.current_time() - connection.opened > (settings.max_connection_age or float("inf"))
        self._send, self._idle_timeout = send, settings.idle_timeout
        self._body: bytearray | None = bytearray()
        self._hold: Hold | None = None
        self._refusal: CallError | None = None
        self._has_body, self._received = trio.Event(), trio.Event()
        self._stall_timeout, self._stalled = settings.stall_timeout, False
        self._while_connected = trio.CancelScope()

    @property
    def stall(self) -> CallError | None:
        """The error to record if the exchange was cancelled because its caller stopped reading."""
        if self._stalled or self.connection.stalled:
            return CallError(Status.DEADLINE_EXCEEDED, f"the stream was not read for {self._stall_timeout:g} s")
        return None

    async def read_body(self, hold: Hold) -> bytearray:
        """Read the body, or raise `CallError`. `hold` counts bytes as they arrive, not by `content-length`.

        So a caller cannot reserve memory that it does not fill.
        """
        self._hold = hold
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal("the body has a content-encoding: send it uncompressed", 415, "unsupported_media_type")
        _check_size(int(self.headers.get("content-length", 0)))
        with trio.move_on_after(self._idle_timeout):
            await self._has_body.wait()
        if self._refusal:
            raise self._refusal
        if self._body is None or not self._received.is_set():
            raise CallError(Status.DEADLINE_EXCEEDED, f"the body did not come within {self._idle_timeout:g} s")
        body, self._body = self._body, None
        return body

    async def respond(
        self, status: int, kind: str, body: bytes | list[bytes], headers: Mapping[str, str] | None = None
    ) -> None:
        pieces = [body] if isinstance(body, bytes) else body
        await self.begin(status, kind, {"content-length": str(sum(map(len, pieces))), **(headers or {})})
        await self.write(*pieces)

    async def begin_stream(self, headers: Mapping[str, str], error_event: Callable[[CallError], bytes]) -> None:
        self.error_event = error_event
        # The second header keeps nginx from collecting the events.
        await self.begin(200, "text/event-stream", {**headers, "cache-control": "no-cache", "x-accel-buffering": "no"})

    async def begin(self, status: int, kind: str, headers: Mapping[str, str]) -> None:
        self.begun = True
        self._drop_body()
        fields = {"content-type": kind, **self.response_headers, **headers} | (
            {"connection": "close"} if self.last else {}
        )
        encoded = [(name.encode(), value.encode()) for name, value in fields.items()]
        await self._deliver({"type": "http.response.start", "status": status, "headers": encoded})

    async def write(self, *pieces: bytes) -> None:
        # The stall timeout applies to each part, so small parts let a slow but steady reader finish.
        part = b""
        for piece in pieces:
            for at in range(0, len(piece), WRITE_BYTES):
                if len(part) >= WRITE_BYTES:
                    await self._deliver({"type": "http.response.body", "body": part, "more_body": True})
                    part = b""
                part += piece[at : at + WRITE_BYTES]
        if part:
            await self._deliver({"type": "http.response.body", "body": part, "more_body": True})

    async def _deliver(self, message: Mapping[str, object]) -> None:
        with trio.move_on_after(self._stall_timeout):
            await self._send(message)
            return
        self._stalled = True
        self._while_connected.cancel()
        await trio.lowlevel.checkpoint()

    def _keep(self, part: bytes) -> None:
        if self._body is None:
            return
        try:
            _check_size(len(self._body) + len(part))
            if self._hold:
                self._hold.grow(HELD_A_BODY_BYTE * len(part), "this body", Use.MESSAGES)
            self._body += part
        except CallError as error:
            self._refusal = error
            self._drop_body()

    def _drop_body(self) -> None:
        self._body = None
        self._has_body.set()

    async def _listen(self, receive: Any, scope: trio.CancelScope) -> None:
        """Read the body, and cancel `scope` on a disconnect. Hypercorn hangs unless its queue is read to the end."""
        while (message := await receive())["type"] == "http.request":
            self._keep(message["body"])
            if not message["more_body"]:
                self._has_body.set()
                self._received.set()
        scope.cancel()


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise Refusal(f"the body has more than {MAX_MESSAGE_BYTES} bytes", 413, "request_too_large")


@asynccontextmanager
async def open_exchange(
    scope: Any, receive: Any, send: Any, connection: Connection, settings: Settings
) -> AsyncIterator[Exchange]:
    """The block is cancelled as soon as the caller goes away or stalls. The response ends when the block does."""
    exchange = Exchange(scope, send, connection, settings)
    async with trio.open_nursery() as nursery:
        with exchange._while_connected as while_connected:
            nursery.start_soon(exchange._listen, receive, while_connected)
            yield exchange
            with trio.move_on_after(UNWANTED_BODY_SECONDS):
                await exchange._received.wait()
        # Outside that scope, since the end of a response is reported as a disconnect too.
        if not while_connected.cancel_called:
            with trio.move_on_after(settings.stall_timeout):
                await send({"type": "http.response.body"})
        nursery.cancel_scope.cancel()

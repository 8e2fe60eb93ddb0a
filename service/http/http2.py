"""Serves an HTTP/2 connection with h2, running an ASGI application for each stream.

Hypercorn's HTTP/2 buffers without bound for a stream that has no flow-control window, and cannot send or receive a
GOAWAY without cutting the running streams. Here:

- A write returns when the socket has taken it, so a reader that gives no window holds up its own stream alone.
- A stream gets its window back only as the application takes its body.
- The application is cancelled when its stream is reset or the connection is lost. It gets no `http.disconnect`.
- After a GOAWAY, running streams go on to their end. Closing is left to the caller, or to the idle timeout, since some
  clients drop what they have not yet read when the connection closes.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import formatdate
from functools import partial
from typing import Any
from urllib.parse import unquote

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from hpack import NeverIndexedHeaderTuple
from hyperframe.frame import GoAwayFrame

from service.errors import log_fault
from service.http.frames import GOAWAY, MOST_FRAME_BYTES, FrameReader

Message = Mapping[str, Any]
Application = Callable[
    [Message, Callable[[], Awaitable[Message]], Callable[[Message], Awaitable[None]]], Awaitable[None]
]
Headers = Sequence[tuple[bytes, bytes]]

# What h2 announces.
MOST_STREAMS, STREAM_WINDOW = 100, 65_535
# Streams wait while this much is unsent. At four times as much reading stops too, since some frames need an answer.
MOST_UNSENT_BYTES = 1 << 16
# httpx, which OpenAI's and Anthropic's Python SDKs use, fails its running streams at any GOAWAY. It is recognised by
# these settings, since its user-agent may be changed, or be passed on by a proxy that has no such bug.
HTTPX_SETTINGS = {1: 4096, 2: 0, 3: 100, 4: 65_535, 5: 16_384, 6: 65_536}


@dataclass(frozen=True, slots=True)
class Opening:
    """The bytes that were read before the switch to HTTP/2. After an h2c upgrade, `request` becomes stream 1."""

    data: bytes
    request: Headers | None = None
    settings: bytes = b""


class _Machine(H2Connection):
    # h2's default of 65,536 takes megabytes for each connection.
    MAX_CLOSED_STREAMS = 1024


class _Change:
    """A condition variable without a lock."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    def announce(self) -> None:
        self._waiting.unpark_all()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`. Cancellation is checked first, since a cancelled task's stream may be closed."""
        while True:
            await trio.lowlevel.checkpoint_if_cancelled()
            if condition():
                return
            await self._waiting.park()


@dataclass(slots=True)
class _Stream:
    id: int
    wants_body: bool
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    arrival: _Change = field(default_factory=_Change)
    # What the application has not yet taken.
    body: bytearray = field(default_factory=bytearray)
    more_body: bool = True
    has_news: bool = False
    answered: bool = False


class Http2Connection:
    def __init__(self, transport: trio.abc.Stream, application: Application, idle_timeout: float) -> None:
        self._transport, self._application, self._idle_timeout = transport, application, idle_timeout
        self._h2 = _Machine(H2Configuration(client_side=False, header_encoding=None))
        self._streams: dict[int, _Stream] = {}
        self._idle = trio.CancelScope()
        self._unsent, self._unsent_written = bytearray(), trio.Event()
        self._output, self._room = _Change(), _Change()
        self._has_request = trio.Event()
        self._retiring = self._silent = False
        # The last stream that will be served, once the caller has been told.
        self._last_stream: int | None = None
        # Whether a GOAWAY must wait until no stream is running.
        self._is_fragile = False

    async def serve(self, opening: Opening, draining: trio.Event, retire_at: float) -> None:
        """Serve until the connection ends. A GOAWAY is sent when the server drains, or at `retire_at`."""
        async with trio.open_nursery() as connection:
            connection.start_soon(self._write, connection.cancel_scope)
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._retire_when_due, draining, retire_at)
                code = await self._read(opening)
                self._nursery.cancel_scope.cancel()
            if code is not None:
                self._go_away(self._last_served(), code)
                if self._unsent:
                    await self._unsent_written.wait()
            connection.cancel_scope.cancel()

    # Reading.

    async def _read(self, opening: Opening) -> int | None:
        """Returns the code to close with, or None if the caller has gone."""
        frames = FrameReader(self._transport.receive_some, opening.data)
        try:
            with self._idle:
                self._begin(opening)
                self._h2.receive_data(await frames.preface())
                while True:
                    kind, frame = await frames.frame()
                    # The caller's GOAWAY forbids only pushes, but h2 would close every stream.
                    for event in self._h2.receive_data(frame) if kind != GOAWAY else ():
                        self._handle(event)
                    self._queue()
                    await self._room.until(lambda: len(self._unsent) < 4 * MOST_UNSENT_BYTES)
        except ProtocolError as error:
            # h2's own GOAWAY may name a later stream than an earlier one of ours did.
            self._h2.clear_outbound_data_buffer()
            return error.error_code
        except (EOFError, trio.BrokenResourceError, trio.ClosedResourceError):
            return None
        return ErrorCodes.NO_ERROR

    def _begin(self, opening: Opening) -> None:
        self._idle.relative_deadline = self._idle_timeout
        if opening.request is None:
            self._h2.initiate_connection()
        else:
            self._h2.initiate_upgrade_connection(opening.settings)
        # A large connection window, so that one stream's unread body never blocks another's. It is doubled because h2
        # returns window only when half is used.
        self._h2.increment_flow_control_window(2 * MOST_STREAMS * STREAM_WINDOW)
        self._queue()
        if opening.request is not None:
            self._open(1, opening.request)
            self._handle(events.StreamEnded(stream_id=1))

    def _handle(self, event: events.Event) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.RequestReceived():
                self._open(event.stream_id, event.headers)
            case events.DataReceived():
                kept = event.data if stream else b""
                self._h2.acknowledge_received_data(event.flow_controlled_length - len(kept), event.stream_id)
                if stream:
                    stream.body += kept
                    stream.has_news = True
                    stream.arrival.announce()
            case events.StreamEnded() if stream:
                stream.more_body, stream.has_news = False, True
                stream.arrival.announce()
            case events.StreamReset() if stream:
                stream.scope.cancel()
            case events.RemoteSettingsChanged():
                settings = {code: change.new_value for code, change in event.changed_settings.items()}
                self._is_fragile |= settings == HTTPX_SETTINGS
                self._room.announce()
            case events.WindowUpdated():
                self._room.announce()
            case events.PingAckReceived() if self._retiring and not self._is_fragile:
                self._take_no_more()

    def _open(self, number: int, headers: Headers) -> None:
        # A stream that was reset counts until its work has stopped.
        if self._last_stream is not None or len(self._streams) >= 2 * MOST_STREAMS:
            self._h2.reset_stream(number, ErrorCodes.REFUSED_STREAM)
            return
        named = dict(headers)
        method, path = named[b":method"].decode("latin-1").upper(), named.get(b":path", b"").partition(b"?")[0]
        ordinary = [(name, value) for name, value in headers if not name.startswith(b":")]
        scope = {"type": "http", "method": method, "path": unquote(path), "headers": ordinary}
        self._streams[number] = stream = _Stream(number, wants_body=method != "HEAD")
        self._idle.deadline = math.inf
        self._has_request.set()
        self._nursery.start_soon(self._serve_stream, stream, scope)

    # One stream.

    async def _serve_stream(self, stream: _Stream, scope: Message) -> None:
        with stream.scope:
            try:
                await self._application(scope, partial(self._receive, stream), partial(self._send, stream))
            except Exception:
                log_fault()
        await trio.lowlevel.checkpoint_if_cancelled()
        if not stream.scope.cancel_called and (stream.more_body or not stream.answered):
            # Not CANCEL, which some clients take for the end of the answer.
            self._h2.reset_stream(stream.id, ErrorCodes.NO_ERROR if stream.answered else ErrorCodes.INTERNAL_ERROR)
        self._h2.acknowledge_received_data(len(stream.body), stream.id)
        self._queue()
        del self._streams[stream.id]
        if not self._streams:
            self._idle.relative_deadline = self._idle_timeout
            if self._retiring and self._is_fragile:
                self._take_no_more()

    async def _receive(self, stream: _Stream) -> Message:
        await stream.arrival.until(lambda: stream.has_news)
        body, stream.body, stream.has_news = bytes(stream.body), bytearray(), False
        self._h2.acknowledge_received_data(len(body), stream.id)
        self._queue()
        return {"type": "http.request", "body": body, "more_body": stream.more_body}

    async def _send(self, stream: _Stream, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._send_headers(stream, message["status"], message["headers"])
            return
        body = message.get("body", b"") if stream.wants_body else b""
        while body:
            await self._room.until(lambda: self._allowance(stream) > 0)
            size = self._allowance(stream)
            self._h2.send_data(stream.id, body[:size])
            body = body[size:]
            await self._flush()
        if not message.get("more_body"):
            await trio.lowlevel.checkpoint_if_cancelled()
            self._h2.end_stream(stream.id)
            stream.answered = True
            await self._flush()

    async def _send_headers(self, stream: _Stream, status: int, headers: Headers) -> None:
        if (b"connection", b"close") in headers:
            self._retire()
        await self._room.until(lambda: len(self._unsent) < MOST_UNSENT_BYTES)
        fields = [(b":status", b"%d" % status), *headers, (b"date", formatdate(usegmt=True).encode())]
        # Never indexed, since the caller chooses how large the HPACK table may grow.
        self._h2.send_headers(stream.id, [NeverIndexedHeaderTuple(*header) for header in fields])
        await self._flush()

    def _allowance(self, stream: _Stream) -> int:
        if len(self._unsent) >= MOST_UNSENT_BYTES:
            return 0
        return min(self._h2.local_flow_control_window(stream.id), MOST_FRAME_BYTES)

    # Writing. One task does it, so that a stream's cancellation never leaves half a frame on the wire.

    def _queue(self, frame: bytes = b"") -> None:
        if (data := self._h2.data_to_send() + frame) and not self._silent:
            self._unsent += data
            self._output.announce()

    async def _flush(self) -> None:
        self._queue()
        await self._unsent_written.wait()

    async def _write(self, connection: trio.CancelScope) -> None:
        try:
            while True:
                await self._output.until(lambda: self._unsent)
                data, written = self._unsent, self._unsent_written
                self._unsent, self._unsent_written = bytearray(), trio.Event()
                self._room.announce()
                await self._transport.send_all(data)
                written.set()
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            connection.cancel()

    # Retiring the connection, so that the caller reconnects.

    async def _retire_when_due(self, draining: trio.Event, retire_at: float) -> None:
        # A draining server still takes calls for a while, so let a new connection make one request first.
        if draining.is_set():
            await self._has_request.wait()
        with trio.move_on_at(retire_at):
            await draining.wait()
        self._retire()

    def _retire(self) -> None:
        if self._retiring:
            return
        self._retiring = True
        if not self._is_fragile:
            # Requests that are already on their way arrive before the ping's answer, and are served: RFC 9113, 6.8.
            self._go_away(H2Connection.HIGHEST_ALLOWED_STREAM_ID)
            self._h2.ping(b"retiring")
            self._queue()
        elif self._has_request.is_set() and not self._streams:
            self._take_no_more()

    def _take_no_more(self) -> None:
        if self._last_stream is None:
            self._last_stream = self._last_served()
            self._go_away(self._last_stream)
            # httpx moves its next request to a new connection only if the GOAWAY is the last thing it reads.
            self._silent = self._is_fragile

    def _last_served(self) -> int:
        return self._h2.highest_inbound_stream_id if self._last_stream is None else self._last_stream

    def _go_away(self, last_stream: int, code: int = ErrorCodes.NO_ERROR) -> None:
        """Send a GOAWAY directly, since after h2's `close_connection` running streams could send nothing more."""
        self._queue(GoAwayFrame(last_stream_id=last_stream, error_code=code).serialize())

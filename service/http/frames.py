"""Splits a caller's HTTP/2 bytes into frames, and checks each frame's size before reading it.

Left to itself, h2 would buffer a 16 MiB frame before refusing it, and process thousands of small frames without
yielding to the event loop.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio
from h2.exceptions import DenialOfServiceError, FrameTooLargeError

PREFACE_BYTES, HEAD_BYTES = 24, 9
HEADERS, SETTINGS, GOAWAY, CONTINUATION = 1, 4, 7, 9
# The first two are what h2 announces. The last is for the connection's whole life, since h2 keeps every setting.
MOST_FRAME_BYTES, MOST_HEADER_BYTES, MOST_SETTINGS_BYTES = 1 << 14, 1 << 16, 1 << 12


class FrameReader:
    """Raises `EOFError` once the caller has closed, and h2's `ProtocolError` past a limit."""

    def __init__(self, receive_some: Callable[[int], Awaitable[bytes | bytearray]], already: bytes) -> None:
        self._receive_some, self._buffer = receive_some, bytearray(already)
        self._header_bytes = self._settings_bytes = 0

    async def preface(self) -> bytes:
        return await self._take(PREFACE_BYTES)

    async def frame(self) -> tuple[int, bytes]:
        """The next frame's type, and the whole of it."""
        await trio.lowlevel.checkpoint()
        head = await self._take(HEAD_BYTES)
        size, kind = int.from_bytes(head[:3]), head[3]
        if size > MOST_FRAME_BYTES:
            raise FrameTooLargeError(f"a frame has {size} bytes, and the most is {MOST_FRAME_BYTES}")
        if kind in (HEADERS, CONTINUATION):
            self._header_bytes = size + (self._header_bytes if kind == CONTINUATION else 0)
        elif kind == SETTINGS:
            self._settings_bytes += size
        if self._header_bytes > MOST_HEADER_BYTES or self._settings_bytes > MOST_SETTINGS_BYTES:
            raise DenialOfServiceError("too many bytes of headers or settings")
        return kind, head + await self._take(size)

    async def _take(self, size: int) -> bytes:
        while len(self._buffer) < size:
            if not (data := await self._receive_some(1 << 16)):
                raise EOFError
            self._buffer += data
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken

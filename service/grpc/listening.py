"""Reads a stream's later messages (steers and cancels), with a bound on the memory that partial messages take.

In grpcio, a stream that sends nothing looks the same as one that is halfway through 16 MiB. So this watches the
process's size, and acts only if it is larger, or has grown faster, than the requests can account for. If one caller has
at least half of the streams, that caller's are then ended. Otherwise the newer half are.
"""

from __future__ import annotations

import asyncio
from collections import Counter, deque
from typing import Any

import grpc

from service import heap
from service.calls.memory import RETRY_SECONDS, Memory
from service.calls.validation import MAX_MESSAGE_BYTES
from service.errors import CallError, Status

# Allowed on top of the size at the first stream and the requests' peak, since a process gives little memory back. This
# is the fixed term of the formula in docs/operating.md, so full caches and busy threads never end a stream.
MOST_UNCOUNTED = 900 << 20
# A message is copied once it is whole, so a flood must be stopped well below that limit. It is recognised by growth of
# this much within this many checks.
MOST_SUDDEN, LOOKS_REMEMBERED = 400 << 20, 250
LOOK_EVERY = 0.02


class Listener:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # The pending reads, oldest first, each with its caller.
        self._reads: dict[asyncio.Timeout, str] = {}
        self._watching = False
        # The process's size at each look, and what requests then held.
        self._recent: deque[tuple[int, int]] = deque(maxlen=LOOKS_REMEMBERED)
        self._first_size = self._size_at_refusal = 0

    async def read(self, context: grpc.aio.ServicerContext[Any, Any], caller: str) -> bytes | None:
        """None once the caller has no more to send. Raises `CallError`."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._reads[timeout] = caller
                self._first_size = self._first_size or heap.resident_bytes()
                self._look_soon()
                data = await context.read()
        except TimeoutError:
            cause = f"the server is full: too many large steers are arriving: retry in {RETRY_SECONDS} s"
            raise CallError(Status.RESOURCE_EXHAUSTED, cause, RETRY_SECONDS) from None
        finally:
            self._reads.pop(timeout, None)
        return data if isinstance(data, bytes) else None

    def _look_soon(self) -> None:
        if self._reads and not self._watching:
            self._watching = True
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._look)

    def _look(self) -> None:
        self._watching, size = False, heap.resident_bytes()
        self._recent.append((size, self._memory.held))
        sizes, held = zip(*self._recent, strict=True)
        most_in_all = self._first_size + self._memory.most_held + MOST_UNCOUNTED
        if size <= min(most_in_all, min(sizes) + max(held) + MOST_SUDDEN):
            self._size_at_refusal = 0
        # If ending streams has freed nothing, end more only after further growth.
        elif self._reads and size > self._size_at_refusal + MAX_MESSAGE_BYTES:
            self._size_at_refusal = size
            [(most, _)] = Counter(self._reads.values()).most_common(1)
            own = [timeout for timeout, caller in self._reads.items() if caller == most]
            refused = own if 2 * len(own) >= len(self._reads) else list(self._reads)[len(self._reads) // 2 :]
            for timeout in refused:
                del self._reads[timeout]
                timeout.reschedule(0)
        if not self._reads:
            self._recent.clear()
        self._look_soon()

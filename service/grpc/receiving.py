"""Reads a call's first message, with a bound on the memory that partly received messages take.

grpcio reports nothing about a message until it is whole, and Python cannot set gRPC's memory quota. So the process's
size is watched while messages are outstanding. If it grows too far, all but a few of them are refused.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import grpc

from service import heap
from service.calls.memory import RETRY_SECONDS
from service.errors import CallError, Status

MOST_GROWTH = 96 << 20
MESSAGES_SPARED = 3
# Seconds between checks. A message that arrives before the next check is never refused.
LOOK_EVERY = 0.02
TRIM_EVERY = 1


@dataclass(eq=False, slots=True)
class _Read:
    caller: str
    timeout: asyncio.Timeout
    seen: bool = False
    refused: bool = False


class Receiver:
    def __init__(self, idle_timeout: float) -> None:
        self._idle_timeout = idle_timeout
        # Oldest first.
        self._reads: dict[_Read, None] = {}
        self._watching, self._trimmed_at = False, -math.inf
        # The least that the process has held since messages have been outstanding.
        self._least: int | None = None

    async def read(self, context: grpc.aio.ServicerContext[Any, Any], caller: str) -> bytes | None:
        """None if the caller sends no message at all. Raises `CallError`."""
        read = _Read(caller, asyncio.timeout(self._idle_timeout))
        self._reads[read] = None
        if not self._watching:
            self._watch()
        try:
            async with read.timeout:
                data = await context.read()
        except TimeoutError:
            if read.refused:
                cause = f"the server is full: too many large messages are arriving: retry in {RETRY_SECONDS} s"
                raise CallError(Status.RESOURCE_EXHAUSTED, cause, RETRY_SECONDS) from None
            raise CallError(Status.DEADLINE_EXCEEDED, f"no start came within {self._idle_timeout:g} s") from None
        finally:
            del self._reads[read]
        return data if isinstance(data, bytes) else None

    def _watch(self) -> None:
        self._watching = bool(self._reads)
        if len(self._reads) <= MESSAGES_SPARED:
            self._least = None
        else:
            if self._least is None and time.monotonic() > self._trimmed_at + TRIM_EVERY:
                # Otherwise messages could fill already resident free pages, and show no growth.
                heap.return_free_pages()
                self._trimmed_at = time.monotonic()
            size = heap.resident_bytes()
            self._least = min(size, self._least or size)
            if size - self._least > MOST_GROWTH:
                self._refuse_most()
        if self._watching:
            for read in self._reads:
                read.seen = True
            asyncio.get_running_loop().call_later(LOOK_EVERY, self._watch)

    def _refuse_most(self) -> None:
        """Each caller's oldest message is spared before anyone's second."""
        earlier: Counter[str] = Counter()
        ranks = {}
        for read in self._reads:
            if read.seen and not read.timeout.expired():
                ranks[read] = earlier[read.caller]
                earlier[read.caller] += 1
        for read in sorted(ranks, key=ranks.__getitem__)[MESSAGES_SPARED:]:
            read.refused = True
            read.timeout.reschedule(asyncio.get_running_loop().time())

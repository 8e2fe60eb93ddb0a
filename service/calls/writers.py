"""Paces the writes to all streams, so that writing never delays the model."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from itertools import islice

WRITERS_A_TURN, WRITE_DELAY = 16, 0.001
# This takes about a fifth of the event loop's time. Above this rate, tokens are joined into larger Deltas.
WRITES_A_SECOND = 2500
# In seconds: how much unused rate is saved for a burst, and about the longest that the rate limit delays a write.
MOST_SAVED = LONGEST_HOLD = 0.1


class Writers:
    """Wakes the tasks that write to streams, a moment late and only a few in each turn of the event loop.

    A write costs as much as checking three tokens. If all writers woke at once, the batcher would wait for its grants.
    This way grants go first, the next step overlaps the writes, and a busy front end sends larger Deltas.
    """

    def __init__(self) -> None:
        self._urgent, self._paced = _Queue(math.inf), _Queue(WRITES_A_SECOND)

    def wake(self, writer: Callable[[], None], urgent: bool) -> None:
        """Call `writer` soon. An `urgent` one, for a stream's first text or its end, is not rate-limited."""
        (self._urgent if urgent else self._paced).add(writer)


class _Queue:
    def __init__(self, writes_a_second: float) -> None:
        self._spacing = 1 / writes_a_second
        self._due: dict[Callable[[], None], None] = {}
        # When the rate will have allowed the writes so far.
        self._paid_at = -math.inf

    def add(self, writer: Callable[[], None]) -> None:
        if not self._due:
            asyncio.get_running_loop().call_later(max(WRITE_DELAY, self._paid_at - time.monotonic()), self._wake_some)
        self._due[writer] = None

    def _wake_some(self) -> None:
        now, spacing = time.monotonic(), min(self._spacing, LONGEST_HOLD / len(self._due))
        writers = list(islice(self._due, WRITERS_A_TURN))
        self._paid_at = max(self._paid_at, now - MOST_SAVED) + spacing * len(writers)
        for writer in writers:
            del self._due[writer]
            writer()
        if self._due and self._paid_at > now:
            asyncio.get_running_loop().call_later(self._paid_at - now, self._wake_some)
        elif self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)

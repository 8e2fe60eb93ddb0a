"""Limits that are divided fairly between callers, so that one caller cannot starve the others."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

# The hard cap, as a multiple of the limit. Without authentication, one client can use any number of caller names.
MOST_OVERSHOOT = 2


class Shares:
    """One caller alone may have all of `limit`. Past it, a caller that holds less than an equal share still gets in."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: Counter[str] = Counter()

    def held_by(self, caller: str) -> int:
        return self._held[caller]

    def has_room(self, caller: str, more: int = 1) -> bool:
        if self.total + more <= self.limit:
            return True
        share = self.limit / (len(self._held) + (caller not in self._held))
        return self._held[caller] + more <= share and self.total + more <= MOST_OVERSHOOT * self.limit

    def add(self, caller: str, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]


class Turns:
    """A fair semaphore. A free slot goes to the waiting caller that holds the fewest, and equals take turns.

    A slot is never taken back. So if there are more than two, no caller may hold them all.
    """

    def __init__(self, slots: int) -> None:
        self._slots, self._most_a_caller = Shares(slots), slots - 1 if slots > 2 else slots
        # The caller that has waited longest for a turn comes first.
        self._waiting: dict[str, OrderedDict[trio.Event, None]] = {}

    @asynccontextmanager
    async def taken(self, caller: str) -> AsyncIterator[None]:
        """Wait for a slot, and hold it during the block. The wait may be cancelled."""
        turn = trio.Event()
        self._waiting.setdefault(caller, OrderedDict())[turn] = None
        self._give_out()
        try:
            await turn.wait()
            yield
        finally:
            if turn.is_set():
                self._slots.add(caller, -1)
                self._give_out()
            else:
                del self._waiting[caller][turn]
                if not self._waiting[caller]:
                    del self._waiting[caller]

    def _give_out(self) -> None:
        while self._waiting and self._slots.total < self._slots.limit:
            caller = min(self._waiting, key=self._slots.held_by)
            if self._slots.held_by(caller) >= self._most_a_caller:
                return
            queue = self._waiting.pop(caller)
            queue.popitem(last=False)[0].set()
            self._slots.add(caller, 1)
            if queue:
                self._waiting[caller] = queue

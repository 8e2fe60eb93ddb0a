"""An LRU cache of compiled rules. It also tracks work in progress, so that a burst of one schema compiles it once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import trio

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Cache(Generic[Key, Value]):
    def __init__(self, most_bytes: int) -> None:
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._room = most_bytes
        self._claims: dict[tuple[str, Key], trio.Event] = {}

    @asynccontextmanager
    async def claiming(self, keys: Sequence[Key], caller: str) -> AsyncIterator[dict[Key, Value]]:
        """Give the cached values for `keys`, and claim the missing ones, which the block may `put`.

        The same caller's other requests wait for a claimed key. Other callers do not, since this caller's turn at a
        worker may be far off.
        """
        while awaited := [self._claims[caller, key] for key in keys if (caller, key) in self._claims]:
            await awaited[-1].wait()
        known = {key: self._entries[key][0] for key in keys if key in self._entries}
        for key in known:
            self._entries.move_to_end(key)
        claims = {(caller, key): trio.Event() for key in keys if key not in known}
        self._claims |= claims
        try:
            yield known
        finally:
            for claimed, claim in claims.items():
                if not claim.is_set():
                    self._claims.pop(claimed).set()

    def put(self, key: Key, value: Value, size: int, caller: str) -> None:
        self._claims.pop((caller, key)).set()
        if key in self._entries:
            self._room += self._entries.pop(key)[1]
        self._entries[key] = (value, size)
        self._room -= size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1][1]

"""The memory that requests hold, counted before it is spent. docs/operating.md has the formula that this keeps.

A request may grow only if it leaves free as much as it then holds, and a quarter of what its caller holds. So a large
request is refused before a small one, and a caller that holds much before one that holds little.
"""

from __future__ import annotations

import gc
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from service.errors import CallError, Status
from service.shares import Shares

MB = 1 << 20
# Without --request-memory: this much, and more for each token of the KV cache, since more then runs at once.
USUAL_BYTES, BYTES_A_CACHED_TOKEN = 512 * MB, 1024
# A message is held as it came, parsed, and in the copies that a call keeps.
HELD_A_MESSAGE_BYTE = 4
MOST_UNCOLLECTED = 64 * MB
RETRY_SECONDS = 1


class Memory:
    def __init__(self, megabytes: int | None) -> None:
        self._megabytes = megabytes
        self._shares = Shares(megabytes * MB if megabytes else USUAL_BYTES)
        self.most_held = self._uncollected = 0
        self._shared: dict[Hashable, _Shared] = {}

    @property
    def held(self) -> int:
        return self._shares.total

    def suit_cache(self, cache_tokens: int) -> None:
        if not self._megabytes:
            self._shares.limit = USUAL_BYTES + BYTES_A_CACHED_TOKEN * cache_tokens

    def hold(self, caller: str) -> Hold:
        return Hold(self, caller)

    def _collect_if_due(self) -> None:
        """A request that has ended leaves cycles of objects, and Python's collector goes by their number, not size."""
        if self._uncollected > MOST_UNCOLLECTED:
            self._uncollected = 0
            gc.collect()


@dataclass(eq=False, slots=True)
class _Shared:
    """Bytes that several requests hold between them. They stay on the account of the caller who came first."""

    key: Hashable
    hold: Hold
    uses: int = 0
    holders: int = 0


class Hold:
    """One request's bytes. Leaving its `with` block gives them all back, and after that it counts nothing."""

    def __init__(self, memory: Memory, caller: str) -> None:
        self.size = self._peak = 0
        self._memory, self._shares, self._caller, self._closed = memory, memory._shares, caller, False
        self._shared: set[_Shared] = set()

    def grow(self, more: int, what: str, running: bool = False) -> None:
        """Raises `CallError`, which names `what`. Half of the memory is kept for answers that are `running`."""
        shares, size = self._shares, self.size + more
        self._peak = max(self._peak, size)
        self._memory._collect_if_due()
        limit = shares.limit if running else shares.limit // 2
        # The size at which the rule below refuses even a request that is alone.
        if size > (most := limit * 4 // 9):
            cause = f"with {what} the request needs over {most // MB} MB, the most that --request-memory allows one"
            raise CallError(Status.INVALID_ARGUMENT, f"{cause}: ask for less at once", code="request_too_large")
        if shares.total + more + size + (shares.held_by(self._caller) + more) // 4 > limit:
            cause = f"requests hold {shares.total // MB} MB, which leaves no room for {what}"
            raise CallError(
                Status.RESOURCE_EXHAUSTED, f"the server is full: {cause}: retry in {RETRY_SECONDS} s", RETRY_SECONDS
            )
        self._add(more)
        self._memory.most_held = max(self._memory.most_held, shares.total)

    def share(self, key: Hashable, size: int, what: str, most_uses: int) -> None:
        """As `grow`, but counted once for every `most_uses` of `key` by any requests, until the last has closed."""
        if self._closed:
            return
        if (shared := self._memory._shared.get(key)) is None or shared.uses == most_uses:
            self.grow(size, what)
            self.shrink(size)
            shared = self._memory._shared[key] = _Shared(key, self._memory.hold(self._caller))
            shared.hold._add(size)
        shared.uses += 1
        shared.holders += shared not in self._shared
        self._shared.add(shared)

    def shrink(self, less: int) -> None:
        self._add(-less)

    def close(self) -> None:
        self._add(-self.size)
        self._memory._uncollected += self._peak
        self._closed = True
        while self._shared:
            shared = self._shared.pop()
            shared.holders -= 1
            if not shared.holders:
                shared.hold.close()
                if self._memory._shared.get(shared.key) is shared:
                    del self._memory._shared[shared.key]

    def _add(self, amount: int) -> None:
        if not self._closed:
            self.size += amount
            self._shares.add(self._caller, amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

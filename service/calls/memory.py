"""Enforces `--request-memory`: a request's memory is counted before it is allocated. See docs/operating.md.

A request may grow only if that leaves free as much as the request then holds, plus a quarter of what its caller holds.
So a large request is refused before a small one, and a heavy caller before a light one. The rule is applied to each
`Use`, within that use's part of the memory.
"""

from __future__ import annotations

import enum
import gc
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

from service.errors import CallError, Status
from service.shares import Shares

MB = 1 << 20
# Without --request-memory: this much, and more for each token of the KV cache, since more then runs at once.
USUAL_BYTES, BYTES_A_CACHED_TOKEN = 1024 * MB, 1024
# A message is held as it came, parsed, and in the copies that a call keeps.
HELD_A_MESSAGE_BYTE = 4
MOST_UNCOLLECTED = 64 * MB
RETRY_SECONDS = 1


class Use(enum.IntEnum):
    """What memory is for. A use may take 1/value of the total, and also counts towards the larger parts.

    So large messages always leave room for setting up, and new requests leave room for the running ones.
    """

    MESSAGES = 4
    SETTING_UP = 2
    RUNNING = 1

    @property
    def parts(self) -> list[Use]:
        return [part for part in Use if part <= self]


class Memory:
    """The server's totals. Each request counts its own bytes through a `Hold`."""

    def __init__(self, megabytes: int | None) -> None:
        self._megabytes = megabytes
        self._parts = {use: Shares((megabytes * MB if megabytes else USUAL_BYTES) // use) for use in Use}
        self.most_held = self._uncollected = 0
        self._shared: dict[Hashable, _Shared] = {}

    @property
    def held(self) -> int:
        return self._parts[Use.RUNNING].total

    def suit_cache(self, cache_tokens: int) -> None:
        """Raise the default limit to match the KV cache, once its size is known."""
        if not self._megabytes:
            for use, shares in self._parts.items():
                shares.limit = (USUAL_BYTES + BYTES_A_CACHED_TOKEN * cache_tokens) // use

    def hold(self, caller: str) -> Hold:
        return Hold(self, caller)

    def _collect_if_due(self) -> None:
        """Ended requests leave reference cycles, and Python's collector is triggered by object counts, not bytes."""
        if self._uncollected > MOST_UNCOLLECTED:
            self._uncollected = 0
            gc.collect()


@dataclass(eq=False, slots=True)
class _Shared:
    """Bytes that several requests share, such as a compiled format. They are charged to the first one's caller."""

    key: Hashable
    hold: Hold
    uses: int = 0
    holders: int = 0


class Hold:
    """One request's bytes. Leaving its `with` block gives them all back, and after that it counts nothing."""

    def __init__(self, memory: Memory, caller: str) -> None:
        self._sizes, self._peak = dict.fromkeys(Use, 0), 0
        self._memory, self._caller, self._closed = memory, caller, False
        self._shared: set[_Shared] = set()

    @property
    def size(self) -> int:
        return self._sizes[Use.RUNNING]

    def grow(self, more: int, what: str, use: Use = Use.SETTING_UP) -> None:
        """Count `more` bytes, or raise a `CallError` whose message names `what`."""
        memory, parts = self._memory, use.parts
        self._peak = max(self._peak, self.size + more)
        memory._collect_if_due()
        for part in parts:
            shares, size = memory._parts[part], self._sizes[part] + more
            # The size at which the rule below refuses even a request that is alone.
            if size > (most := shares.limit * 4 // 9):
                cause = f"with {what} the request needs over {most // MB} MB, the most that --request-memory allows one"
                way_out = "ask for fewer prompts, choices or log probabilities at once, or stream a long reply"
                raise CallError(Status.INVALID_ARGUMENT, f"{cause}: {way_out}", code="request_too_large")
            if shares.total + more + size + (shares.held_by(self._caller) + more) // 4 > shares.limit:
                cause = f"the server is full: requests hold {memory.held // MB} MB, which leaves no room for {what}"
                raise CallError(Status.RESOURCE_EXHAUSTED, f"{cause}: retry in {RETRY_SECONDS} s", RETRY_SECONDS)
        self._add(more, parts)
        memory.most_held = max(memory.most_held, memory.held)

    def share(self, key: Hashable, size: int, what: str, most_uses: int) -> None:
        """Like `grow`, for an object that requests share. It is counted once for every `most_uses` uses of `key`.

        The bytes are given back when the last request that uses them has closed.
        """
        if self._closed:
            return
        if (shared := self._memory._shared.get(key)) is None or shared.uses == most_uses:
            self.grow(size, what)
            self.shrink(size)
            shared = self._memory._shared[key] = _Shared(key, self._memory.hold(self._caller))
            shared.hold._add(size, Use.SETTING_UP.parts)
        shared.uses += 1
        shared.holders += shared not in self._shared
        self._shared.add(shared)

    def shrink(self, less: int, use: Use = Use.SETTING_UP) -> None:
        self._add(-less, use.parts)

    def close(self) -> None:
        for part, size in self._sizes.items():
            self._add(-size, [part])
        self._memory._uncollected += self._peak
        self._closed = True
        while self._shared:
            shared = self._shared.pop()
            shared.holders -= 1
            if not shared.holders:
                shared.hold.close()
                if self._memory._shared.get(shared.key) is shared:
                    del self._memory._shared[shared.key]

    def _add(self, amount: int, parts: list[Use]) -> None:
        if not self._closed:
            for part in parts:
                self._sizes[part] += amount
                self._memory._parts[part].add(self._caller, amount)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The KV cache's blocks: who holds them, and which full ones can be found again by their tokens.

A full block's *name* is a hash of its tokens and of the name before it, so it stands for the whole prefix. A named
block that nobody holds keeps its contents until it is needed for something else, the longest unused first.
"""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def block_name(previous: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(previous + array("I", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._unheld: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._unheld)

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._unheld.popitem(last=False)
            del self._by_name[self._names.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._unheld.pop(block, None)
        self._holders[block] += 1

    def give_back(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a prefix is worn away from its end.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._unheld[block] = None
            else:
                self._blank.append(block)

    def name(self, block: int, name: bytes) -> None:
        if name not in self._by_name and block not in self._names:
            self._by_name[name], self._names[block] = block, name

    def unname(self, block: int) -> None:
        """For a block that is held."""
        if block in self._names:
            del self._by_name[self._names.pop(block)]

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def count_unheld(self, blocks: Iterable[int]) -> int:
        return sum(1 for block in blocks if not self._holders[block])

"""The allocator of KV cache blocks, with reference counts and prefix caching.

A full block's *name* is a hash of its tokens and of the previous block's name, so it identifies the whole prefix. A
named block that no sequence holds stays cached until its room is needed. The least recently used goes first.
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
        """Allocate a block, evicting a cached one if no blank one is left. The caller must have checked `free`."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._unheld.popitem(last=False)
            del self._by_name[self._names.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        """Add a reference to a block that `find` returned."""
        self._unheld.pop(block, None)
        self._holders[block] += 1

    def give_back(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a cached prefix is evicted from its end and its start stays usable.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._names:
                self._unheld[block] = None
            else:
                self._blank.append(block)

    def name(self, block: int, name: bytes) -> None:
        """Enter a full block in the prefix cache, unless another block already has that name."""
        if name not in self._by_name and block not in self._names:
            self._by_name[name], self._names[block] = block, name

    def unname(self, block: int) -> None:
        """Remove a block from the prefix cache. A sequence must still hold the block."""
        if block in self._names:
            del self._by_name[self._names.pop(block)]

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def count_unheld(self, blocks: Iterable[int]) -> int:
        return sum(1 for block in blocks if not self._holders[block])

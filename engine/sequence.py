"""A request as the scheduler sees it: its tokens, its KV cache blocks and its credit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeVar

from engine.backend import BLOCK, NO_STATE
from engine.blocks import block_name
from engine.interface import Standing


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    # Only sequences with the same salt share a cached prefix.
    salt: bytes = b""
    standing: Standing = field(default_factory=Standing)
    # `computed` tokens have their keys and values in the cache. `settled` tokens are not a draft or a placeholder.
    computed: int = 0
    settled: int = 0
    blocks: list[int] = field(default_factory=list)
    # 0 while the sequence waits for a grant. Otherwise, how many of the last tokens are sampled from: 1, plus the
    # draft's length. These must run in one step.
    credit: int = 0
    # For prompt scores: logits are needed from this position on, so the prefix cache cannot be used past it.
    scored_from: int | None = None
    paused: bool = False
    # How many tokens were found in the cache when it first started.
    cached: int | None = None
    # The hashes of its first blocks, and how many of those blocks have been entered in the prefix cache.
    names: list[bytes] = field(default_factory=list)
    named: int = 0
    # Set by `engine.states` for a hybrid's next step: how many computed tokens must run again, and the values for
    # `Chunk.state` and `Chunk.saves`.
    replayed: int = 0
    state: int = NO_STATE
    saves: list[tuple[int, int]] = field(default_factory=list)
    # Set when it joins its caller's queue: its number in order of arrival, and its sort key in that queue.
    number: int = 0
    place: tuple[float, int] = (0.0, 0)

    @property
    def first_wanted(self) -> int:
        """The position of the first token whose logits are needed."""
        sampled_from = len(self.tokens) - self.credit
        return sampled_from if self.scored_from is None else min(sampled_from, self.scored_from)

    def name_of(self, index: int) -> bytes:
        """The hash of the prefix that ends with that block: see `engine.blocks`."""
        while (known := len(self.names)) <= index:
            tokens = self.tokens[known * BLOCK : (known + 1) * BLOCK]
            self.names.append(block_name(self.names[-1] if known else block_name(self.salt, ()), tokens))
        return self.names[index]


Scheduled = TypeVar("Scheduled", bound=Sequence)

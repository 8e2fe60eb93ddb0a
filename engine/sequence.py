"""A request as the scheduler sees it: its tokens, its blocks and its credit."""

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
    # How many tokens have their keys and values in the cache, and how many can no longer be taken back.
    computed: int = 0
    settled: int = 0
    blocks: list[int] = field(default_factory=list)
    # With credit: the last this-many tokens run in one step, since each is sampled from. Without: 0.
    credit: int = 0
    # Logits are needed from this token on too, so the cache cannot stand in for it.
    scored_from: int | None = None
    paused: bool = False
    # How many tokens were found in the cache when it first started.
    cached: int | None = None
    # The names of its first blocks, and how many of those the pool has been told.
    names: list[bytes] = field(default_factory=list)
    named: int = 0
    # For the next step of a hybrid model, as `engine.states` sets them: how many computed tokens run again, and the
    # `Chunk`'s fields of the same names.
    replayed: int = 0
    state: int = NO_STATE
    saves: list[tuple[int, int]] = field(default_factory=list)
    # Set when it joins its caller's queue: its number in order of arrival, and its place among that caller's sequences.
    number: int = 0
    place: tuple[float, int] = (0.0, 0)

    @property
    def first_wanted(self) -> int:
        sampled_from = len(self.tokens) - self.credit
        return sampled_from if self.scored_from is None else min(sampled_from, self.scored_from)

    def name_of(self, index: int) -> bytes:
        while (known := len(self.names)) <= index:
            tokens = self.tokens[known * BLOCK : (known + 1) * BLOCK]
            self.names.append(block_name(self.names[-1] if known else block_name(self.salt, ()), tokens))
        return self.names[index]


Scheduled = TypeVar("Scheduled", bound=Sequence)

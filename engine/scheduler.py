"""Who runs in the next step, on how many tokens, in which blocks. Plain Python, no tensors.

Sequences are served in order of arrival. One starts only when all its tokens so far fit in the cache, beside the room
that the running ones are likely to need. When one of those needs a block and none is free, blocks are taken from a
paused sequence, or else from the youngest, which is computed again later. The cache holds a full context, so the
oldest always gets on.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from engine.backend import BLOCK, blocks_for
from engine.blocks import BlockPool, block_name

# An answer's length until some have been seen, and how many of the latest set it from then on.
USUAL_LENGTH, ANSWERS_REMEMBERED = 128, 16
# Only this share of the growth that is expected is set aside, since some sequences end before others have grown.
SHARE_SET_ASIDE = 0.75


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    # Only sequences with the same salt share a cached prefix.
    salt: bytes = b""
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


class Scheduler(Generic[Scheduled]):
    def __init__(self, blocks: int, step_tokens: int, max_running: int, prefix_caching: bool = True) -> None:
        self.total_blocks = blocks
        self.preemptions = 0
        self._pool = BlockPool(blocks)
        self._step_tokens, self._max_running, self._prefix_caching = step_tokens, max_running, prefix_caching
        # Oldest first, each with the length that it came with.
        self._sequences: dict[Scheduled, int] = {}
        self._usual_length: float = USUAL_LENGTH

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - self._pool.free

    @property
    def running(self) -> int:
        return sum(1 for sequence in self._sequences if sequence.blocks)

    def add(self, sequence: Scheduled) -> None:
        self._sequences[sequence] = len(sequence.tokens)

    def remove(self, sequence: Scheduled) -> None:
        sequence.settled = sequence.computed
        self._evict(sequence)
        if (length := len(sequence.tokens) - self._sequences.pop(sequence)) > 0:
            self._usual_length += (length - self._usual_length) / ANSWERS_REMEMBERED

    def spoil(self, sequence: Scheduled) -> None:
        """Let nobody find this sequence's blocks: a value that is not finite spreads to all computed with it."""
        sequence.computed = 0
        for block in sequence.blocks:
            self._pool.unname(block)

    def plan(self) -> list[tuple[Scheduled, int]]:
        """The sequences to run, and how many tokens of each. They all have the blocks for it."""
        # A paused sequence's seat is given away, so more than there are seats for may have both blocks and credit.
        ready = list(islice((s for s in self._sequences if s.credit and s.blocks and self._grow(s)), self._max_running))
        # Whoever is only decoding goes first, so a long prompt slows the others but never stops them.
        plan = [(s, left) for s in ready if (left := len(s.tokens) - s.computed) <= s.credit]
        room = max(self._step_tokens - sum(count for _, count in plan), self._step_tokens // 4, 1)
        seats = self._max_running - sum(1 for s in self._sequences if s.blocks and (s.credit or not s.paused))
        prefilling = [s for s in ready if len(s.tokens) - s.computed > s.credit]
        newcomers = [s for s in self._sequences if s.credit and not s.blocks][: max(0, seats)]
        for sequence in prefilling + newcomers:
            if room <= 0 or not (sequence.blocks or self._start(sequence, self._spare(plan))):
                break
            left = len(sequence.tokens) - sequence.computed
            count = left if room > left - sequence.credit else room
            plan.append((sequence, count))
            room -= count
        return plan

    def _spare(self, plan: list[tuple[Scheduled, int]]) -> int:
        """Blocks for those that run to grow into, so that starting one more does not force another out later."""
        to_come = sum(max(0, self._usual_length - len(s.tokens) + self._sequences[s]) for s, _ in plan)
        return max(len(plan), min(int(SHARE_SET_ASIDE * to_come) // BLOCK, self.total_blocks // 2))

    def _start(self, sequence: Scheduled, spare: int) -> bool:
        found: list[int] = []
        for index in range(min(sequence.first_wanted, sequence.settled) // BLOCK if self._prefix_caching else 0):
            if (block := self._pool.find(sequence.name_of(index))) is None:
                break
            found.append(block)
        missing = blocks_for(len(sequence.tokens)) - len(found) + spare
        if not self._make_room(missing, found):
            return False
        for block in found:
            self._pool.share(block)
        sequence.blocks, sequence.named, sequence.computed = found, len(found), len(found) * BLOCK
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        self._take_blocks(sequence)
        return True

    def _grow(self, sequence: Scheduled) -> bool:
        self._name_blocks(sequence)
        while not self._make_room(blocks_for(len(sequence.tokens)) - len(sequence.blocks), []):
            youngest = next(s for s in reversed(self._sequences) if s.blocks)
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self._take_blocks(sequence)
        return True

    def _make_room(self, blocks: int, besides: list[int]) -> bool:
        """Free that many blocks, at the cost of paused sequences if need be."""
        while blocks > self._pool.free - self._pool.count_unheld(besides):
            paused = next((s for s in reversed(self._sequences) if s.paused and s.blocks and not s.credit), None)
            if paused is None:
                return False
            self._preempt(paused)
        return True

    def _take_blocks(self, sequence: Scheduled) -> None:
        while len(sequence.blocks) * BLOCK < len(sequence.tokens):
            sequence.blocks.append(self._pool.take())

    def _name_blocks(self, sequence: Scheduled) -> None:
        while self._prefix_caching and (sequence.named + 1) * BLOCK <= min(sequence.computed, sequence.settled):
            self._pool.name(sequence.blocks[sequence.named], sequence.name_of(sequence.named))
            sequence.named += 1

    def _preempt(self, sequence: Scheduled) -> None:
        self.preemptions += 1
        self._evict(sequence)

    def _evict(self, sequence: Scheduled) -> None:
        self._name_blocks(sequence)
        self._pool.give_back(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.named = [], 0, 0

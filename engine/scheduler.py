"""Who runs in the next step, on how many tokens, in which blocks. Plain Python, no tensors.

Sequences are served in order of arrival. One starts only when all its tokens so far fit in the cache. When a running
one needs a block and none is free, blocks are taken from a paused sequence, or else from the youngest, which is
computed again later. The cache holds a full context, so the oldest always gets on.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from engine.backend import blocks_for


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    # How many tokens have their keys and values in the cache.
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    # With credit: the last this-many tokens run in one step, since each is sampled from. Without: 0.
    credit: int = 0
    paused: bool = False


class Scheduler:
    def __init__(self, blocks: int, step_tokens: int, max_running: int) -> None:
        self.total_blocks = blocks
        self.preemptions = 0
        # A stack, so that an idle server keeps touching the same few pages.
        self._free = list(reversed(range(blocks)))
        self._step_tokens = step_tokens
        self._max_running = max_running
        self._sequences: dict[Sequence, None] = {}

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - len(self._free)

    @property
    def running(self) -> int:
        return sum(1 for sequence in self._sequences if sequence.blocks)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._evict(sequence)
        del self._sequences[sequence]

    def plan(self) -> list[tuple[Sequence, int]]:
        """The sequences to run, and how many tokens of each. They all have the blocks for it."""
        ready = self._seat()
        # Whoever is only decoding goes first, so a long prompt slows the others but never stops them.
        decoding = [(s, left) for s in ready if (left := len(s.tokens) - s.computed) <= s.credit]
        prefilling = [s for s in ready if len(s.tokens) - s.computed > s.credit]
        room = max(self._step_tokens - sum(count for _, count in decoding), self._step_tokens // 4, 1)
        plan = decoding
        for sequence in prefilling:
            if room <= 0:
                break
            left = len(sequence.tokens) - sequence.computed
            count = left if room > left - sequence.credit else room
            plan.append((sequence, count))
            room -= count
        return plan

    def _seat(self) -> list[Sequence]:
        """Give blocks to as many sequences with credit as can have them."""
        seats = self._max_running - sum(1 for s in self._sequences if s.blocks and not s.paused)
        ready, newcomers = [], []
        for sequence in self._sequences:
            if not sequence.credit:
                continue
            if not sequence.blocks:
                newcomers.append(sequence)
            elif self._grow(sequence):
                ready.append(sequence)
        for sequence in newcomers[: max(0, seats)]:
            # With a spare block for each that runs, starting one does not force another out a step later.
            if not self._make_room(self._shortfall(sequence) + len(ready)):
                break
            self._take_blocks(sequence)
            ready.append(sequence)
        return ready

    def _grow(self, sequence: Sequence) -> bool:
        while not self._make_room(self._shortfall(sequence)):
            youngest = next(s for s in reversed(self._sequences) if s.blocks)
            self._preempt(youngest)
            if youngest is sequence:
                return False
        self._take_blocks(sequence)
        return True

    def _make_room(self, blocks: int) -> bool:
        """Free that many blocks, if taking those of paused sequences is enough."""
        if blocks > len(self._free):
            paused = [s for s in self._sequences if s.paused and s.blocks]
            if blocks > len(self._free) + sum(len(s.blocks) for s in paused):
                return False
            while blocks > len(self._free):
                self._preempt(paused.pop())
        return True

    def _shortfall(self, sequence: Sequence) -> int:
        return blocks_for(len(sequence.tokens)) - len(sequence.blocks)

    def _take_blocks(self, sequence: Sequence) -> None:
        sequence.blocks += [self._free.pop() for _ in range(self._shortfall(sequence))]

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self._evict(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._free += reversed(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0

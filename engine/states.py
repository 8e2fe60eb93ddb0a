"""Recurrent states: which slot a sequence reads and writes in a step, and the snapshots that others can start from.

A hybrid model's recurrent layers hold one state for all of a sequence's tokens so far, and it cannot be cut back as a
KV cache can. So each running sequence has a slot of its own, and the other slots hold copies:

- A *snapshot* is the state at the end of a block, found by that block's name. A cached prefix counts only as far as
  one. They are taken near the end of a prompt, where a prompt parts from a cached prefix, and at the last two block
  ends that a sequence has passed.
- The own slot stops short of a draft. The state after the draft goes to a spare slot, which becomes the sequence's own
  if all of the draft is accepted.

When tokens are taken back, a sequence goes on from the latest state that is still true, and computes the tokens since
then again. So a shortage of slots costs time, and never changes an answer.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.backend import BLOCK, NO_STATE
from engine.blocks import block_name
from engine.sequence import Sequence

# Its own, and the snapshot that it starts from.
SLOTS_TO_START = 2
# One for the prompt, and the last two block ends.
SNAPSHOTS_EACH = 3
# A chat's next turn rewrites the last tokens of this prompt, such as those that open a trace.
PROMPT_MARGIN = 8
# So few tokens are computed again as part of a decode step. More than that wait their turn, as a prompt does.
MOST_REPLAYED = 2 * BLOCK


class _Copy(NamedTuple):
    position: int
    slot: int
    # None for the state after a draft.
    name: bytes | None


@dataclass(slots=True)
class _Holding:
    slot: int
    # Positions whose snapshots are to outlast those that follow.
    landmarks: set[int]
    # How many tokens the own slot stands for.
    position: int = 0
    # The snapshot that the next step reads, and what the last step wrote.
    borrowed: bytes | None = None
    copies: list[_Copy] = field(default_factory=list)
    # The names of the other snapshots that it has taken, oldest first.
    recent: list[bytes] = field(default_factory=list)


class States:
    def __init__(self, slots: int, idle_snapshots: int) -> None:
        """Past `idle_snapshots`, besides those of running sequences, an old one is reused before a fresh slot is."""
        self.slots, self._idle_snapshots = slots, idle_snapshots
        self._blank = list(reversed(range(slots)))
        # The longest unused first.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._borrowers: Counter[bytes] = Counter()
        self._holdings: dict[Sequence, _Holding] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._snapshots) - len(self._borrowers)

    def usable_blocks(self, sequence: Sequence, blocks: int, beyond: int = 0) -> int:
        """Of the sequence's first blocks, as many as end in a snapshot. 0 unless that is more than `beyond`."""
        return next((n for n in range(blocks, beyond, -1) if sequence.name_of(n - 1) in self._snapshots), 0)

    def start(self, sequence: Sequence, prompt_length: int, cached_blocks: int) -> None:
        """`sequence.computed` is 0 or has a snapshot, and `SLOTS_TO_START` slots are free."""
        landmarks = {(prompt_length - PROMPT_MARGIN) // BLOCK * BLOCK, cached_blocks * BLOCK}
        self._holdings[sequence] = holding = _Holding(NO_STATE, landmarks)
        self._find_source(sequence, holding)
        holding.slot = self._take()

    def settle(self, sequence: Sequence) -> None:
        """Keep what is still true of the last step's writing, and find where the next step begins."""
        holding = self._holdings[sequence]
        self._keep_copies(sequence, holding)
        if sequence.credit:
            self._find_source(sequence, holding)

    def route(self, sequence: Sequence, count: int) -> None:
        """Say where a step of `count` more tokens writes. Comes once all of the step's sequences have their sources."""
        holding = self._holdings[sequence]
        start, end = sequence.computed - sequence.replayed, sequence.computed + count
        holding.position = min(end, sequence.settled)
        wanted: list[tuple[int, bytes | None]] = [(end, None)] if end > holding.position else []
        last_block_end = min(end, sequence.settled + BLOCK) // BLOCK * BLOCK
        for position in sorted(p for p in {*holding.landmarks, last_block_end} if start < p <= end):
            if (name := _name_at(sequence, position)) not in self._snapshots:
                wanted.append((position, name))
        holding.copies = [_Copy(position, self._take(), name) for position, name in wanted[: self.free]]
        saves = [(holding.position, holding.slot), *((copy.position, copy.slot) for copy in holding.copies)]
        sequence.saves = sorted((position - start, slot) for position, slot in saves)

    def forget(self, sequence: Sequence) -> None:
        """Drop the snapshots of this sequence's tokens, but for any that another is about to read."""
        holding = self._holdings[sequence]
        self._keep_copies(sequence, holding)
        for name in (*sequence.names, *holding.recent):
            self._forget(name)

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings[sequence]
        self._keep_copies(sequence, holding)
        self._blank.append(self._holdings.pop(sequence).slot)

    def _keep_copies(self, sequence: Sequence, holding: _Holding) -> None:
        if holding.borrowed is not None:
            self._borrowers -= {holding.borrowed: 1}
            holding.borrowed = None
        for position, slot, name in holding.copies:
            if position > sequence.computed or name in self._snapshots:
                self._blank.append(slot)
            elif name is None:
                self._blank.append(holding.slot)
                holding.position, holding.slot = position, slot
            else:
                self._snapshots[name] = slot
                if position not in holding.landmarks:
                    holding.recent.append(name)
        holding.copies = []
        while len(holding.recent) >= SNAPSHOTS_EACH:
            self._forget(holding.recent.pop(0))
        if holding.position > sequence.computed:
            holding.position = 0

    def _forget(self, name: bytes) -> None:
        if name in self._snapshots and name not in self._borrowers:
            self._blank.append(self._snapshots.pop(name))

    def _find_source(self, sequence: Sequence, holding: _Holding) -> None:
        position, sequence.state = holding.position, holding.slot if holding.position else NO_STATE
        if blocks := self.usable_blocks(sequence, sequence.computed // BLOCK, position // BLOCK):
            holding.borrowed = name = sequence.name_of(blocks - 1)
            self._borrowers[name] += 1
            self._snapshots.move_to_end(name)
            position, sequence.state = blocks * BLOCK, self._snapshots[name]
        if sequence.computed - position > MOST_REPLAYED:
            sequence.computed = position
        sequence.replayed = sequence.computed - position

    def _take(self) -> int:
        plenty = len(self._snapshots) >= self._idle_snapshots + SNAPSHOTS_EACH * len(self._holdings)
        if plenty or not self._blank:
            for name in self._snapshots:
                if name not in self._borrowers:
                    return self._snapshots.pop(name)
        return self._blank.pop()


def _name_at(sequence: Sequence, position: int) -> bytes:
    """The block that ends there may hold a draft, and then the sequence must not remember its name."""
    index = position // BLOCK - 1
    if position <= sequence.settled:
        return sequence.name_of(index)
    previous = sequence.name_of(index - 1) if index else block_name(sequence.salt, ())
    return block_name(previous, sequence.tokens[position - BLOCK : position])

"""Allocates the slots that hold a hybrid model's recurrent states, and keeps snapshots for prefix caching.

A recurrent layer has one state for all of a sequence's tokens so far, which cannot be truncated as a KV cache can. So
each running sequence has a slot of its own, and the other slots hold copies:

- A *snapshot* is the state at the end of a block, looked up by that block's hash. A cached prefix is usable only up to
  a snapshot. Snapshots are taken near the end of a prompt, where a prompt diverges from a cached prefix, and at the
  last two block ends that a sequence has passed.
- A sequence's own slot never includes a draft. The state after the draft goes to a spare slot, which becomes the
  sequence's own if the whole draft is accepted.

When tokens are discarded, the sequence restarts from its latest valid state, and recomputes the tokens after it. So a
shortage of slots costs time, but never changes an answer.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.backend import BLOCK, NO_STATE
from engine.blocks import block_name
from engine.sequence import Sequence

# A sequence needs its own slot, and one for the snapshot that it starts from.
SLOTS_TO_START = 2
# One for the prompt, and the last two block ends.
SNAPSHOTS_EACH = 3
# The prompt's snapshot is at least this far from its end, because a chat's next turn rewrites the last few tokens, such
# as those that open a reasoning trace.
PROMPT_MARGIN = 8
# Up to this many tokens are recomputed within a decode step. More than that are scheduled as a prefill.
MOST_REPLAYED = 2 * BLOCK


class _Copy(NamedTuple):
    position: int
    slot: int
    # None for the state after a draft.
    name: bytes | None


@dataclass(slots=True)
class _Holding:
    slot: int
    # Positions whose snapshots are kept when newer ones are taken.
    landmarks: set[int]
    # How many tokens the state in the sequence's own slot covers.
    position: int = 0
    # The name of the snapshot that the next step reads, and the copies that the last step wrote.
    borrowed: bytes | None = None
    copies: list[_Copy] = field(default_factory=list)
    # The names of the other snapshots that it has taken, oldest first.
    recent: list[bytes] = field(default_factory=list)


class States:
    def __init__(self, slots: int, idle_snapshots: int) -> None:
        """Past `idle_snapshots` snapshots of finished sequences, old ones are evicted even if slots are blank."""
        self.slots, self._idle_snapshots = slots, idle_snapshots
        self._blank = list(reversed(range(slots)))
        # Least recently used first.
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()
        self._borrowers: Counter[bytes] = Counter()
        self._holdings: dict[Sequence, _Holding] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._snapshots) - len(self._borrowers)

    def usable_blocks(self, sequence: Sequence, blocks: int, beyond: int = 0) -> int:
        """The longest prefix, of up to `blocks` blocks, that ends in a snapshot. 0 unless it exceeds `beyond`."""
        return next((n for n in range(blocks, beyond, -1) if sequence.name_of(n - 1) in self._snapshots), 0)

    def start(self, sequence: Sequence, prompt_length: int, cached_blocks: int) -> None:
        """Give a sequence its slot. `computed` must be 0 or at a snapshot, and `SLOTS_TO_START` slots must be free."""
        landmarks = {(prompt_length - PROMPT_MARGIN) // BLOCK * BLOCK, cached_blocks * BLOCK}
        self._holdings[sequence] = holding = _Holding(NO_STATE, landmarks)
        self._find_source(sequence, holding)
        holding.slot = self._take()

    def settle(self, sequence: Sequence) -> None:
        """Keep those of the last step's copies that are still valid, and choose the state that the next step reads."""
        holding = self._holdings[sequence]
        self._keep_copies(sequence, holding)
        if sequence.credit:
            self._find_source(sequence, holding)

    def route(self, sequence: Sequence, count: int) -> None:
        """Set `sequence.saves` for a step of `count` tokens. Call it only once every sequence has been settled."""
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
        """Drop the snapshots of this sequence's tokens, except those that another sequence is about to read."""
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
    """The hash of the block that ends at `position`. If the block holds a draft, the sequence does not cache it."""
    index = position // BLOCK - 1
    if position <= sequence.settled:
        return sequence.name_of(index)
    previous = sequence.name_of(index - 1) if index else block_name(sequence.salt, ())
    return block_name(previous, sequence.tokens[position - BLOCK : position])

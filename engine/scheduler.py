"""The continuous-batching scheduler: which sequences run in the next step, on how many tokens, in which blocks.

- Decoding sequences go first. Prefill chunks fill the rest of the step, in the order that `engine.turns` gives.
- A sequence starts only if it gets a *seat* (one of `max_running`) and its tokens fit in the KV cache, beside the
  running sequences' expected growth. While the next in line cannot start, no other may, so it is never starved.
- If a running sequence needs a block and none is free, a paused sequence is preempted. Failing that, the caller with
  the most blocks has its last sequence preempted. A preempted sequence is recomputed later.
- A waiting caller may also preempt a caller who has been served at least a step's tokens more, if the latter still
  holds as many seats or blocks afterwards. That condition keeps two callers from preempting each other in turn.
- The oldest running sequence is never preempted. The KV cache holds a full context, so it always makes progress.
"""

from __future__ import annotations

import heapq
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter
from typing import Generic

from engine.backend import BLOCK, blocks_for
from engine.blocks import BlockPool
from engine.interface import SHARE_SET_ASIDE
from engine.sequence import Scheduled
from engine.states import SLOTS_TO_START, States
from engine.turns import BY_PLACE, Account, Turns

# The initial estimate of an answer's length, and roughly how many recent answers its moving average covers.
USUAL_LENGTH, ANSWERS_REMEMBERED = 128, 16


@dataclass(slots=True)
class _Step(Generic[Scheduled]):
    """A step while it is being planned."""

    # Every sequence that has credit, blocks and a seat, and how many of its tokens have been scheduled so far.
    counts: dict[Scheduled, int]
    free_seats: int


class Scheduler(Generic[Scheduled]):
    def __init__(
        self,
        blocks: int,
        step_tokens: int,
        max_running: int,
        prefix_caching: bool = True,
        clock: Callable[[], float] = time.monotonic,
        short_step_tokens: int | None = None,
        states: States | None = None,
    ) -> None:
        self.total_blocks, self.step_tokens, self.max_running = blocks, step_tokens, max_running
        self.short_step_tokens, self.preemptions = short_step_tokens, 0
        self._pool, self._states, self._prefix_caching = BlockPool(blocks), states, prefix_caching
        self._turns: Turns[Scheduled] = Turns(clock)
        # Every sequence, and its length when it was added.
        self._sequences: dict[Scheduled, int] = {}
        # The sequences that hold blocks, oldest first. Planning looks only at these and at the head of each queue.
        self._running: list[Scheduled] = []
        # The moving average of all callers' answer lengths. A new caller's own average starts from it.
        self._usual_length: float = USUAL_LENGTH

    @property
    def used_blocks(self) -> int:
        return self.total_blocks - self._pool.free

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def shared_blocks(self) -> int:
        """How many blocks prefix sharing is saving."""
        return sum(len(sequence.blocks) for sequence in self._running) - self.used_blocks

    @property
    def usual_length(self) -> float:
        return self._usual_length

    @property
    def leads(self) -> tuple[tuple[str, int], ...]:
        return self._turns.leads()

    def add(self, sequence: Scheduled) -> None:
        self._sequences[sequence] = len(sequence.tokens)
        self._turns.add(sequence, self._usual_length)

    def remove(self, sequence: Scheduled) -> None:
        sequence.settled = sequence.computed
        if sequence.blocks:
            self._evict(sequence)
        if (length := len(sequence.tokens) - self._sequences.pop(sequence)) > 0:
            account = self._turns.account_of(sequence)
            account.usual_length += (length - account.usual_length) / ANSWERS_REMEMBERED
            self._usual_length += (length - self._usual_length) / ANSWERS_REMEMBERED
        self._turns.remove(sequence)

    def spoil(self, sequence: Scheduled) -> None:
        """Remove a failed sequence's blocks from the prefix cache, so that a NaN cannot reach other requests."""
        sequence.computed = 0
        for block in sequence.blocks:
            self._pool.unname(block)
        if self._states:
            self._states.forget(sequence)

    def plan(self) -> list[tuple[Scheduled, int]]:
        """The sequences to run in the next step, and how many tokens of each. Their blocks are already allocated."""
        for sequence in self._running:
            self._name_blocks(sequence)
            if self._states:
                self._states.settle(sequence)
        # A paused sequence gives up its seat, so when it wakes there may be more ready sequences than seats.
        grown = list(islice((s for s in self._running[:] if s.credit and s.blocks and self._grow(s)), self.max_running))
        ready = [s for s in grown if s.blocks]
        # Decoding sequences go first, so a long prefill slows them but never stops them.
        decoding = {s: left for s in ready if (left := len(s.tokens) - s.computed) <= s.credit}
        prefilling: dict[Account[Scheduled], list[Scheduled]] = {}
        for sequence in sorted((s for s in ready if s not in decoding), key=BY_PLACE):
            prefilling.setdefault(self._turns.account_of(sequence), []).append(sequence)
        asking = self._turns.begin_step(prefilling)
        for sequence, count in decoding.items():
            self._turns.account_of(sequence).served += count
        step = _Step(decoding | {s: 0 for s in ready if s not in decoding}, self.max_running - len(self._seated()))
        self._add_prompts(step, asking, prefilling)
        planned = [(sequence, count) for sequence, count in step.counts.items() if count]
        if self._states:
            for sequence, count in planned:
                self._states.route(sequence, count)
        return planned

    def _add_prompts(
        self, step: _Step[Scheduled], asking: list[Account[Scheduled]], begun: dict[Account[Scheduled], list[Scheduled]]
    ) -> None:
        room = self._room_for_prompts(sum(step.counts.values()))
        turns = [(account.served, index, account) for index, account in enumerate(asking)]
        heapq.heapify(turns)
        may_start = True
        while turns and room > 0:
            _, index, account = heapq.heappop(turns)
            sequence = next((s for s in begun.get(account, ()) if step.counts.get(s) == 0), None)
            newcomer = account.next_in_queue() if may_start else None
            if newcomer and (sequence is None or _outranks(newcomer, sequence)):
                found = self._find_prefix(newcomer)
                if not self._is_being_computed(newcomer, len(found), step):
                    may_start = self._start(newcomer, found, step)
                if newcomer.blocks:
                    sequence = newcomer
                elif not may_start:
                    turns = [turn for turn in turns if turn[2] in begun]
                    heapq.heapify(turns)
            if sequence is not None:
                left = len(sequence.tokens) - sequence.computed
                step.counts[sequence] = count = left if room > left - sequence.credit else room
                room -= count
                account.served += count
                heapq.heappush(turns, (account.served, index, account))

    def _room_for_prompts(self, decoding: int) -> int:
        room = max(self.step_tokens - decoding, self.step_tokens // 4, 1)
        if not (decoding and self.short_step_tokens):
            return room
        # Decoding sequences wait for the whole step, so the more there are, the shorter it is. Prefill keeps half.
        return min(room, max(self.step_tokens // decoding - decoding, self.short_step_tokens - decoding, decoding))

    def _seated(self) -> list[Scheduled]:
        return [s for s in self._running if s.credit or not s.paused]

    def _findable_blocks(self, sequence: Scheduled) -> int:
        return min(sequence.first_wanted, sequence.settled) // BLOCK if self._prefix_caching else 0

    def _find_prefix(self, sequence: Scheduled) -> list[int]:
        found: list[int] = []
        for index in range(self._findable_blocks(sequence)):
            if (block := self._pool.find(sequence.name_of(index))) is None:
                break
            found.append(block)
        return found

    def _is_being_computed(self, sequence: Scheduled, index: int, step: _Step[Scheduled]) -> bool:
        """Whether another sequence of the same group is about to compute that block, which it could then share."""
        if not sequence.standing.group or index >= self._findable_blocks(sequence):
            return False
        return any(
            s.computed < (index + 1) * BLOCK <= s.settled and s.name_of(index) == sequence.name_of(index)
            for s in step.counts
            if s.standing == sequence.standing
        )

    def _spare(self, step: _Step[Scheduled]) -> int:
        """Blocks to reserve for the running sequences' growth, so that starting another does not cause a preemption."""
        account_of = self._turns.account_of
        to_come = sum(max(0, account_of(s).usual_length - len(s.tokens) + self._sequences[s]) for s in step.counts)
        return max(len(step.counts), min(int(SHARE_SET_ASIDE * to_come) // BLOCK, self.total_blocks // 2))

    def _start(self, sequence: Scheduled, found: list[int], step: _Step[Scheduled]) -> bool:
        cached_blocks = len(found)
        if self._states:
            found = found[: self._states.usable_blocks(sequence, cached_blocks)]
        missing = blocks_for(len(sequence.tokens)) - len(found)
        while step.free_seats <= 0 or not self._make_room(missing + self._spare(step), found, SLOTS_TO_START):
            if (victim := self._yields_to(sequence, _one_seat if step.free_seats <= 0 else _blocks)) is None:
                return False
            self._preempt(victim)
            step.counts.pop(victim, None)
            step.free_seats += 1
        for block in found:
            self._pool.share(block)
        sequence.blocks, sequence.named, sequence.computed = found, len(found), len(found) * BLOCK
        sequence.cached = sequence.computed if sequence.cached is None else sequence.cached
        self._take_blocks(sequence)
        if self._states:
            self._states.start(sequence, self._sequences[sequence], cached_blocks)
        self._turns.take(sequence)
        insort(self._running, sequence, key=attrgetter("number"))
        step.free_seats -= 1
        return True

    def _grow(self, sequence: Scheduled) -> bool:
        while not self._make_room(blocks_for(len(sequence.tokens)) - len(sequence.blocks), []):
            victim = self._last_of_richest(self._running[1:], self._holdings(_blocks)) or sequence
            self._preempt(victim)
            if victim is sequence:
                return False
        self._take_blocks(sequence)
        return True

    def _yields_to(self, newcomer: Scheduled, size: Callable[[Scheduled], int]) -> Scheduled | None:
        """The running sequence to preempt for `newcomer`, if fairness allows one. `size` counts seats or blocks."""
        account_of = self._turns.account_of
        far_ahead = account_of(newcomer).served + self.step_tokens
        if not (candidates := [s for s in self._seated()[1:] if account_of(s).served >= far_ahead]):
            return None
        held = self._holdings(size)
        victim = self._last_of_richest(candidates, held)
        if victim and held[victim.standing.caller] - size(victim) >= held[newcomer.standing.caller] + size(newcomer):
            return victim
        return None

    def _holdings(self, size: Callable[[Scheduled], int]) -> Counter[str]:
        held: Counter[str] = Counter()
        for sequence in self._seated():
            held[sequence.standing.caller] += size(sequence)
        return held

    def _last_of_richest(self, candidates: list[Scheduled], held: Counter[str]) -> Scheduled | None:
        # Priorities are compared only within one caller. Otherwise a caller could use them to keep blocks from others.
        richest = max((s.standing.caller for s in reversed(candidates)), key=held.__getitem__, default=None)
        return max((s for s in candidates if s.standing.caller == richest), key=BY_PLACE, default=None)

    def _make_room(self, blocks: int, besides: list[int], slots: int = 0) -> bool:
        """Preempt paused sequences until that many blocks (not counting `besides`) and slots are free, if it can."""
        pool, states = self._pool, self._states
        while blocks > pool.free - pool.count_unheld(besides) or (states and slots > states.free):
            paused = next((s for s in reversed(self._running) if s.paused and not s.credit), None)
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
        self._turns.put_back(sequence)

    def _evict(self, sequence: Scheduled) -> None:
        self._name_blocks(sequence)
        self._pool.give_back(sequence.blocks)
        if self._states:
            if not self._prefix_caching:
                self._states.forget(sequence)
            self._states.release(sequence)
        self._running.remove(sequence)
        sequence.blocks, sequence.computed, sequence.named = [], 0, 0


def _outranks(newcomer: Scheduled, begun: Scheduled) -> bool:
    """Whether a queued prompt has the priority to go ahead of the same caller's prefill that has already begun."""
    return newcomer.standing.priority < begun.standing.priority and newcomer.place < begun.place


def _one_seat(sequence: Scheduled) -> int:
    return 1


def _blocks(sequence: Scheduled) -> int:
    return blocks_for(len(sequence.tokens))

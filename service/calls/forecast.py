"""For `--max-wait`: simulates the scheduler call by call, to predict when a new call would start.

An average service rate would not work. Calls that start together end together, so no room may come free for seconds.

A call starts when the prompts ahead of it are prefilled, and there is a seat (a place among `--max-running`) and room
in the KV cache. Room comes free as running calls end, and shrinks as they grow. Other callers' calls go first only up
to their fair share.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from actors.messages import Limits, Step
from engine.interface import SHARE_SET_ASIDE
from service.calls.history import StepTimes

# The largest safety margin, as a share of the KV cache. The margin grows with how far ahead the forecast looks.
MOST_LEEWAY = 1 / 8


class Work(NamedTuple):
    """One call, in tokens."""

    caller: str
    # Prompt tokens left to prefill, and the KV cache that it holds now, or will hold when it starts.
    prefill: float
    held: float
    # Output tokens so far, and those still expected.
    produced: int
    to_come: int


class Present(NamedTuple):
    """The state from which a forecast starts."""

    limits: Limits
    times: StepTimes
    last_step: Step
    running: list[Work]
    # Other callers' calls, in order.
    waiting: list[Work]
    # Expected arrivals, each with the seconds until then: other callers' calls, and this caller's more urgent ones.
    expected: list[tuple[float, Work]]


class Forecast:
    """The simulation from one caller's point of view. Each `start` advances it by one of that caller's calls."""

    def __init__(self, present: Present, caller: str, horizon: float) -> None:
        self._limits, self._times = present.limits, present.times
        self._usual_length = present.last_step.usual_length
        self.seconds = self._steps = 0.0
        # Tokens in the KV cache, the room reserved for their growth, and how much that reserve shrinks in each step.
        self._held = self._set_aside = self._shrinking = 0.0
        # A heap with, for each running call, the step at which it ends and its parts of those three totals by then.
        self._ends: list[tuple[float, float, float, float]] = []
        # Only this many tokens of an answer count against its caller's share soon enough to delay its next calls.
        self._soon = horizon / max(self._times.seconds(len(present.running) + self._limits.step_tokens / 4), 1e-6)
        served: defaultdict[str, float] = defaultdict(float, present.last_step.leads)
        for work in present.running:
            self._run(work)
            served[work.caller] += self._charge(work)
        self._served = served[caller]

        def turn(work: Work) -> float:
            """How much its caller will have been served before it."""
            served[work.caller] += (charge := self._charge(work))
            return served[work.caller] - charge

        self._waiting = sorted([(turn(work), work) for work in present.waiting])
        self._expected = [(at, -math.inf if w.caller == caller else turn(w), w) for at, w in present.expected]
        self._next_waiting = self._next_expected = 0
        self._owed_tokens, self._owed_seats, self._richest_seats = _owed(caller, present.running)

    def branch(self) -> Forecast:
        other = copy.copy(self)
        other._ends = self._ends[:]
        return other

    def start(self, work: Work) -> float:
        """Simulate one call, and return the seconds until it starts. `seconds` is then the time to its first token."""
        while self._next_waiting < len(self._waiting) and self._waiting[self._next_waiting][0] <= self._served:
            turn, other = self._waiting[self._next_waiting]
            self._next_waiting += 1
            self._wait_for_room(other)
            self._let_ahead(other, turn)
        self._owed_tokens -= work.held
        self._owed_seats -= 1
        if (self._owed_seats if len(self._ends) >= self._limits.seats else self._owed_tokens) >= 0:
            # The scheduler preempts the caller who holds most, once that caller has been served a step's worth more.
            self._wait_for_room(work, max(self._limits.step_tokens, work.prefill) / self._richest_seats)
        else:
            self._wait_for_room(work)
            while self._next_expected < len(self._expected) and self._expected[self._next_expected][0] < self.seconds:
                _, turn, other = self._expected[self._next_expected]
                self._next_expected += 1
                if turn < self._served:
                    self._let_ahead(other, turn)
                    self._wait_for_room(work)
        began = self.seconds
        self._prefill(work.prefill)
        self._run(work)
        self._served += self._charge(work)
        return began

    def _let_ahead(self, other: Work, turn: float) -> None:
        # A long prompt is interrupted once its caller has had its share.
        ahead = min(other.prefill, self._served - turn + self._limits.step_tokens)
        self._prefill(ahead)
        self._run(other._replace(to_come=other.to_come + int(other.prefill - ahead) // self._limits.step_tokens))

    def _charge(self, work: Work) -> float:
        return work.prefill + min(work.to_come, self._soon)

    def _wait_for_room(self, work: Work, most_steps: float = math.inf) -> None:
        cache, block, until = self._limits.cache_tokens, self._limits.block_tokens, self._steps + most_steps
        while self._ends and self._steps < until:
            # Leave a margin, since a gap that is about to close may be missed, and the next may be a whole answer away.
            leeway = min(self._steps * len(self._ends), MOST_LEEWAY * cache)
            spare = max(len(self._ends) * block, min(self._set_aside, cache / 2))
            if len(self._ends) < self._limits.seats and self._held + spare + leeway + work.held <= cache:
                return
            step = min(self._ends[0][0], until)
            self.seconds += (step - self._steps) * self._times.seconds(len(self._ends))
            self._go_to(step)

    def _prefill(self, tokens: float) -> None:
        step_tokens, decoding = self._limits.step_tokens, min(len(self._ends), self._limits.seats)
        room = max(step_tokens - decoding, step_tokens // 4, 1)
        self.seconds += tokens / room * self._times.seconds(decoding + room)
        self._go_to(self._steps + tokens / room)

    def _go_to(self, step: float) -> None:
        while True:
            has_end = bool(self._ends) and self._ends[0][0] <= step
            reached = self._ends[0][0] if has_end else step
            self._held += (reached - self._steps) * len(self._ends)
            self._set_aside -= (reached - self._steps) * self._shrinking
            self._steps = reached
            if not has_end:
                return
            _, held, set_aside, shrinking = heapq.heappop(self._ends)
            self._held -= held
            self._set_aside -= set_aside
            self._shrinking -= shrinking

    def _run(self, work: Work) -> None:
        # Its last block is half empty on average.
        held, steps = work.held + self._limits.block_tokens / 2, max(work.to_come, 1)
        now = SHARE_SET_ASIDE * max(0, self._usual_length - work.produced)
        at_end = max(0, now - SHARE_SET_ASIDE * steps)
        self._held += held
        self._set_aside += now
        self._shrinking += (now - at_end) / steps
        heapq.heappush(self._ends, (self._steps + steps, held + steps, at_end, (now - at_end) / steps))


def _owed(caller: str, running: list[Work]) -> tuple[float, float, int]:
    """The tokens and seats that would bring `caller` level with the caller who holds most, and the latter's seats."""
    seats = Counter(work.caller for work in running)
    held: Counter[str] = Counter()
    for work in running:
        held[work.caller] += int(work.held)
    # A caller's only call is never preempted for fairness.
    richest = max((name for name in seats if seats[name] > 1 and name != caller), key=held.__getitem__, default=None)
    if richest is None:
        return -1, -1, 1
    return (held[richest] - held[caller]) / 2, (seats[richest] - seats[caller]) / 2, seats[richest]

"""Fair queueing between callers: a queue for each caller, and a count of the tokens that each has been served.

- The least-served caller goes next, as in the Virtual Token Counter (Sheng et al., 2024). An idle caller's count is
  raised to that of the least-served active caller, so idling earns no advantage.
- A caller's own sequences go in order of `Standing.place`.
- A group (the choices of one request) has one sequence in the queue at a time. When it starts, the next joins.
- A caller or a group is forgotten once it has no sequence left.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic

from engine.sequence import Scheduled

BY_PLACE = attrgetter("place")


@dataclass(eq=False, slots=True)
class Account(Generic[Scheduled]):
    """One caller's queue and usage."""

    # The moving average of the caller's answer lengths.
    usual_length: float
    # Tokens computed for the caller: so far, and as of the start of the last step.
    served: int = 0
    served_before: int = 0
    sequences: int = 0
    # The sequences that hold no blocks, sorted by `Sequence.place`.
    queue: list[Scheduled] = field(default_factory=list)
    # Each group's sequences that have never started. Only the first is in the queue.
    groups: dict[int, dict[Scheduled, None]] = field(default_factory=dict)

    def next_in_queue(self) -> Scheduled | None:
        for sequence in self.queue:
            if sequence.credit:
                return sequence
        return None


class Turns(Generic[Scheduled]):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._numbers = clock, itertools.count()
        self._accounts: dict[str, Account[Scheduled]] = {}
        # The callers who had a prompt to prefill in the last step, the longest waiting first.
        self._asking: list[Account[Scheduled]] = []
        self._level = 0

    def account_of(self, sequence: Scheduled) -> Account[Scheduled]:
        return self._accounts[sequence.standing.caller]

    def leads(self) -> tuple[tuple[str, int], ...]:
        """Each caller whose count is above the one that a new caller would start with, and by how much."""
        return tuple((caller, a.served - self._level) for caller, a in self._accounts.items() if a.served > self._level)

    def add(self, sequence: Scheduled, usual_length: float) -> None:
        caller, _, group = sequence.standing
        account = self._accounts.setdefault(caller, Account(usual_length))
        account.sequences += 1
        if group:
            account.groups.setdefault(group, {})[sequence] = None
        if not group or len(account.groups[group]) == 1:
            self._join(sequence)

    def remove(self, sequence: Scheduled) -> None:
        self.take(sequence)
        account = self.account_of(sequence)
        account.sequences -= 1
        if not account.sequences:
            del self._accounts[sequence.standing.caller]

    def take(self, sequence: Scheduled) -> None:
        """Take a sequence out of its queue, if it is there, and let the next of its group in."""
        account, group = self.account_of(sequence), sequence.standing.group
        index = bisect_left(account.queue, sequence.place, key=BY_PLACE)
        if queued := account.queue[index : index + 1] == [sequence]:
            del account.queue[index]
        if sequence in (unstarted := account.groups.get(group, {})):
            del unstarted[sequence]
            if not unstarted:
                del account.groups[group]
            elif queued:
                self._join(next(iter(unstarted)))

    def put_back(self, sequence: Scheduled) -> None:
        """Return a preempted sequence to its old place in the queue."""
        insort(self.account_of(sequence).queue, sequence, key=BY_PLACE)

    def begin_step(self, prefilling: Iterable[Account[Scheduled]]) -> list[Account[Scheduled]]:
        """Update the counts, and return the callers with a prompt to prefill.

        Their order breaks ties between counts.
        """
        accounts = self._accounts.values()
        asking = dict.fromkeys([*prefilling, *(account for account in accounts if account.next_in_queue())])
        still = dict.fromkeys(account for account in self._asking if account in asking)
        if still:
            # A new caller starts just ahead of a caller who was served in the last step, but behind one who was not, so
            # that a stream of new callers cannot starve anyone.
            self._level = min(account.served - (account.served > account.served_before) for account in still)
        else:
            # Nobody has been kept waiting, so level all counts: tokens served without competition are not held against
            # a caller.
            self._level = max((account.served for account in accounts), default=0)
        for account in accounts:
            account.served = account.served_before = max(account.served, self._level)
        self._asking = list(still | asking)
        return self._asking

    def _join(self, sequence: Scheduled) -> None:
        sequence.number = next(self._numbers)
        sequence.place = (sequence.standing.place(self._clock()), sequence.number)
        self.put_back(sequence)

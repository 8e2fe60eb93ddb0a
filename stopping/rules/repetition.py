"""Detect a loop: the last tokens are one block, repeated several times.

A token that differs from the token one period earlier rules out that period until the mismatch is too old to matter. So
each period is checked only when a loop could next be complete, and all periods together cost a few comparisons for each
token.
"""

from __future__ import annotations

from heapq import heappush, heapreplace

from stopping.events import Reason
from stopping.output import Output
from stopping.request import Repetition
from stopping.rules import Rule, Verdict


class Loop(Rule):
    def __init__(self, output: Output, repetition: Repetition) -> None:
        self._output, self._tokens = output, output.tokens
        self._max_period, self._repeats = int(repetition.max_period), int(repetition.repeats)
        # A heap of (the output length at which a loop could next be complete, its period). Each period is added when
        # the one before it is first checked.
        self._due = [(self._repeats, 1)]
        self._read = 0

    def check(self) -> Verdict | None:
        output, due = self._output, self._due
        read, self._read = self._read, len(self._tokens)
        # A closing plan may repeat itself, as in [0,0,0], but that is not the model looping.
        if output.replaying or output.out_of_time:
            return None
        for end in range(read + 1, self._read + 1):
            while due[0][0] <= end:
                period = due[0][1]
                if not (wait := self._tokens_to_loop(period, end)):
                    return Verdict(Reason.REPETITION)
                heapreplace(due, (end + wait, period))
                if period == len(due) < self._max_period:
                    heappush(due, ((period + 1) * self._repeats, period + 1))
        return None

    def _tokens_to_loop(self, period: int, end: int) -> int:
        """The fewest tokens after the first `end` that would complete a loop of this period."""
        tokens, first = self._tokens, end - period * (self._repeats - 1)
        for index in range(end - 1, first - 1, -1):
            if tokens[index] != tokens[index - period]:
                return index + 1 - first
        return 0

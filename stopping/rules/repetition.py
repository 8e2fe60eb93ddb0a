"""A loop: the last tokens are one block, several times over.

A token that differs from the one a period before it rules that period out until it is no longer among the last tokens.
So each period is looked at only when it is next due, and a token costs a few comparisons for all of them.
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
        # A heap: how many tokens there must be before a loop can end, and its period. Each period brings in the next.
        self._due = [(self._repeats, 1)]
        self._read = 0

    def check(self) -> Verdict | None:
        output, due = self._output, self._due
        read, self._read = self._read, len(self._tokens)
        # A closing plan may repeat itself, as in [0,0,0], and that is no loop of the model's.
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

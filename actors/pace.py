"""How much more one request can do before its time is up, going by its own recent steps.

The next so many seconds are expected to be like the last so many. A stall therefore counts for little while much time
is left, and near the end only the latest steps count. Whatever slows a request shows in its steps: other callers'
prompts, a preemption, a costly mask or a slow reader. Its time in the queue and its own prompt do not.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

# The most that an intervention can record.
PLENTY = 2**32 - 1
# Steps that cover less than this share of the time left say too little about it. Requests that arrive together, for
# one, start slowly, since each waits for the others' prompts.
LEAST_SEEN = 0.25


class Outlook(NamedTuple):
    steps: int
    tokens: int


class Pace:
    def __init__(self) -> None:
        # When each recent step ended, and how many tokens had come by then.
        self._steps: deque[tuple[float, int]] = deque()
        self._tokens = 0

    def after_step(self, now: float, tokens: int, end_at: float) -> Outlook:
        """Note a step that has given so many `tokens`, and say what fits between it and `end_at`."""
        steps, left = self._steps, max(0.0, end_at - now)
        self._tokens += tokens
        steps.append((now, self._tokens))
        while len(steps) > 2 and steps[1][0] <= now - left:
            steps.popleft()
        began, tokens_then = steps[0]
        if now - began <= LEAST_SEEN * left:
            return Outlook(PLENTY, PLENTY)
        share = left / (now - began)
        return Outlook(int(share * (len(steps) - 1)), int(share * (self._tokens - tokens_then)))

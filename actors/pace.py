"""For `land_on_time`: predicts how many more steps and tokens a request will get before its time limit.

The next n seconds are expected to be like the last n. So a stall counts for little while much time is left, and near
the end only the latest steps count. Everything that slows a request shows in its step times: other callers' prefill, a
preemption, a costly mask or a slow reader. Its time in the queue and its own prefill are left out.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

# Stands for no limit. It is the most that the proto's `Intervention.tokens_in_time` can hold.
PLENTY = 2**32 - 1
# No prediction is made until the observed steps span this share of the time left. Early steps mislead: requests that
# arrive together start slowly, since each waits for the others' prefill.
LEAST_SEEN = 0.25


class Outlook(NamedTuple):
    """How much is expected to fit in the time that is left."""

    steps: int
    tokens: int


class Pace:
    def __init__(self) -> None:
        # When each recent step ended, and how many tokens had come by then.
        self._steps: deque[tuple[float, int]] = deque()
        self._tokens = 0

    def after_step(self, now: float, tokens: int, end_at: float) -> Outlook:
        """Record a step that gave `tokens` tokens, and predict what fits between `now` and `end_at`."""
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

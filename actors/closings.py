"""The time to set aside for closing documents whose time is up.

Closing needs no model, but the front end checks each token, and all requests share the front end. Calls that arrive
together with the same limit must close together, so each leaves time for the others too.
"""

from __future__ import annotations

import math
from collections import Counter

# Seconds a token. One takes 30 microseconds alone, and over twice that while the model competes for the cores.
TOKEN_COST = 0.0001
# Closings get in each other's way if they are due in the same stretch of this many seconds, or in the next one.
STRETCH = 0.05
# So that one caller's huge documents cannot take all of another's time.
MOST_FOR_OTHERS = 0.25


class Closings:
    """For the event loop's thread. It counts the tokens of all closing plans, by when they are due."""

    def __init__(self) -> None:
        self._tokens: Counter[int] = Counter()

    def change(self, due: float, before: int, after: int) -> float:
        """Note that a plan has gone from one length to another, and say when to begin it. Its last length is 0."""
        if due == math.inf:
            return due
        tokens, stretch = self._tokens, math.floor(due / STRETCH)
        tokens[stretch] += after - before
        others = tokens[stretch - 1] + tokens[stretch] + tokens[stretch + 1] - after
        if not tokens[stretch]:
            del tokens[stretch]
        return due - TOKEN_COST * after - min(TOKEN_COST * others, MOST_FOR_OTHERS)

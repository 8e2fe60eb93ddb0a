"""The time to set aside for closing documents whose time is up.

Closing needs no model, but the front end checks each token, and all requests share the front end. Calls that arrive
together with the same limit must close together, so each leaves time for the others too.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import trio

# Seconds a token. One takes 30 microseconds alone, and over twice that while the model competes for the cores.
TOKEN_COST = 0.0001
# On a slower or busier host the worst of the latest closings sets the cost, up to this.
MOST_TOKEN_COST, CLOSINGS_REMEMBERED = 0.001, 16
# A closing with fewer tokens than this is mostly a trip to a thread, which the margin before the limit pays for.
LEAST_MEASURED = 64
# Closings get in each other's way if they are due in the same stretch of this many seconds, or in the next one.
STRETCH = 0.05
# So that one caller's huge documents cannot take all of another's time.
MOST_FOR_OTHERS = 0.25


class Closings:
    """For the event loop's thread. It counts the tokens of all closing plans, by when they are due."""

    def __init__(self) -> None:
        self._tokens: Counter[int] = Counter()
        self._costs = deque([TOKEN_COST], maxlen=CLOSINGS_REMEMBERED)

    def change(self, due: float, before: int, after: int) -> float:
        """Note that a plan has gone from one length to another, and say when to begin it. Its last length is 0."""
        if due == math.inf:
            return due
        stretch, cost = math.floor(due / STRETCH), max(self._costs)
        self._tokens[stretch] += after - before
        if not self._tokens[stretch]:
            del self._tokens[stretch]
        return due - cost * after - min(cost * (self._due_around(due) - after), MOST_FOR_OTHERS)

    @contextmanager
    def measuring(self, due: float) -> Iterator[None]:
        """For the block that closes a document."""
        tokens, began = self._due_around(due), trio.current_time()
        yield
        if tokens >= LEAST_MEASURED:
            self._costs.append(min(max((trio.current_time() - began) / tokens, TOKEN_COST), MOST_TOKEN_COST))

    def _due_around(self, due: float) -> int:
        stretch = math.floor(due / STRETCH)
        return sum(self._tokens[near] for near in (stretch - 1, stretch, stretch + 1))

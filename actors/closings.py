"""For `land_on_time`: how long before its time limit a request must start to close its JSON or regex output.

Closing needs no model, but the front end checks each closing token, and all requests share the front end. Calls that
arrive together with the same limit must close together, so each leaves time for the others too.
"""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import trio

# Seconds per closing token. A token takes 30 microseconds, or over twice that while the model competes for the cores.
TOKEN_COST = 0.0001
# On a slower or busier host, the slowest of the recent closings sets the cost, up to this limit.
MOST_TOKEN_COST, CLOSINGS_REMEMBERED = 0.001, 16
# A shorter closing is not measured. Its time is mostly the call to a thread, which the time limit's margin covers.
LEAST_MEASURED = 64
# Due times are put in buckets of this many seconds. Closings compete if they are in the same or adjacent buckets.
STRETCH = 0.05
# The most seconds that a request gives up for others, so that one caller's huge documents cannot take all its time.
MOST_FOR_OTHERS = 0.25


class Closings:
    """Counts the tokens that all requests need for closing, by when they are due. Use it on the event loop only."""

    def __init__(self) -> None:
        self._tokens: Counter[int] = Counter()
        self._costs = deque([TOKEN_COST], maxlen=CLOSINGS_REMEMBERED)

    def change(self, due: float, before: int, after: int) -> float:
        """Record that a request's closing went from `before` to `after` tokens, and return when it must start.

        A request that has ended must make a last call with `after` 0.
        """
        if due == math.inf:
            return due
        stretch, cost = math.floor(due / STRETCH), max(self._costs)
        self._tokens[stretch] += after - before
        if not self._tokens[stretch]:
            del self._tokens[stretch]
        return due - cost * after - min(cost * (self._due_around(due) - after), MOST_FOR_OTHERS)

    @contextmanager
    def measuring(self, due: float) -> Iterator[None]:
        """Time the block that closes a document, to update the cost per token."""
        tokens, began = self._due_around(due), trio.current_time()
        yield
        if tokens >= LEAST_MEASURED:
            self._costs.append(min(max((trio.current_time() - began) / tokens, TOKEN_COST), MOST_TOKEN_COST))

    def _due_around(self, due: float) -> int:
        stretch = math.floor(due / STRETCH)
        return sum(self._tokens[near] for near in (stretch - 1, stretch, stretch + 1))

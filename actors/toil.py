"""A limit on the front end's CPU time for a token.

An ambiguous grammar costs more with every token, without end, and llguidance holds the GIL for a part of that.
"""

from __future__ import annotations

import time

from stopping.errors import invalid

# CPU time, so that a busy machine refuses nothing that an idle one takes. A few slow tokens are usual, as a large
# format warms up.
MOST_SECONDS_A_TOKEN, MOST_SLOW_STEPS = 0.2, 8


class Toil:
    """For one generation. `start` and the next `stop` must be called in one thread."""

    def __init__(self) -> None:
        self._began, self._slow_steps = time.thread_time(), 0

    def start(self) -> None:
        self._began = time.thread_time()

    def stop(self, tokens: int = 1) -> None:
        """Count a step that has judged so many tokens, and start the next. Raises `InvalidRequest`."""
        began, self._began = self._began, time.thread_time()
        self._slow_steps = self._slow_steps + 1 if self._began - began > MOST_SECONDS_A_TOKEN * tokens else 0
        if self._slow_steps >= MOST_SLOW_STEPS:
            raise invalid(
                "format",
                f" or a tool's schema has taken over {MOST_SECONDS_A_TOKEN} s of CPU a token, {MOST_SLOW_STEPS} times "
                "in a row: simplify it, and give a grammar only one way to read each text",
            )

"""Limits on the front end's CPU time for one generation's rules.

An ambiguous grammar costs more with every token, without end, and llguidance holds the GIL for a part of that. A
grammar with thousands of choices at every byte keeps them all, and the time that it takes is the only sign of that
memory: about 4 MB a second.
"""

from __future__ import annotations

import time

from stopping.errors import invalid

# CPU time, so that a busy machine refuses nothing that an idle one takes. A few slow tokens are usual, as a large
# format warms up.
MOST_SECONDS_A_TOKEN, MOST_SLOW_STEPS = 0.2, 8
# For taking a whole output's tokens, the next tokens' masks aside. The usual token takes a tenth of its allowance.
MOST_SECONDS, ALLOWANCE_A_TOKEN = 30.0, 0.0005


class Toil:
    """For one generation. A step is counted in the thread that did `start` it. Raises `InvalidRequest`."""

    def __init__(self) -> None:
        self._began, self._slow_steps, self._left = time.thread_time(), 0, MOST_SECONDS

    def start(self) -> None:
        self._began = time.thread_time()

    def took(self, tokens: int) -> None:
        """The step has taken so many tokens."""
        self._left += ALLOWANCE_A_TOKEN * tokens - (time.thread_time() - self._began)
        if self._left < 0:
            limit = f"{MOST_SECONDS:g} s of CPU, and {ALLOWANCE_A_TOKEN * 1000:g} ms for each token"
            raise invalid("format", f", tools or stop patterns have taken over {limit}: simplify them")

    def stop(self, masks: int = 1) -> None:
        """The step has found so many masks too, and the next one starts."""
        began, self._began = self._began, time.thread_time()
        self._slow_steps = self._slow_steps + 1 if self._began - began > MOST_SECONDS_A_TOKEN * masks else 0
        if self._slow_steps >= MOST_SLOW_STEPS:
            raise invalid(
                "format",
                f" or a tool's schema has taken over {MOST_SECONDS_A_TOKEN} s of CPU a token, {MOST_SLOW_STEPS} times "
                "in a row: simplify it, and give a grammar only one way to read each text",
            )

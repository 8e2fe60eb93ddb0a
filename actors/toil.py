"""Limits on the CPU time that one request's format, tools and stop patterns may take in the front end.

An ambiguous grammar gets slower with every token, without bound, and llguidance holds the GIL for part of that time. A
grammar with thousands of alternatives at every byte also keeps them all in memory. That grows by about 4 MB a second,
and CPU time is the only way to see it.
"""

from __future__ import annotations

import time

from stopping.errors import invalid

# The limits are on CPU time, so that a busy machine refuses nothing that an idle one accepts. A few slow tokens are
# normal while a large format warms up.
MOST_SECONDS_A_TOKEN, MOST_SLOW_STEPS = 0.2, 8
# The limit for consuming a whole output's tokens, not counting masks: a fixed part, and a part for each token. A
# typical token takes a tenth of its allowance.
MOST_SECONDS, ALLOWANCE_A_TOKEN = 30.0, 0.0005


class Toil:
    """One generation's CPU time. Call `start`, `took` and `stop` for each step, from the same thread.

    `took` and `stop` raise `InvalidRequest` past a limit.
    """

    def __init__(self) -> None:
        self._began, self._slow_steps, self._left = time.thread_time(), 0, MOST_SECONDS

    def start(self) -> None:
        self._began = time.thread_time()

    def took(self, tokens: int) -> None:
        """Charge the time since `start` to consuming `tokens` tokens."""
        self._left += ALLOWANCE_A_TOKEN * tokens - (time.thread_time() - self._began)
        if self._left < 0:
            limit = f"{MOST_SECONDS:g} s of CPU, and {ALLOWANCE_A_TOKEN * 1000:g} ms for each token"
            raise invalid("format", f", tools or stop patterns have taken over {limit}: simplify them")

    def stop(self, masks: int = 1) -> None:
        """End a step that computed `masks` masks, and start timing the next."""
        began, self._began = self._began, time.thread_time()
        self._slow_steps = self._slow_steps + 1 if self._began - began > MOST_SECONDS_A_TOKEN * masks else 0
        if self._slow_steps >= MOST_SLOW_STEPS:
            raise invalid(
                "format",
                f" or a tool's schema has taken over {MOST_SECONDS_A_TOKEN} s of CPU a token, {MOST_SLOW_STEPS} times "
                "in a row: simplify it, and give a grammar only one way to read each text",
            )

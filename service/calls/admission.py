"""Bounded admission. A call that would only wait too long is refused at once, with a hint of when to come back."""

from __future__ import annotations

import time
from collections.abc import Hashable

from service.errors import CallError, Status

LEAST_HINT, MOST_HINT = 0.1, 5.0


class Admission:
    def __init__(self, max_requests: int, max_waiting_tokens: int) -> None:
        self._max_requests, self._max_waiting_tokens = max_requests, max_waiting_tokens
        # Calls that have no token yet, oldest first: the size of each prompt, and since when.
        self._waiting: dict[Hashable, tuple[int, float]] = {}
        self.waiting_tokens = 0

    def check_calls(self, open_calls: int, more: int) -> None:
        if open_calls + more > self._max_requests:
            self._refuse(f"{open_calls} calls are open, and the limit is {self._max_requests}")

    def check_tokens(self) -> None:
        """A prompt's own length is no part of this, or short prompts would take every gap from long ones."""
        if self.waiting_tokens >= self._max_waiting_tokens:
            self._refuse(
                f"{self.waiting_tokens} prompt tokens are waiting, and the limit is {self._max_waiting_tokens}"
            )

    def enqueue(self, call: Hashable, tokens: int) -> None:
        self._waiting[call] = (tokens, time.monotonic())
        self.waiting_tokens += tokens

    def dequeue(self, call: Hashable) -> None:
        self.waiting_tokens -= self._waiting.pop(call, (0, 0))[0]

    def _refuse(self, cause: str) -> None:
        # The longer the queue takes, the less use there is in asking again soon.
        waited = next((time.monotonic() - since for _, since in self._waiting.values()), 0.0)
        hint = min(max(waited / 4, LEAST_HINT), MOST_HINT)
        raise CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {cause}: retry in {hint:.1f} s", hint)

"""Bounded admission. A call that would only wait too long is refused at once, with a hint of when to come back."""

from __future__ import annotations

import time

from actors.link import Link
from service.calls.call import Call
from service.errors import CallError, Status
from service.settings import Settings

LEAST_HINT, MOST_HINT = 0.1, 5.0


class Admission:
    def __init__(self, settings: Settings, link: Link) -> None:
        self._max_requests, self._max_waiting_tokens = settings.max_requests, settings.max_waiting_tokens
        self._open: set[Call] = set()
        # Calls that have no token yet, oldest first: the size of each prompt, and since when.
        self._waiting: dict[Call, tuple[int, float]] = {}
        self.waiting_tokens = 0

    def check(self, caller: str, calls: int = 1) -> None:
        """Raises `CallError` if a new request with so many calls would be refused now, whatever it asked for."""
        self._check_calls(calls)
        self._check_tokens()

    def enter(self, call: Call) -> None:
        """Count a call as open until it does `leave`, or raise `CallError`."""
        self._check_calls(1)
        self._open.add(call)

    def leave(self, call: Call) -> None:
        self.dequeue(call)
        self._open.discard(call)

    def _check_calls(self, more: int) -> None:
        if (open_calls := len(self._open)) + more > self._max_requests:
            self._refuse(f"{open_calls} calls are open, and the limit is {self._max_requests}")

    def _check_tokens(self) -> None:
        """A prompt's own length is no part of this, or short prompts would take every gap from long ones."""
        if self.waiting_tokens >= self._max_waiting_tokens:
            self._refuse(
                f"{self.waiting_tokens} prompt tokens are waiting, and the limit is {self._max_waiting_tokens}"
            )

    def enqueue(self, call: Call, tokens: int, budget: int | None, admitted: bool) -> None:
        """Queue a call whose size is now known, or raise `CallError`. `budget` is the `max_tokens` that it asks for.

        One that is `admitted` is a later choice of a request whose first has been queued, and is not refused.
        """
        if not admitted:
            self._check_tokens()
        self._waiting[call] = (tokens, time.monotonic())
        self.waiting_tokens += tokens

    def dequeue(self, call: Call) -> None:
        """The call has its first token."""
        self.waiting_tokens -= self._waiting.pop(call, (0, 0))[0]

    def _refuse(self, cause: str) -> None:
        # The longer the queue takes, the less use there is in asking again soon.
        waited = next((time.monotonic() - since for _, since in self._waiting.values()), 0.0)
        hint = min(max(waited / 4, LEAST_HINT), MOST_HINT)
        raise CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {cause}: retry in {hint:.1f} s", hint)

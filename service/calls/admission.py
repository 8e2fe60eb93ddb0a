"""Admission control: a call that would wait too long is refused at once, with a hint of when to retry.

- `--max-requests` is never exceeded. At that limit, a caller with less than an equal share still gets in. It evicts the
  newest call without a first token from the caller who has the most calls.
- `--max-waiting-tokens` refuses only a caller who holds at least an equal share of those tokens, unless many callers
  each hold a lot.
- `--max-wait` uses the prediction of `Waits`, and is checked only when a call arrives.
- The choices of one request queue one at a time, so only the next of them counts as waiting.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable

from actors.link import Link
from service.calls.call import Call
from service.calls.tickets import Ticket
from service.calls.waits import Waits
from service.errors import CallError, Status
from service.settings import Settings

LEAST_HINT, MOST_HINT = 0.1, 5.0
# Without authentication, one client can use many caller names. So new callers are refused too once this many callers
# each hold a quarter of `--max-waiting-tokens`.
MOST_FULL_CALLERS = 8


class Admission:
    """Tracks the open calls. Each goes through `enter`, `enqueue`, `dequeue` and `leave`, and may leave early."""

    def __init__(self, settings: Settings, link: Link, clock: Callable[[], float] = time.monotonic) -> None:
        self._max_requests, self._clock = settings.max_requests, clock
        self._open: dict[Call, Ticket | None] = {}
        self._open_by_caller: Counter[str] = Counter()
        # Each caller's open calls that have no token yet, oldest first.
        self._unstarted: dict[str, dict[Call, None]] = {}
        # The queue, oldest first. Of each group's unstarted choices, only the first is in it.
        self._waiting: dict[Ticket, None] = {}
        self._groups: dict[int, dict[Ticket, None]] = {}
        self.waiting_tokens = 0
        self._tokens_by_caller: Counter[str] = Counter()
        self._max_waiting_tokens, self._crowd = settings.max_waiting_tokens, 0
        self._waits = Waits(settings.max_wait, link, self._waiting, clock) if settings.max_wait else None

    def check(self, caller: str, calls: int = 1) -> None:
        """Raises `CallError` if a new request with this many calls would be refused now, however short its prompt."""
        self._check_calls(caller, calls)
        self._check_tokens(caller)

    def enter(self, call: Call) -> None:
        """Count a call as open until `leave`, or raise `CallError`. This may evict another call to make room."""
        caller = call.standing.caller
        self._check_calls(caller, 1)
        # An early check, to save tokenizing. A request with several choices is checked once, in `enqueue`.
        if self._waits and not call.standing.group:
            self._check_wait(self._waits.least(call.standing), self._waits.limit)
        if len(self._open) >= self._max_requests:
            self._push_out(max(self._unstarted, key=self._open_by_caller.__getitem__))
        self._open[call] = None
        self._open_by_caller[caller] += 1
        self._unstarted.setdefault(caller, {})[call] = None

    def enqueue(self, call: Call, tokens: int, budget: int | None, admitted: bool) -> None:
        """Queue a call whose prompt length is now known, or raise `CallError`. `budget` is its `max_tokens`.

        `admitted` marks a later choice of a request whose first choice is queued. Such a call is never refused.
        """
        if call not in self._open:
            raise call.error or self._full("this call is no longer open")
        ticket, group = Ticket(call, tokens, budget, self._clock()), call.standing.group
        if not admitted:
            self._check_tokens(call.standing.caller)
        if self._waits:
            if not admitted:
                self._check_wait(self._waits.predict(ticket), self._waits.limit)
            self._waits.queued(ticket)
        self._open[call] = ticket
        if group:
            self._groups.setdefault(group, {})[ticket] = None
        if not group or len(self._groups[group]) == 1:
            self._join(ticket)

    def dequeue(self, call: Call) -> None:
        """Take a call out of the queue, as its prefill is done."""
        if self._stop_waiting(call) and self._waits and (ticket := self._open[call]):
            self._waits.started(ticket)

    def leave(self, call: Call) -> None:
        """Forget a call that has ended. May be repeated."""
        if call not in self._open:
            return
        self._stop_waiting(call)
        _add(self._open_by_caller, call.standing.caller, -1)
        if (ticket := self._open.pop(call)) and self._waits:
            self._waits.left(ticket)

    def _join(self, ticket: Ticket) -> None:
        ticket.since, self._waiting[ticket] = self._clock(), None
        self._count_tokens(ticket.call.standing.caller, ticket.tokens)

    def _stop_waiting(self, call: Call) -> bool:
        """Returns whether the call was still waiting for its first token."""
        caller, _, group = call.standing
        if call not in self._unstarted.get(caller, ()):
            return False
        del self._unstarted[caller][call]
        if not self._unstarted[caller]:
            del self._unstarted[caller]
        if ticket := self._open[call]:
            if was_next := ticket in self._waiting:
                del self._waiting[ticket]
                self._count_tokens(caller, -ticket.tokens)
            if group:
                del self._groups[group][ticket]
                if not self._groups[group]:
                    del self._groups[group]
                elif was_next:
                    self._join(next(iter(self._groups[group])))
        return True

    def _count_tokens(self, caller: str, tokens: int) -> None:
        # A caller adds at most a quarter of the limit to `_crowd`, so one caller alone cannot lock new ones out.
        place, before = math.ceil(self._max_waiting_tokens / 4), self._tokens_by_caller[caller]
        self._crowd += min(before + tokens, place) - min(before, place)
        self.waiting_tokens += tokens
        _add(self._tokens_by_caller, caller, tokens)

    def _check_calls(self, caller: str, more: int) -> None:
        if (missing := len(self._open) + more - self._max_requests) <= 0:
            return
        held = self._open_by_caller
        share = self._max_requests // (len(held) + (caller not in held))
        above_share = (min(len(calls), max(0, held[other] - share)) for other, calls in self._unstarted.items())
        if held[caller] + more > share or sum(above_share) < missing:
            raise self._full(f"{len(self._open)} calls are open, and the limit is {self._max_requests}")

    def _push_out(self, caller: str) -> None:
        call = next(reversed(self._unstarted[caller]))
        held = f"this caller had {self._open_by_caller[caller]} of the {self._max_requests} calls that may be open"
        error = self._full(f"{held}, and another needed one")
        self.leave(call)
        call.fail(error)

    def _check_tokens(self, caller: str) -> None:
        """The new prompt's length is ignored, or short prompts would take every gap and starve long ones."""
        limit, held = self._max_waiting_tokens, self._tokens_by_caller
        has_its_share = held[caller] >= limit / (len(held) + (caller not in held))
        if self.waiting_tokens >= limit and (has_its_share or self._crowd >= MOST_FULL_CALLERS * math.ceil(limit / 4)):
            raise self._full(f"{self.waiting_tokens} prompt tokens are waiting, and the limit is {limit}")

    def _check_wait(self, wait: float, limit: float) -> None:
        if wait > limit:
            raise _refusal(f"the first token would take about {wait:.1f} s, and the limit is {limit:g} s", wait - limit)

    def _full(self, cause: str) -> CallError:
        # The longer the queue takes, the less use there is in asking again soon.
        return _refusal(cause, next((self._clock() - ticket.since for ticket in self._waiting), 0.0) / 4)


def _refusal(cause: str, hint: float) -> CallError:
    hint = min(max(hint, LEAST_HINT), MOST_HINT)
    return CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {cause}: retry in {hint:.1f} s", hint)


def _add(counts: Counter[str], caller: str, amount: int) -> None:
    counts[caller] += amount
    if not counts[caller]:
        del counts[caller]

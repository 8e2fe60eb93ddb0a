"""`--max-wait`: predicts a call's time to first token with a `Forecast`, and corrects it from the real waits."""

from __future__ import annotations

import itertools
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass

from actors.link import Link
from actors.messages import Limits, Step
from engine.interface import Standing
from service.calls.forecast import Forecast, Present, Work
from service.calls.history import AnswerLengths, StepTimes
from service.calls.tickets import Ticket

# A forecast is reused for this many seconds, unless this share of the calls has changed. So refusing a flood of calls
# costs one forecast, not one each.
FRESH_SECONDS, MOST_CHANGE = 0.1, 1 / 16
# Each caller and priority gets its own forecast, until the cached forecasts cover this many calls in all.
MOST_PLAYED = 2048
CALLERS_REMEMBERED, CALLS_REMEMBERED, ANSWERS_REMEMBERED, ARRIVALS_REMEMBERED = 1024, 8, 256, 1024
MOST_LATENESS = 3
# Multiples of this are spread evenly modulo 1. As quantiles, they give guessed lengths the spread of real ones, without
# randomness.
GOLDEN = 0.6180339887
_NEWCOMER: tuple[str | None, int] = (None, 0)


@dataclass(slots=True)
class _Habits:
    """One caller's recent calls."""

    # Exponentially decaying sums.
    prompt_tokens: float = 0
    cached_tokens: float = 0
    # The ratio of real waits to predicted ones. A forecast cannot know of later calls that will go first.
    lateness: float = 1
    # How many of its calls are queued or running.
    calls: int = 0

    @property
    def cached_share(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0


@dataclass(slots=True)
class _Kept:
    forecast: Forecast
    # The count of changes beyond which it is stale.
    good_until: float


class Waits:
    def __init__(self, limit: float, link: Link, waiting: Collection[Ticket], clock: Callable[[], float]) -> None:
        """`waiting` is the queue, which its owner keeps up to date."""
        self.limit, self._link, self._waiting, self._clock = limit, link, waiting, clock
        self._running: dict[Ticket, None] = {}
        # Placeholders, until the batcher's first reports arrive just after start-up.
        self._limits, self._step = Limits(sys.maxsize, 0, 256, sys.maxsize), Step(0, 0, 0)
        self._times, self._lengths = StepTimes(), AnswerLengths((), ())
        # Each recent answer's length, and whether it hit `max_tokens`.
        self._answers: deque[tuple[int, bool]] = deque(maxlen=ANSWERS_REMEMBERED)
        self._habits: OrderedDict[str, _Habits] = OrderedDict()
        # When each of the latest calls was queued, with its standing, its tokens and its budget.
        self._arrivals: deque[tuple[float, Standing, int, int | None]] = deque(maxlen=ARRIVALS_REMEMBERED)
        self._kept: dict[tuple[str | None, int], _Kept] = {}
        self._kept_since, self._changes = 0.0, 0
        # The share of running calls' prompt tokens that takes no room, because their cache blocks are shared.
        self._shared = 0.0
        link.measure(self._hear)

    def least(self, standing: Standing) -> float:
        """The predicted wait for a call with a prompt of one token: a lower bound, known before tokenizing."""
        return self._try(standing, self._forecast(standing).forecast.branch(), 1, None)

    def predict(self, ticket: Ticket) -> float:
        """The predicted wait for a call. If it is within the limit, the call is recorded, and must then be queued."""
        kept = self._forecast(ticket.call.standing)
        forecast = kept.forecast.branch()
        if (wait := self._try(ticket.call.standing, forecast, ticket.tokens, ticket.budget)) <= self.limit:
            ticket.predicted, kept.forecast = forecast.seconds, forecast
            self._arrivals.append((self._clock(), ticket.call.standing, ticket.tokens, ticket.budget))
        return wait

    def queued(self, ticket: Ticket) -> None:
        caller = ticket.call.standing.caller
        self._habits.setdefault(caller, _Habits()).calls += 1
        self._habits.move_to_end(caller)
        self._changes += 1

    def started(self, ticket: Ticket) -> None:
        ticket.lease = self._link.lease_of(ticket.call.handle)
        self._running[ticket] = None
        # A later choice finds its prompt in the cache, which says nothing of the caller's next request.
        if ticket.lease is None or ticket.predicted is None:
            return
        habits = self._habits[ticket.call.standing.caller]
        habits.prompt_tokens += ticket.tokens - habits.prompt_tokens / CALLS_REMEMBERED
        habits.cached_tokens += ticket.lease.cached - habits.cached_tokens / CALLS_REMEMBERED
        # Short waits are mostly noise.
        waited, predicted = (max(wait, self.limit / 2) for wait in (self._clock() - ticket.since, ticket.predicted))
        lateness = habits.lateness + (waited / predicted - habits.lateness) / CALLS_REMEMBERED
        habits.lateness = min(max(lateness, 1), MOST_LATENESS)

    def left(self, ticket: Ticket) -> None:
        self._changes += 1
        self._running.pop(ticket, None)
        if ticket.lease:
            length = ticket.lease.position - ticket.tokens
            self._answers.append((length, ticket.budget is not None and length >= ticket.budget))
        habits = self._habits[ticket.call.standing.caller]
        habits.calls -= 1
        if not habits.calls:
            habits.lateness = 1
            if len(self._habits) > CALLERS_REMEMBERED:
                del self._habits[next(caller for caller, other in self._habits.items() if not other.calls)]

    def _hear(self, news: Limits | Step) -> None:
        if isinstance(news, Limits):
            self._limits = news
        else:
            self._step = news
            self._times.add(news.tokens, news.seconds)

    def _try(self, standing: Standing, forecast: Forecast, tokens: int, budget: int | None) -> float:
        began = forecast.start(self._unstarted(standing.caller, tokens, budget, self._changes * GOLDEN % 1))
        lateness = habits.lateness if (habits := self._habits.get(standing.caller)) else 1
        # A call's own prompt counts for at most half, or one that takes longer than the limit could never be served.
        return began * lateness + min(forecast.seconds - began, self.limit / 2)

    def _forecast(self, standing: Standing) -> _Kept:
        if (now := self._clock()) > self._kept_since + FRESH_SECONDS:
            self._kept, self._kept_since = {}, now
        # Callers with no queued or running call all share one forecast.
        key = (standing.caller, standing.priority) if self._is_here(standing.caller) else _NEWCOMER
        calls = len(self._waiting) + len(self._running)
        if key not in self._kept and len(self._kept) * calls > MOST_PLAYED:
            key = next((other for other in self._kept if other[0] == key[0]), _NEWCOMER)
            standing = Standing(key[0] or "", key[1])
        if (kept := self._kept.get(key)) is None or self._changes > kept.good_until:
            kept = self._kept[key] = _Kept(self._play(standing, now), self._changes + MOST_CHANGE * calls)
        return kept

    def _is_here(self, caller: str) -> bool:
        return caller in self._habits and self._habits[caller].calls > 0

    def _play(self, standing: Standing, now: float) -> Forecast:
        """Simulate up to the point where a new call with this `standing` would be next among its caller's."""
        quantiles = (index * GOLDEN % 1 for index in itertools.count(1))
        # A call whose reader has stalled gives up its seat and its blocks to anyone.
        leased = [(t, t.lease) for t in self._running if t.lease and not t.lease.paused]
        self._shared = min(1, self._step.shared_tokens / max(1, sum(ticket.tokens for ticket, _ in leased)))
        produced = {ticket: lease.position - ticket.tokens for ticket, lease in leased}
        self._lengths = AnswerLengths(
            (length for length, spent in self._answers if not spent),
            (*(length for length, spent in self._answers if spent), *produced.values()),
        )
        running = [self._started(ticket, length, next(quantiles)) for ticket, length in produced.items()]
        own, others, place = [], [], standing.place(now)
        for ticket in sorted(self._waiting, key=_place):
            caller, lease = ticket.call.standing.caller, self._link.lease_of(ticket.call.handle)
            work = self._unstarted(caller, ticket.tokens, ticket.budget, next(quantiles))
            if lease and lease.computed:
                work = work._replace(prefill=max(1, ticket.tokens - lease.computed))
            if caller != standing.caller:
                others.append(work)
            elif _place(ticket) <= place:
                own.append(work)
        # Callers who are still here are expected to send again what they have just sent.
        expected = [
            (again - now, self._unstarted(sent.caller, tokens, budget, next(quantiles)))
            for arrived, sent, tokens, budget in self._arrivals
            if (again := arrived + self.limit) > now
            and (sent.caller != standing.caller or sent.place(again) < place)
            and self._is_here(sent.caller)
        ]
        present = Present(self._limits, self._times, self._step, running, others, expected)
        forecast = Forecast(present, standing.caller, self.limit)
        for work in own:
            forecast.start(work)
        return forecast

    def _started(self, ticket: Ticket, produced: int, quantile: float) -> Work:
        to_come = self._lengths.guess(produced, ticket.budget, quantile) - produced
        return Work(ticket.call.standing.caller, 0, ticket.tokens * (1 - self._shared) + produced, produced, to_come)

    def _unstarted(self, caller: str, tokens: int, budget: int | None, quantile: float) -> Work:
        """A waiting call's work. Only the batcher knows the prefix cache, so this uses the caller's recent hit rate."""
        cached = habits.cached_share if (habits := self._habits.get(caller)) else 0
        held = tokens * (1 - min(cached, self._shared))
        return Work(caller, tokens * (1 - cached), held, 0, self._lengths.guess(0, budget, quantile))


def _place(ticket: Ticket) -> float:
    return ticket.call.standing.place(ticket.since)

"""The real admission, link, engine and scheduler under made-up traffic, with steps timed on a virtual clock."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass

import trio

from actors.batcher import _Credit, report_step
from actors.link import Link
from actors.messages import Limits, Measure, Step
from engine.backend import BLOCK
from engine.choosing import SamplingResult
from engine.core import Engine
from engine.interface import Constraint, Sampling, Scoring, Standing
from engine.scheduler import Scheduler
from service.calls.admission import Admission
from service.errors import CallError
from service.settings import Settings

# About SmolLM2-135M on two cores, in seconds: a step, a token in it, and a token that is sampled.
FIXED, EACH_TOKEN, EACH_SAMPLED = 0.02, 0.0007, 0.0004
STEP_TOKENS = 256


@dataclass(eq=False)
class Visit:
    """A call, as far as admission and the link can tell."""

    standing: Standing
    arrived: float = 0.0
    prompt: int = 128
    answer: int = 128
    budget: int | None = None
    # So many of its prompt's first tokens are the same in all calls.
    prefix: int = 0
    error: CallError | None = None
    wait: float | None = None
    ended: float | None = None

    @property
    def handle(self):
        return self

    def try_tell(self, sampled):
        self.tell(self)

    def fail(self, error):
        self.error = error


class _Model:
    vocabulary_size = 10_000

    def choose(self, chunks, tasks):
        self.sampled = sum(chunk.wanted for chunk in chunks)
        return [SamplingResult([0], [False], [], [])] * len(chunks)


class Traffic:
    def __init__(self, max_wait, seed=0, cache_tokens=16_384, seats=256, slowness=1, **settings):
        self.now, self.rng, self.slowness, self.visits = 0.0, random.Random(seed), slowness, []
        self._arrivals, self._numbers, self._link, self._model = [], itertools.count(1), Link(), _Model()
        self.admission = Admission(Settings(model="", max_wait=max_wait, **settings), self._link, lambda: self.now)
        scheduler = Scheduler(cache_tokens // BLOCK, STEP_TOKENS, seats, clock=lambda: self.now)
        self.engine = Engine(self._model, scheduler, cache_tokens)
        self._credit = _Credit(self.engine)
        rehearsal = [Step(tokens, self._seconds(tokens, 1), 128) for tokens in (STEP_TOKENS, 1)]
        self._link._deliver([Limits(cache_tokens, BLOCK, STEP_TOKENS, seats), *rehearsal])

    def send(self, count, rate=math.inf, caller="a", priority=0, after=0, answer=128, **fields):
        """So many calls, at an even rate. `answer` may be a function of a random generator."""
        visits = []
        for index in range(count):
            length = answer(self.rng) if callable(answer) else answer
            visit = Visit(Standing(caller, priority), self.now + after + index / rate, answer=length, **fields)
            heapq.heappush(self._arrivals, (visit.arrived, next(self._numbers), visit))
            visits.append(visit)
        self.visits += visits
        return visits

    def run(self, seconds=math.inf):
        """For that long, or until all calls have ended."""
        trio.run(self._run, self.now + seconds)

    async def _run(self, until):
        while self.now < until:
            for message in self._link._take_frame():
                if not isinstance(message, Measure):
                    self._credit.apply(message)
            if (results := self.engine.step()) is not None:
                self._credit.spend(results)
                step = report_step(self.engine, self._seconds(self.engine.last_tokens, self._model.sampled))
                self._pass_time(self.now + step.seconds)
                self._link._deliver([*results, step])
            elif self._arrivals:
                self._pass_time(min(self._arrivals[0][0], until))
            else:
                return

    def tokens_served(self):
        """Of prompts and answers, once each however often they were computed."""
        started = [visit for visit in self.visits if visit.wait]
        return sum(v.prompt + v.answer if v.ended else self._link.lease_of(v).position for v in started)

    def end(self, visit):
        visit.ended = self.now
        self._link.lease_of(visit).release()
        self.admission.leave(visit)

    def _seconds(self, tokens, sampled):
        return (FIXED + EACH_TOKEN * tokens + EACH_SAMPLED * sampled) * self.slowness * self.rng.lognormvariate(0, 0.15)

    def _pass_time(self, until):
        while self._arrivals and self._arrivals[0][0] <= until:
            arrived, number, visit = heapq.heappop(self._arrivals)
            self.now = max(self.now, arrived)
            self._arrive(visit, number)
        self.now = until

    def _arrive(self, visit, number):
        try:
            self.admission.check(visit.standing.caller)
            self.admission.enter(visit)
            self.admission.enqueue(visit, visit.prompt, visit.budget, admitted=False)
        except CallError as error:
            visit.error = error
            self.admission.leave(visit)
            return
        tokens, visit.tell = (0,) * visit.prefix + (number,) * (visit.prompt - visit.prefix), self._advance
        lease = self._link.lease(visit, tokens, visit.prompt, Sampling(), Scoring(), standing=visit.standing)
        lease.grant((), (), (Constraint(),))

    def _advance(self, visit):
        lease = self._link.lease_of(visit)
        lease.keep(1)
        if visit.wait is None:
            visit.wait = self.now - visit.arrived
            self.admission.dequeue(visit)
        if lease.position == visit.prompt + visit.answer:
            self.end(visit)
        else:
            lease.extend()


def accepted(visits):
    return [visit for visit in visits if not visit.error]


def wait_at(share, visits):
    waits = sorted(visit.wait for visit in accepted(visits))
    return waits[math.ceil(share * len(waits)) - 1]

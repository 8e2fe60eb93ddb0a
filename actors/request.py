"""The request actor, one for each call. It owns the call's `Generation`, and gives the batcher credit step by step."""

from __future__ import annotations

import math
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, assert_never

import trio

from actors.closings import Closings
from actors.drafter import Drafter
from actors.errands import run_errand
from actors.link import Lease
from actors.pace import PLENTY, Outlook, Pace
from actors.planner import Finished, NewGrant, SameGrant, StepPlan, StepPlanner
from actors.runtime import Inbox, Reply
from actors.toil import Toil
from engine.interface import Failed, Sampled, Scoring
from stopping import Constraint, Generation, Progress, Reason, Steer

# Enough for two Sampled and one message of each other kind, which is the most that can be pending.
INBOX_CAPACITY = 8


@dataclass(frozen=True, slots=True)
class Steering:
    """A steer. The sender waits for `done`, so further steers queue in the transport and cannot fill the inbox."""

    steer: Steer
    done: Reply[None]


@dataclass(frozen=True, slots=True)
class End:
    """Finish now, for a cause outside the rules: a cancel or a shutdown."""

    reason: Reason


@dataclass(frozen=True, slots=True)
class Drained:
    """The reader has caught up."""


RequestMessage = Sampled | Failed | Steering | End | Drained


class ModelFault(Exception):
    """The engine could not continue this request. The message is safe to show to the caller."""


class Outlet(Protocol):
    """Where a request's output goes. The server's is `service.calls.call.Call`."""

    def put(self, progress: Progress, sampled: Sampled | None = None) -> None:
        """Take new output, without blocking. `sampled` is the step's result, with any tokens that were rejected."""

    def steered(self, steer: Steer) -> None:
        """Record, for a replay, that this steer takes effect after the tokens that have been put so far."""

    def hurried(self, tokens: int) -> None:
        """Record, for a replay, that `Generation.time_allows(tokens)` was called after the tokens put so far."""

    def backed_up(self) -> bool:
        """Whether the reader is too far behind. After True, the actor must get `Drained` when it catches up."""


@dataclass(frozen=True, slots=True)
class RequestConfig:
    scoring: Scoring
    # Whether a token's rules can take long enough to belong in a thread.
    slow: bool = False
    # Times on Trio's clock. After `end_from`, the next token is the last. At `end_at`, the request ends without waiting
    # for that token. With `land_on_time`, the output lands by `end_at`.
    end_from: float = math.inf
    end_at: float = math.inf
    # Whether to give credit for a second token before the first is read, where the rules allow it.
    runs_ahead: bool = False
    # How many tokens a step can hold at little more than the cost of one. Drafts use those that are spare.
    cheap_rows: int = 0
    # Whether the caller reads the text as it comes.
    streamed: bool = True
    # Shared by all of a server's requests.
    closings: Closings = field(default_factory=Closings)


async def run_request(
    inbox: Inbox[RequestMessage],
    generation: Generation,
    lease: Lease,
    out: Outlet,
    config: RequestConfig,
    drafter: Drafter | None = None,
) -> None:
    """Own one generation to its end. However that comes, cancellation included, the lease is released.

    Returns once `out` has the `Finish`. Raises `InvalidRequest` for a bad steer, and `ModelFault`.
    """
    with closing(_RequestState(generation, lease, out, config, drafter)) as state:
        with lease, state.time_limit:
            await state.begin()
            if state.finished:
                return
            async for message in inbox:
                match message:
                    case Sampled():
                        await state.advance(message)
                    case Drained():
                        state.unpause()
                    case Steering(steer, done):
                        await state.steer(steer)
                        done.send(None)
                    case End(reason):
                        state.end(reason)
                    case Failed(_, cause):
                        raise ModelFault(cause)
                    case _:
                        assert_never(message)
                if state.finished:
                    return
        if state.time_limit.cancelled_caught:
            await state.run_out()


class _RequestState:
    def __init__(
        self, generation: Generation, lease: Lease, out: Outlet, config: RequestConfig, drafter: Drafter | None
    ) -> None:
        self._generation, self._lease, self._out, self._config = generation, lease, out, config
        toil = Toil() if config.slow else None
        self._planner = StepPlanner(generation, drafter, config.scoring.output, config.streamed, toil)
        self.time_limit = trio.move_on_at(config.end_at)
        self._pace = Pace() if generation.lands_on_time else None
        # How many closing tokens this request has registered in `Closings`.
        self._closing = 0
        self.finished = False
        # The grant that waits while the reader is too far behind.
        self._withheld: NewGrant | SameGrant | None = None
        # The last grant's first constraint, and whether it stays valid for more than one token.
        self._constraint: Constraint | int | None = None
        self._steady = False
        # When running ahead: the rules changed course while a token was in flight. That token is dropped when it
        # arrives, and this grant is sent then.
        self._correction: NewGrant | None = None

    async def begin(self) -> None:
        if self._config.scoring.prompt:
            # The prompt's scores are due even if the generation ends before its first token.
            self._lease.score_prompt()
        else:
            await self.advance(None)

    async def advance(self, message: Sampled | None) -> None:
        """Pass on a step's output, and then end, pause, or give credit for the next step."""
        config, lease, out = self._config, self._lease, self._out
        if correction := self._correction:
            self._correction = None
            lease.keep(0)
            self._give_credit(correction)
            return
        spare_rows = config.cheap_rows and config.cheap_rows // lease.running - 1
        outlook = self._outlook(self._pace, message) if self._pace else None
        if config.slow:
            plan = await run_errand(partial(self._planner.plan, message, spare_rows, self._steady, outlook))
        else:
            plan = self._planner.plan(message, spare_rows, self._steady, outlook)
        if outlook:
            self.time_limit.deadline = config.closings.change(config.end_at, self._closing, self._planner.closing)
            self._closing = self._planner.closing
        if message is not None:
            lease.keep(len(plan.sampled.tokens))
        self._pass_on(plan, message)

        if isinstance(plan.next, Finished):
            self.finished = True
        elif config.end_from < math.inf and trio.current_time() >= config.end_from:
            self.end(Reason.TIME)
        elif lease.credit and isinstance(plan.next, NewGrant) and self._changes_course(plan.next):
            self._correction = plan.next
        elif out.backed_up():
            self._withheld = plan.next
            lease.pause()
        else:
            self._give_credit(plan.next)

    def unpause(self) -> None:
        if self._withheld is not None:
            self._give_credit(self._withheld)

    async def steer(self, steer: Steer) -> None:
        # In a thread, since adding stops sometimes rebuilds their automaton, which can take milliseconds.
        progress = await trio.to_thread.run_sync(self._generation.steer, steer)
        self._out.steered(steer)
        self._out.put(progress)
        self.finished = progress.finish is not None

    def end(self, reason: Reason) -> None:
        self._out.put(self._generation.end(reason))
        self.finished = True

    async def run_out(self) -> None:
        """End because the time is up. The lease is gone, so the step in flight is not waited for."""
        if not self._generation.lands_on_time:
            self.end(Reason.TIME)
        elif self._config.slow:
            with self._config.closings.measuring(self._config.end_at):
                self._pass_on(await run_errand(self._planner.run_out))
        else:
            self._pass_on(self._planner.run_out())

    def close(self) -> None:
        self._config.closings.change(self._config.end_at, self._closing, 0)

    def _outlook(self, pace: Pace, message: Sampled | None) -> Outlook:
        if message is None:
            return Outlook(PLENTY, PLENTY)
        return pace.after_step(trio.current_time(), len(message.tokens), self.time_limit.deadline)

    def _pass_on(self, plan: StepPlan, message: Sampled | None = None) -> None:
        self._out.put(plan.sampled, message)
        if plan.hurried is not None:
            self._out.hurried(plan.hurried)
        for progress in plan.forced:
            self._out.put(progress)

    def _changes_course(self, grant: NewGrant) -> bool:
        """Whether `grant` invalidates a token in flight. That happens if a reasoning trace has just closed."""
        return bool(grant.forced) or grant.constraints[0] != self._constraint

    def _give_credit(self, grant: NewGrant | SameGrant) -> None:
        lease, generation, self._withheld = self._lease, self._generation, None
        # A request that runs ahead already has credit for this step.
        if not lease.credit and isinstance(grant, NewGrant):
            lease.grant(*grant)
            self._constraint, self._steady = grant.constraints[0], generation.free_run() > 1
        elif not lease.credit:
            lease.extend()
        if self._config.runs_ahead and lease.credit == 1 and generation.free_run() > 1:
            has_draft = isinstance(grant, NewGrant) and grant.draft
            if not has_draft:
                lease.extend()

"""The request actor: one a call. It owns the call's `Generation`, and gives the batcher credit token by token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol, assert_never

import trio

from actors.drafter import Drafter
from actors.errands import run_errand
from actors.link import Lease
from actors.planner import Finished, NewGrant, SameGrant, StepPlanner
from actors.runtime import Inbox, Reply
from engine.interface import Failed, Sampled, Scoring
from stopping import Generation, Progress, Reason, Steer

# At most two Sampled, and one message of each other kind, are ever on their way.
INBOX_CAPACITY = 8


@dataclass(frozen=True, slots=True)
class Steering:
    """Asked, not told, so that a caller's messages wait in the transport and never fill the inbox."""

    steer: Steer
    done: Reply[None]


@dataclass(frozen=True, slots=True)
class End:
    reason: Reason


@dataclass(frozen=True, slots=True)
class Drained:
    """The reader has caught up."""


RequestMessage = Sampled | Failed | Steering | End | Drained


class ModelFault(Exception):
    """The engine could not go on with this request. The message is fit for the caller."""


class Outlet(Protocol):
    """Where a request's output goes."""

    def put(self, progress: Progress, sampled: Sampled | None = None) -> None:
        """Never blocks. `sampled` is where the tokens came from; it may have more than were kept."""

    def steered(self, steer: Steer) -> None:
        """This steer takes effect after the tokens that have been put so far."""

    def backed_up(self) -> bool:
        """Whether the reader is too far behind. After a yes, the actor is told `Drained` when it is not."""


@dataclass(frozen=True, slots=True)
class RequestConfig:
    scoring: Scoring
    # Whether a token's rules can take long enough to belong in a thread.
    slow: bool = False
    # On Trio's clock. From the first time on, the next token is the last. At the second, it is not waited for.
    end_from: float = math.inf
    end_at: float = math.inf
    # Whether to give credit for a second token before the first is read, where the rules allow it.
    runs_ahead: bool = False
    # How many rows a step can have at little more than the cost of one. Those that are spare go to drafts.
    cheap_rows: int = 0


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
    state = _RequestState(generation, lease, out, config, drafter)
    with lease, trio.move_on_at(config.end_at) as out_of_time:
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
    if out_of_time.cancelled_caught:
        state.end(Reason.TIME)


class _RequestState:
    def __init__(
        self, generation: Generation, lease: Lease, out: Outlet, config: RequestConfig, drafter: Drafter | None
    ) -> None:
        self._generation, self._lease, self._out, self._config = generation, lease, out, config
        self._planner = StepPlanner(generation, drafter, config.scoring.output)
        self.finished = False
        # The grant that waits while the reader is too far behind.
        self._withheld: NewGrant | SameGrant | None = None
        # Whether the last grant's constraint holds to the end.
        self._steady = False

    async def begin(self) -> None:
        if self._config.scoring.prompt:
            # The prompt's scores are due even if the generation ends before its first token.
            self._lease.score_prompt()
        else:
            await self.advance(None)

    async def advance(self, message: Sampled | None) -> None:
        """Pass on what came of a step, and then end, pause, or give credit for the next."""
        config, lease, out = self._config, self._lease, self._out
        spare_rows = config.cheap_rows and config.cheap_rows // lease.running - 1
        if config.slow:
            plan = await run_errand(partial(self._planner.plan, message, spare_rows, self._steady))
        else:
            plan = self._planner.plan(message, spare_rows, self._steady)
        if message is not None:
            lease.keep(len(plan.sampled.tokens))
        out.put(plan.sampled, message)
        for progress in plan.forced:
            out.put(progress)

        if isinstance(plan.next, Finished):
            self.finished = True
        elif config.end_from < math.inf and trio.current_time() >= config.end_from:
            self.end(Reason.TIME)
        elif out.backed_up():
            self._withheld = plan.next
            lease.pause()
        else:
            self._give_credit(plan.next)

    def unpause(self) -> None:
        if self._withheld is not None:
            self._give_credit(self._withheld)

    async def steer(self, steer: Steer) -> None:
        # Added stops rebuild an automaton, which can take milliseconds.
        progress = await trio.to_thread.run_sync(self._generation.steer, steer)
        self._out.steered(steer)
        self._out.put(progress)
        self.finished = progress.finish is not None

    def end(self, reason: Reason) -> None:
        self._out.put(self._generation.end(reason))
        self.finished = True

    def _give_credit(self, grant: NewGrant | SameGrant) -> None:
        lease, generation, self._withheld = self._lease, self._generation, None
        # A request that runs ahead already has credit for this step.
        if not lease.credit and isinstance(grant, NewGrant):
            lease.grant(*grant)
            self._steady = generation.free_run() > 1
        elif not lease.credit:
            lease.extend()
        if self._config.runs_ahead and lease.credit == 1 and generation.free_run() > 1:
            has_draft = isinstance(grant, NewGrant) and grant.draft
            if not has_draft:
                lease.extend()

"""The request actor: one a call. It owns the call's `Generation`, and gives the batcher credit token by token."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, assert_never

import trio

from actors.drafter import Drafter
from actors.errands import run_errand
from actors.link import Lease
from actors.runtime import Inbox, Reply
from engine.interface import Failed, Sampled, Scoring
from stopping import Constraint, Generation, Progress, Reason, Steer

# At most two Sampled, and one message of each other kind, are ever on their way.
INBOX_CAPACITY = 8
# Forced tokens that are scored in one step.
MOST_SCORED_AT_ONCE = 16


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
    def put(self, progress: Progress, sampled: Sampled | None = None) -> None:
        """Never blocks. `sampled` is where the tokens came from; it may have more than were kept."""

    def steered(self, steer: Steer) -> None:
        """This steer takes effect after the tokens that have been put so far."""

    def backed_up(self) -> bool:
        """Whether the reader is too far behind. After a yes, the actor is told `Drained` when it is not."""


@dataclass(frozen=True, slots=True)
class Terms:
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


class _Turn(NamedTuple):
    """What came of some sampled tokens, and the grant that should follow."""

    sampled: Progress
    # Tokens that were forced with no need to ask the model.
    fed: list[Progress]
    draft: tuple[int, ...]
    # Empty if the last grant's still hold.
    constraints: tuple[Constraint | int, ...]


async def run_request(
    inbox: Inbox[RequestMessage],
    generation: Generation,
    lease: Lease,
    out: Outlet,
    terms: Terms,
    drafter: Drafter | None = None,
) -> None:
    """Own one generation to its end. However that comes, cancellation included, the lease is released.

    Returns once `out` has the `Finish`. Raises `InvalidRequest` for a bad steer, and `ModelFault`.
    """
    withheld: _Turn | None = None
    # Whether the last grant's constraint holds to the end, so that more credit is all that need be sent.
    steady = False
    scored, has_time_limit = terms.scoring.output, terms.end_from < math.inf

    def play(message: Sampled | None) -> _Turn:
        spare_rows = terms.cheap_rows and terms.cheap_rows // lease.running - 1
        return _play(generation, message, scored, drafter, spare_rows, steady)

    def deliver(turn: _Turn, message: Sampled | None) -> bool:
        """Whether the generation is over."""
        nonlocal withheld
        progress = turn.sampled
        if message is not None:
            lease.keep(len(progress.tokens))
        out.put(progress, message)
        for progress in turn.fed:
            out.put(progress)
        if progress.finish is not None:
            return True
        if has_time_limit and trio.current_time() >= terms.end_from:
            out.put(generation.end(Reason.TIME))
            return True
        withheld = turn if out.backed_up() else None
        if withheld:
            lease.pause()
        else:
            give_credit(turn)
        return False

    def give_credit(turn: _Turn) -> None:
        nonlocal steady
        if not lease.credit and turn.constraints:
            forced = tuple(token for progress in turn.fed for token in progress.tokens)
            lease.grant(forced, turn.draft, turn.constraints)
            steady = generation.free_run() > 1
        elif not lease.credit:
            lease.extend()
        if terms.runs_ahead and not turn.draft and lease.credit == 1 and generation.free_run() > 1:
            lease.extend()

    with lease, trio.move_on_at(terms.end_at) as out_of_time:
        if terms.scoring.prompt:
            lease.grant((), (), ())
        elif deliver(await run_errand(partial(play, None)) if terms.slow else play(None), None):
            return
        async for message in inbox:
            match message:
                case Sampled():
                    if deliver(await run_errand(partial(play, message)) if terms.slow else play(message), message):
                        return
                case Drained():
                    if withheld:
                        give_credit(withheld)
                        withheld = None
                case Steering(steer, done):
                    # Added stops rebuild an automaton, which can take milliseconds.
                    progress = await trio.to_thread.run_sync(generation.steer, steer)
                    out.steered(steer)
                    out.put(progress)
                    if progress.finish is not None:
                        return
                    done.send(None)
                case End(reason):
                    out.put(generation.end(reason))
                    return
                case Failed(_, cause):
                    raise ModelFault(cause)
                case _:
                    assert_never(message)
    if out_of_time.cancelled_caught:
        out.put(generation.end(Reason.TIME))


def _play(
    generation: Generation,
    message: Sampled | None,
    scored: bool,
    drafter: Drafter | None,
    spare_rows: int,
    steady: bool,
) -> _Turn:
    sampled = last = generation.advance(message.tokens, message.overruled) if message else generation.advance(())
    fed: list[Progress] = []
    while last.finish is None:
        if drafter:
            drafter.extend(last.tokens)
        guess = drafter.draft(spare_rows) if drafter and spare_rows > 0 else ()
        if steady and not guess:
            break
        if not (forced := generation.forced()):
            return _Turn(sampled, fed, *generation.look_ahead(guess, spare_rows))
        if scored:
            forced = forced[: min(MOST_SCORED_AT_ONCE, generation.left)]
            return _Turn(sampled, fed, forced[:-1], forced)
        fed.append(last := generation.advance(forced))
    return _Turn(sampled, fed, (), ())

"""The request actor: one a call. It owns the call's `Generation`, and gives the batcher credit token by token."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, assert_never

import trio

from actors.link import Lease
from actors.messages import Failed, Sampled, Score, Scoring
from actors.runtime import Inbox, Reply
from stopping import Constraint, Generation, Progress, Reason, Steer

Result = TypeVar("Result")

# One message of each kind at most is ever on its way.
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
    def put(self, progress: Progress, scores: Sequence[Score], prompt_scores: Sequence[Score]) -> None:
        """Never blocks."""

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


class _Turn(NamedTuple):
    """What came of some sampled tokens, and the grant that should follow."""

    sampled: Progress
    # Tokens that were forced with no need to ask the model.
    fed: list[Progress]
    draft: tuple[int, ...]
    constraints: tuple[Constraint | int, ...]


async def run_request(
    inbox: Inbox[RequestMessage], generation: Generation, lease: Lease, out: Outlet, terms: Terms
) -> None:
    """Own one generation to its end. However that comes, cancellation included, the lease is released.

    Returns once `out` has the `Finish`. Raises `InvalidRequest` for a bad steer, and `ModelFault`.
    """

    async def work(function: Callable[[], Result]) -> Result:
        return await trio.to_thread.run_sync(function) if terms.slow else function()

    def ends(progress: Progress, scores: Sequence[Score] = (), prompt_scores: Sequence[Score] = ()) -> bool:
        out.put(progress, scores, prompt_scores)
        return progress.finish is not None

    async def take(message: Sampled) -> bool:
        turn = await work(lambda: _play(generation, message, terms.scoring.output))
        kept = len(turn.sampled.tokens)
        lease.keep(kept)
        if ends(turn.sampled, message.scores[:kept], message.prompt_scores) or any(map(ends, turn.fed)):
            return True
        if trio.current_time() >= terms.end_from:
            return ends(generation.end(Reason.TIME))
        if out.backed_up():
            lease.pause()
            withheld.append(turn)
        else:
            _grant(lease, turn)
        return False

    withheld: list[_Turn] = []
    with lease:
        with trio.move_on_at(terms.end_at) as out_of_time:
            if terms.scoring.prompt:
                lease.grant((), (), ())
            elif await take(Sampled(lease.request, (), (), (), ())):
                return
            async for message in inbox:
                match message:
                    case Sampled():
                        if await take(message):
                            return
                    case Drained():
                        if withheld:
                            _grant(lease, withheld.pop())
                    case Steering(steer, done):
                        # Added stops rebuild an automaton, which can take milliseconds.
                        if ends(await trio.to_thread.run_sync(generation.steer, steer)):
                            return
                        done.send(None)
                    case End(reason):
                        ends(generation.end(reason))
                        return
                    case Failed(_, cause):
                        raise ModelFault(cause)
                    case _:
                        assert_never(message)
        if out_of_time.cancelled_caught:
            ends(generation.end(Reason.TIME))


def _play(generation: Generation, message: Sampled, scored: bool) -> _Turn:
    sampled = last = generation.advance(message.tokens, message.overruled)
    fed: list[Progress] = []
    while last.finish is None:
        forced = generation.forced()
        if not forced:
            return _Turn(sampled, fed, (), (generation.constraint(),))
        if scored:
            forced = forced[:MOST_SCORED_AT_ONCE]
            return _Turn(sampled, fed, forced[:-1], forced)
        fed.append(last := generation.advance(forced))
    return _Turn(sampled, fed, (), ())


def _grant(lease: Lease, turn: _Turn) -> None:
    forced = tuple(token for progress in turn.fed for token in progress.tokens) if turn.fed else ()
    lease.grant(forced, turn.draft, turn.constraints)

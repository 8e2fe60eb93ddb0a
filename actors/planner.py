"""The request actor's work for one step, with no I/O: judge the sampled tokens, and work out the next grant."""

from __future__ import annotations

from typing import NamedTuple

from actors.drafter import Drafter
from engine.interface import Sampled
from stopping import Constraint, Generation, Progress

# Forced tokens that are scored in one step.
MOST_SCORED_AT_ONCE = 16


class NewGrant(NamedTuple):
    """The model is to go on under new constraints. The fields are those of a `Grant`."""

    forced: tuple[int, ...]
    draft: tuple[int, ...]
    constraints: tuple[Constraint | int, ...]


class SameGrant:
    """The last grant's constraint still holds, so more credit is all that the model needs."""


class Finished:
    """The generation has ended."""


class StepPlan(NamedTuple):
    # What came of the model's tokens, and then of each run of tokens that the rules forced without asking it.
    sampled: Progress
    forced: list[Progress]
    next: NewGrant | SameGrant | Finished


_SAME_GRANT, _FINISHED = SameGrant(), Finished()


class StepPlanner:
    """For one thread at a time, like its `Generation`. With `scored`, every token needs the model's score."""

    def __init__(self, generation: Generation, drafter: Drafter | None, scored: bool) -> None:
        self._generation, self._drafter, self._scored = generation, drafter, scored

    def plan(self, message: Sampled | None, most_drafted: int, steady: bool) -> StepPlan:
        """Advance by the tokens of `message`, which is None before the first step, and by any that are then forced.

        `steady` says that the last grant's constraint holds to the end.
        """
        generation, drafter = self._generation, self._drafter
        sampled = last = generation.advance(message.tokens, message.overruled) if message else generation.advance(())
        forced: list[Progress] = []
        while last.finish is None:
            if drafter:
                drafter.extend(last.tokens)
            guess = drafter.draft(most_drafted) if drafter and most_drafted > 0 else ()
            if steady and not guess:
                return StepPlan(sampled, forced, _SAME_GRANT)
            tokens = generation.forced()
            if tokens and not self._scored:
                forced.append(last := generation.advance(tokens))
                continue
            unseen = tuple(token for progress in forced for token in progress.tokens)
            if not tokens:
                return StepPlan(sampled, forced, NewGrant(unseen, *generation.look_ahead(guess, most_drafted)))
            # Only a sampled token gets a score. So these go as a draft, with each position allowing one token.
            tokens = tokens[: min(MOST_SCORED_AT_ONCE, generation.left)]
            return StepPlan(sampled, forced, NewGrant(unseen, tokens[:-1], tokens))
        return StepPlan(sampled, forced, _FINISHED)

"""The request actor's work for one step, with no I/O: judge the sampled tokens, and work out the next grant."""

from __future__ import annotations

import math
from typing import NamedTuple

from actors.drafter import Drafter
from actors.pace import Outlook
from actors.toil import Toil
from engine.interface import Sampled
from stopping import Constraint, Generation, Progress, Reason

# Forced tokens that are scored in one step.
MOST_SCORED_AT_ONCE = 16
# Such a step is taken to last as long as this many others.
SCORING_STEP_COST = 3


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
    # How many tokens the generation was told that time allows, if it was. That came between `sampled` and `forced`.
    hurried: int | None = None


_SAME_GRANT, _FINISHED = SameGrant(), Finished()


class StepPlanner:
    """For one thread at a time, like its `Generation`. With `scored`, every token needs the model's score."""

    def __init__(
        self, generation: Generation, drafter: Drafter | None, scored: bool, streamed: bool, toil: Toil | None = None
    ) -> None:
        self._toil = toil
        self._generation, self._drafter, self._scored, self._streamed = generation, drafter, scored, streamed
        # For a generation that lands on time: how many tokens would close it after the last plan.
        self.closing = 0

    def plan(
        self, message: Sampled | None, most_drafted: int, steady: bool, outlook: Outlook | None = None
    ) -> StepPlan:
        """Advance by the tokens of `message`, which is None before the first step, and by any that are then forced.

        `steady` says that the last grant's constraint holds for as long as the generation has a free run.
        `outlook` is what there is still time for.
        """
        generation, toil = self._generation, self._toil
        if toil:
            toil.start()
        sampled = generation.advance(message.tokens, message.overruled) if message else generation.advance(())
        if toil and not sampled.finish:
            toil.took(len(sampled.tokens))
        hurried = self._news_of_time(outlook) if outlook and not sampled.finish else None
        forced: list[Progress] = [] if hurried is None else [generation.time_allows(hurried)]
        if self._drafter:
            self._drafter.extend(sampled.tokens)
        ended = (forced[-1] if forced else sampled).finish
        grant = _FINISHED if ended else self._go_on(forced, most_drafted, steady)
        if toil and isinstance(grant, NewGrant):
            toil.stop(len(grant.constraints))
        return StepPlan(sampled, forced, grant, hurried)

    def run_out(self) -> StepPlan:
        """The time is up: end with no further step. A document is closed, unless its tokens would need scores."""
        generation = self._generation
        if (first := generation.advance(())).finish:
            return StepPlan(first, [], _FINISHED)
        hurried = 0 if generation.heeds(0, self._streamed) else None
        forced = [generation.time_allows(0)]
        while not forced[-1].finish:
            tokens = () if self._scored else generation.forced()
            forced.append(generation.advance(tokens) if tokens else generation.end(Reason.TIME))
        return StepPlan(first, forced, _FINISHED, hurried)

    def _news_of_time(self, outlook: Outlook) -> int | None:
        """What to tell the generation, if anything. Only a closing that needs steps begins before the time is up."""
        self.closing = self._generation.room_to_close()
        tokens = max(1, outlook.tokens)
        if self._scored and self.closing:
            # One step more, since the next chance to begin is a step away.
            needed = SCORING_STEP_COST * math.ceil(self.closing / MOST_SCORED_AT_ONCE) + 1
            tokens = 0 if outlook.steps <= needed else tokens
        return tokens if self._generation.heeds(tokens, self._streamed) else None

    def _go_on(self, forced: list[Progress], most_drafted: int, steady: bool) -> NewGrant | SameGrant | Finished:
        """Take the tokens that need no step, adding what came of them to `forced`, and say what the model does next."""
        generation, drafter = self._generation, self._drafter
        while True:
            guess = drafter.draft(most_drafted) if drafter and most_drafted > 0 else ()
            tokens = generation.forced()
            if steady and not (guess or tokens or forced) and generation.free_run() > 1:
                return _SAME_GRANT
            if not tokens or self._scored:
                break
            forced.append(last := generation.advance(tokens))
            if last.finish:
                return _FINISHED
            if drafter:
                drafter.extend(last.tokens)
        unseen = tuple(token for progress in forced for token in progress.tokens)
        if not tokens:
            return NewGrant(unseen, *generation.look_ahead(guess, most_drafted))
        # Only a sampled token gets a score. So these go as a draft, with each position allowing one token.
        tokens = tokens[: min(MOST_SCORED_AT_ONCE, generation.left)]
        return NewGrant(unseen, tokens[:-1], tokens)

"""The request actor's work for one step, without I/O: apply the rules to the new tokens, and plan the next grant."""

from __future__ import annotations

import math
from typing import NamedTuple

from actors.drafter import Drafter
from actors.pace import Outlook
from actors.toil import Toil
from engine.interface import Sampled
from stopping import Constraint, Generation, Progress, Reason

# The most forced tokens whose log probabilities are computed in one step.
MOST_SCORED_AT_ONCE = 16
# Such a step is assumed to last as long as this many ordinary ones.
SCORING_STEP_COST = 3


class NewGrant(NamedTuple):
    """The model continues under new constraints. The fields are those of a `Grant`."""

    forced: tuple[int, ...]
    draft: tuple[int, ...]
    constraints: tuple[Constraint | int, ...]


class SameGrant:
    """The last grant's constraint still holds, so more credit is all that the model needs."""


class Finished:
    """The generation has ended."""


class StepPlan(NamedTuple):
    # The output of the sampled tokens, and then of each run of tokens that the rules forced without a step.
    sampled: Progress
    forced: list[Progress]
    next: NewGrant | SameGrant | Finished
    # The argument of `Generation.time_allows`, if that was called. The call came between `sampled` and `forced`.
    hurried: int | None = None


_SAME_GRANT, _FINISHED = SameGrant(), Finished()


class StepPlanner:
    """Drives one `Generation`, from one thread at a time.

    With `scored`, every token needs a log probability, so even forced tokens go through the model.
    """

    def __init__(
        self, generation: Generation, drafter: Drafter | None, scored: bool, streamed: bool, toil: Toil | None = None
    ) -> None:
        self._toil = toil
        self._generation, self._drafter, self._scored, self._streamed = generation, drafter, scored, streamed
        # For `land_on_time`: how many tokens it would take to close the output now.
        self.closing = 0

    def plan(
        self, message: Sampled | None, most_drafted: int, steady: bool, outlook: Outlook | None = None
    ) -> StepPlan:
        """Advance by the tokens of `message`, which is None before the first step, and by any that are then forced.

        `steady` says that the last grant's constraint stays valid for as long as `Generation.free_run` is above 1.
        `outlook` is the prediction of what there is still time for.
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
        """End without another step, as time is up. A format is closed, unless that would need log probabilities."""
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
        """The argument for `Generation.time_allows`, or None if the call would change nothing.

        It is 0 (close now) only if the closing tokens need log probabilities, and there is just time for their steps.
        """
        self.closing = self._generation.room_to_close()
        tokens = max(1, outlook.tokens)
        if self._scored and self.closing:
            # One step more, since the next chance to begin is a step away.
            needed = SCORING_STEP_COST * math.ceil(self.closing / MOST_SCORED_AT_ONCE) + 1
            tokens = 0 if outlook.steps <= needed else tokens
        return tokens if self._generation.heeds(tokens, self._streamed) else None

    def _go_on(self, forced: list[Progress], most_drafted: int, steady: bool) -> NewGrant | SameGrant | Finished:
        """Advance by any tokens that the rules force, adding their output to `forced`, and return the next grant."""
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
        # Only sampled tokens get log probabilities. So the forced ones go as a draft, each position allowing one token.
        tokens = tokens[: min(MOST_SCORED_AT_ONCE, generation.left)]
        return NewGrant(unseen, tokens[:-1], tokens)

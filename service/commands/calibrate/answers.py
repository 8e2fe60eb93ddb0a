"""Two ways in which answers could end too early: an end token at once, and a stop string in ordinary text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from service.commands.calibrate.budget import RateEstimate, rate_of
from service.commands.calibrate.trials import TrialAnswer

CONTEXT_CHARACTERS = 30


@dataclass(frozen=True)
class EmptyAnswerOdds:
    # Prompts for which an end token at once is likelier than the whole of the model's answer.
    likelier: int
    # Truncated answers that were still likelier than the empty one. Their missing tokens might have reversed that.
    undecided: int
    # Prompts that the model did answer with nothing but an end token.
    chosen: int
    # Counts `chosen` too. The upper end allows for every undecided answer.
    rate: RateEstimate


@dataclass(frozen=True)
class StopCount:
    stop: str
    answers: int
    rate: RateEstimate
    # The share of all the answers' text that lies at or after the stop.
    text_lost: float
    example: str | None


def weigh_empty_answer(answers: Sequence[TrialAnswer], confidence: float) -> EmptyAnswerOdds:
    said = [answer for answer in answers if answer.end_token is None or answer.length > 1]
    beaten = [len(answer.ending) > 0 and bool(answer.ending[0] > answer.logprob) for answer in said]
    undecided = sum(answer.truncated and not lost for answer, lost in zip(said, beaten, strict=True))
    likelier, chosen = sum(beaten), len(answers) - len(said)
    least, most = (rate_of(likelier + chosen + more, len(answers), confidence) for more in (0, undecided))
    return EmptyAnswerOdds(likelier, undecided, chosen, RateEstimate(least.estimate, least.low, most.high))


def count_stop(
    stop: str, answers: Sequence[TrialAnswer], end_tokens: Mapping[int, str], confidence: float
) -> StopCount:
    count, lost, example = 0, 0, None
    for answer in answers:
        # A stop string matches a special token only if it holds that token's whole spelling.
        ending = "" if answer.end_token is None else end_tokens.get(answer.end_token, "")
        text = answer.text + (ending if ending in stop else "")
        if (at := text.find(stop)) >= 0:
            count, lost = count + 1, lost + len(answer.text[at:])
            example = example or text[max(0, at - CONTEXT_CHARACTERS) : at + len(stop) + CONTEXT_CHARACTERS]
    characters = sum(len(answer.text) for answer in answers)
    return StopCount(stop, count, rate_of(count, len(answers), confidence), lost / max(1, characters), example)

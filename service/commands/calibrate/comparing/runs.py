"""The calls of a comparison: both models answer every prompt, and then both score the reference's answers."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass

from service.commands.calibrate.comparing.scoring import EndingOdds, score_text, score_tokens, share_tokens
from service.commands.calibrate.comparing.sides import Side
from service.commands.calibrate.starts import trial_starts
from service.commands.prompts import Prompt
from service.commands.start_flags import rules_from
from service.model.sampling import restore_unused_options
from stopline import Error
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class Pair:
    """One prompt that both models answered. Each tuple has the reference's first."""

    prompt: Prompt
    replies: tuple[pb.CompleteResponse, pb.CompleteResponse]
    # On the reference's answer. None if it could not be scored.
    odds: tuple[EndingOdds, EndingOdds] | None


@dataclass(frozen=True)
class Runs:
    pairs: list[Pair]
    cap: int
    sampling: pb.Sampling
    same_tokens: bool
    # Answers with a trace or a tool call, which cannot be given to a model that has another tokenizer.
    unscorable: int
    # About the rows' own settings.
    warnings: list[str]


def run_both(reference: Side, other: Side, prompts: Sequence[Prompt], flags: argparse.Namespace) -> Runs:
    cap = min(flags.max_tokens, reference.model.limits.max_tokens, other.model.limits.max_tokens)
    # Every option is sent, or the other server would fill in its own defaults.
    sampling = default_sampling(reference.model)
    sampling.MergeFrom(rules_from(flags).sampling)
    sampling.ClearField("seed")

    starts = {side: trial_starts(side.client, side.model, prompts, flags, cap) for side in (reference, other)}
    warnings = list(dict.fromkeys(warning for _, found in starts.values() for warning in found))

    def start(side: Side, number: int) -> pb.Start:
        made = pb.Start(sampling=default_sampling(reference.model))
        made.MergeFrom(starts[side][0][number])
        return made

    def answer(side: Side) -> dict[int, pb.CompleteResponse]:
        return side.for_each("answering", range(len(prompts)), lambda number: side.complete(start(side, number)))

    # One after the other, since the two servers often share a machine's cores.
    firsts, seconds = answer(reference), answer(other)
    answered = [number for number in firsts if number in seconds]
    # The last token is left out. It is the end token, or else the reference never chose what follows it.
    bodies = {number: firsts[number].output.token_ids[:-1] for number in answered}
    try:
        same_tokens = share_tokens(reference, other, ["".join(said(firsts[number])) for number in answered])
    except Error as error:
        for number in answered:
            other.fail("scoring", number, f"the two vocabularies could not be compared: {error}")
        return Runs(
            [Pair(prompts[n], (firsts[n], seconds[n]), None) for n in answered], cap, sampling, True, 0, warnings
        )
    scorable = [number for number in answered if same_tokens or _is_text(start(reference, number), firsts[number])]
    top = min(side.model.limits.max_top_logprobs for side in (reference, other))
    markers = {entry.token_id for entry in reference.model.end_tokens}

    def score(side: Side) -> dict[int, EndingOdds]:
        def one(number: int) -> EndingOdds:
            if same_tokens:
                return score_tokens(side, start(side, number), bodies[number], top, markers)
            return score_text(side, start(side, number), firsts[number].output.text, top)

        return side.for_each("scoring", scorable, one)

    own, others = score(reference), score(other)
    odds = {number: (own[number], others[number]) for number in own if number in others}
    pairs = [Pair(prompts[number], (firsts[number], seconds[number]), odds.get(number)) for number in answered]
    return Runs(pairs, cap, sampling, same_tokens, len(answered) - len(scorable), warnings)


def default_sampling(model: pb.DescribeResponse) -> pb.Sampling:
    sampling = pb.Sampling()
    sampling.CopyFrom(model.default_sampling)
    restore_unused_options(sampling)
    return sampling


def said(reply: pb.CompleteResponse) -> list[str]:
    """All that the caller was given: the trace, the answer and the calls."""
    calls = [part for call in reply.output.tool_calls for part in (call.name, call.arguments)]
    return [reply.output.reasoning_text, reply.output.text, *calls, reply.finish.cut_call.text]


def _is_text(start: pb.Start, reply: pb.CompleteResponse) -> bool:
    if start.HasField("tokens"):
        return False
    return not (reply.output.reasoning_text or reply.output.tool_calls or reply.finish.HasField("cut_call"))

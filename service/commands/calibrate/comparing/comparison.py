"""Comparing two models: the figures for their answers to the same prompts, and which of those figures differ."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict

from service.commands.calibrate.budget import RateEstimate, rate_of
from service.commands.calibrate.comparing import paired
from service.commands.calibrate.comparing.paired import Paired
from service.commands.calibrate.comparing.runs import Pair, Runs, default_sampling, run_both, said
from service.commands.calibrate.comparing.scoring import EndingOdds
from service.commands.calibrate.comparing.sides import Failure, Side
from service.commands.calibrate.trials import TrialFailed, needed_length
from service.commands.prompts import Prompt
from service.telemetry.finishes import reason_name
from stopline import Client
from stopline.v1 import generation_pb2 as pb

T = TypeVar("T")

MOST_EXAMPLES = 5
# The verdict tests this many figures, and shares its risk of a false alarm among them.
FIGURES_TESTED = 4


@dataclass(frozen=True)
class ModelName:
    model: str
    fingerprint: str


@dataclass(frozen=True)
class Lengths:
    # "tokens", or "characters" if the models' tokens differ.
    unit: str
    mean: Paired
    median: Paired
    p90: Paired


@dataclass(frozen=True)
class EndProbability:
    answers: int
    mean: Paired


@dataclass(frozen=True)
class Ending:
    length: int
    reason: str
    text: str
    # On the reference's answer. `at_end` is None if no end token ended that.
    at_end: float | None
    before_end: float | None


@dataclass(frozen=True)
class Example:
    line: int
    id: str
    prompt: str
    reference: Ending
    other: Ending


@dataclass(frozen=True)
class Comparison:
    reference: ModelName
    other: ModelName
    prompts: int
    # The prompts that both models answered.
    pairs: int
    cap: int
    sampling: dict[str, Any]
    confidence: float
    # The names of the figures below in which a difference is shown.
    differences: list[str]
    unsupported: str | None
    length: Lengths
    truncation: Paired
    finish_reasons: dict[str, Paired]
    identical: RateEstimate
    at_end: EndProbability | None
    before_end: EndProbability | None
    most_different: list[Example]
    failures: list[Failure]
    notes: list[str]
    warnings: list[str]


def compare(first: Client, second: Client, prompts: list[Prompt], flags: argparse.Namespace) -> Comparison:
    reference, other = (
        Side(role, client, prompts, flags.concurrency) for role, client in (("reference", first), ("other", second))
    )
    runs, confidence = run_both(reference, other, prompts, flags), flags.confidence
    pairs, failures = runs.pairs, sorted(reference.failures + other.failures, key=lambda failure: failure.line)
    if not pairs:
        where = f"the {failures[0].model} model, on line {failures[0].line}"
        raise TrialFailed(f"both models answered none of the {len(prompts)} prompts; {where}: {failures[0].error}")
    length = _tokens if runs.same_tokens else _characters
    lengths, cut = _columns(pairs, length), _columns(pairs, lambda reply: reply.finish.truncated)
    reasons = _columns(pairs, lambda reply: reason_name(reply.finish))
    scored = [pair.odds for pair in pairs if pair.odds]
    ended = [pair.odds for pair in pairs if pair.odds and _ended_itself(pair)]
    at_end = [own.at_end for own, _ in ended], [others.at_end for _, others in ended]
    before_end = [own.before_end for own, _ in scored], [others.before_end for _, others in scored]
    tested: dict[str, tuple[Sequence[float], Sequence[float]]]
    tested = {"length": lengths, "truncation": cut, "at_end": at_end, "before_end": before_end}
    level = (1 - confidence) / FIGURES_TESTED
    needed = paired.pairs_needed(level)
    too_few = f"too few prompts: a difference needs at least {needed} to show, and both models answered {len(pairs)}"
    replies = (reply for pair in pairs for reply in pair.replies)
    return Comparison(
        reference=ModelName(reference.model.model, reference.model.fingerprint),
        other=ModelName(other.model.model, other.model.fingerprint),
        prompts=len(prompts),
        pairs=len(pairs),
        cap=runs.cap,
        sampling=MessageToDict(runs.sampling, preserving_proto_field_name=True),
        confidence=confidence,
        differences=[name for name, columns in tested.items() if paired.differs(*columns, level)],
        unsupported=too_few if len(pairs) < needed else None,
        length=Lengths(
            unit="tokens" if runs.same_tokens else "characters",
            mean=paired.compare_means(*lengths, confidence),
            median=paired.compare_quantiles(*lengths, 0.5, confidence),
            p90=paired.compare_quantiles(*lengths, 0.9, confidence),
        ),
        truncation=paired.compare_rates(*cut, confidence),
        finish_reasons={
            name: paired.compare_rates([r == name for r in reasons[0]], [r == name for r in reasons[1]], confidence)
            for name in sorted({*reasons[0], *reasons[1]})
        },
        identical=rate_of(sum(map(_is_identical, pairs)), len(pairs), confidence),
        at_end=EndProbability(len(ended), paired.compare_means(*at_end, confidence)) if ended else None,
        before_end=EndProbability(len(scored), paired.compare_means(*before_end, confidence)) if scored else None,
        most_different=_most_different(pairs, length),
        failures=failures,
        notes=[*_blind_spots(cut, len(ended), needed), *_notes(reference.model, other.model, runs, flags)],
        warnings=list(dict.fromkeys(chain(runs.warnings, *(reply.started.warnings for reply in replies)))),
    )


def _columns(pairs: Sequence[Pair], read: Callable[[pb.CompleteResponse], T]) -> tuple[list[T], list[T]]:
    return [read(pair.replies[0]) for pair in pairs], [read(pair.replies[1]) for pair in pairs]


def _tokens(reply: pb.CompleteResponse) -> int:
    return needed_length(reply.started, reply.finish)


def _characters(reply: pb.CompleteResponse) -> int:
    return sum(map(len, said(reply)))


def _is_identical(pair: Pair) -> bool:
    first, second = pair.replies
    return said(first) == said(second) and first.finish.reason == second.finish.reason


def _ended_itself(pair: Pair) -> bool:
    return pair.replies[0].finish.reason == pb.FINISH_REASON_EOS


def _most_different(pairs: Sequence[Pair], length: Callable[[pb.CompleteResponse], int]) -> list[Example]:
    def ending(pair: Pair, side: int) -> Ending:
        reply = pair.replies[side]
        odds: EndingOdds | None = pair.odds[side] if pair.odds else None
        at_end = odds.at_end if odds and _ended_itself(pair) else None
        before_end = odds.before_end if odds else None
        return Ending(length(reply), reason_name(reply.finish), reply.output.text, at_end, before_end)

    def distance(example: Example) -> float:
        """The change in length as a share of the longer, and the changes in the probabilities: each from 0 to 1."""
        first, second = example.reference, example.other
        odds = ((first.at_end, second.at_end), (first.before_end, second.before_end))
        stretch = abs(first.length - second.length) / max(1, first.length, second.length)
        return stretch + sum(abs((own or 0) - (others or 0)) for own, others in odds)

    examples = [Example(p.prompt.line, p.prompt.id, _asked(p.prompt), ending(p, 0), ending(p, 1)) for p in pairs]
    return sorted(filter(distance, examples), key=distance, reverse=True)[:MOST_EXAMPLES]


def _asked(prompt: Prompt) -> str:
    return str(prompt.messages[-1].get("content") or "") if prompt.messages else prompt.text or ""


def _blind_spots(cut: tuple[list[bool], list[bool]], ended: int, needed: int) -> Iterator[str]:
    """Notes on the figures in which no difference could have shown, even though there are enough prompts."""
    if (pairs := len(cut[0])) < needed:
        return
    if ended < needed:
        yield f"only {ended} scored answers have an end token: a difference at the end needs {needed} to show"
    if both := sum(own and others for own, others in zip(*cut, strict=True)):
        yield f"both models were cut on {both} of {pairs} prompts, which hides any difference in those lengths"


def _notes(
    reference: pb.DescribeResponse, other: pb.DescribeResponse, runs: Runs, flags: argparse.Namespace
) -> Iterator[str]:
    """What else differs between the two, and could be the cause of a difference."""
    if reference.fingerprint == other.fingerprint:
        yield "both servers have the same fingerprint, so they run the same weights"
    if default_sampling(reference) != default_sampling(other):
        yield "the default sampling differs: both got the reference's, under the flags given"
    own, others = (sorted(entry.text for entry in model.end_tokens) for model in (reference, other))
    if own != others:
        yield f"the end tokens differ, and each model's own are counted: {own} and {others}"
    if not runs.same_tokens:
        yield "the tokenizers differ: lengths are in characters, and the cap and the seeds do not mean the same to both"
        if flags.stop_token_ids or flags.logit_bias:
            yield "the ids in --stop-token and --logit-bias may be other tokens in the other model"
    elif count := sum(first.started.prompt_digest != second.started.prompt_digest for first, second in _replies(runs)):
        yield f"{count} prompts have other tokens in the other model: its chat template or its tokenizer's rules differ"
    if reference.has_chat_template != other.has_chat_template and not flags.raw:
        yield "only one model has a chat template, so the other got plain prompts: --raw gives those to both"
    if count := sum(first.started.token_limit != second.started.token_limit for first, second in _replies(runs)):
        yield f"the contexts left the models different room for {count} answers: lower --max-tokens"
    if runs.unscorable:
        yield f"{runs.unscorable} answers were not scored: a trace or a tool call cannot be given to another tokenizer"


def _replies(runs: Runs) -> Iterator[tuple[pb.CompleteResponse, pb.CompleteResponse]]:
    return (pair.replies for pair in runs.pairs)

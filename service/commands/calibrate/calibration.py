"""Calibrating one model: answer every prompt, then estimate the budget, the bias and the effect of each stop."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from service.commands.calibrate.answers import EmptyAnswerOdds, StopCount, count_stop, weigh_empty_answer
from service.commands.calibrate.bias import BiasEstimate, find_bias
from service.commands.calibrate.budget import BudgetEstimate, find_budget
from service.commands.calibrate.starts import trial_starts
from service.commands.calibrate.trials import TrialFailed, TrialRunner
from service.commands.prompts import Prompt
from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True)
class Calibration:
    model: str
    prompts: int
    cap: int
    truncated: int
    mean_length: float
    confidence: float
    budget: BudgetEstimate
    bias: BiasEstimate | None
    empty_answer: EmptyAnswerOdds
    stop_strings: list[StopCount]
    warnings: list[str]

    @property
    def answered(self) -> bool:
        return not self.budget.unsupported and not (self.bias and self.bias.unsupported)


def calibrate(client: Client, prompts: Sequence[Prompt], flags: argparse.Namespace) -> Calibration:
    try:
        model = client.describe()
    except Error as error:
        raise TrialFailed(str(error)) from None
    cap = min(flags.max_tokens, model.limits.max_tokens)
    made, warnings = trial_starts(client, model, prompts, flags, cap)
    starts = [(prompt.line, start) for prompt, start in zip(prompts, made, strict=True)]
    trials, first_bias = TrialRunner(client, starts, model, flags.concurrency), flags.eos_bias or 0.0
    answers = trials.run(first_bias, rivals=flags.target_length is not None)
    lengths, cut = [answer.length for answer in answers], [answer.truncated for answer in answers]
    bias = None
    if flags.target_length is not None:
        # Where rows differ in temperature the forecast is rougher, but the bias that is reported is still measured.
        temperature = median(_temperature(start, model) for start in made)
        bias = find_bias(trials.run, answers, first_bias, flags.target_length, temperature, flags.confidence)
    end_tokens = {entry.token_id: entry.text for entry in model.end_tokens}
    stops = dict.fromkeys(flags.try_stop or ())
    return Calibration(
        model=model.model,
        prompts=len(prompts),
        cap=cap,
        truncated=sum(cut),
        mean_length=sum(lengths) / len(lengths),
        confidence=flags.confidence,
        budget=find_budget(lengths, cut, flags.target_truncation, flags.confidence),
        bias=bias,
        empty_answer=weigh_empty_answer(answers, flags.confidence),
        stop_strings=[count_stop(stop, answers, end_tokens, flags.confidence) for stop in stops],
        warnings=[*warnings, *trials.warnings],
    )


def _temperature(start: pb.Start, model: pb.DescribeResponse) -> float:
    return (start.sampling if start.sampling.HasField("temperature") else model.default_sampling).temperature

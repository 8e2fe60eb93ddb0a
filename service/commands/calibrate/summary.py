"""A calibration as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from service.commands.calibrate.answers import EmptyAnswerOdds, StopCount
from service.commands.calibrate.bias import BiasEstimate
from service.commands.calibrate.budget import BudgetEstimate, RateEstimate
from service.commands.calibrate.calibration import Calibration

JSON_VERSION = 1
MOST_WARNINGS_SHOWN = 5


def as_json(result: Calibration) -> dict[str, Any]:
    return {"version": JSON_VERSION, **asdict(result)}


def as_text(result: Calibration) -> str:
    sections = [
        [
            f"{result.model}: {result.prompts} answers, {result.truncated} truncated; the cap was {result.cap} tokens",
            f"mean length {result.mean_length:.1f} tokens; intervals are at {percent(result.confidence)} confidence",
        ],
        _budget(result.budget),
        _bias(result.bias) if result.bias else [],
        _empty_answer(result.empty_answer),
        *map(_stop, result.stop_strings),
        *([f"warning: {warning}"] for warning in result.warnings[:MOST_WARNINGS_SHOWN]),
    ]
    return "\n\n".join("\n  ".join(lines) for lines in sections if lines)


def _budget(budget: BudgetEstimate) -> list[str]:
    title = f"Budget for at most {percent(budget.target)} truncation"
    if budget.truncation is None:
        lines = [f"{title}: the data cannot say", str(budget.unsupported)]
        if budget.estimate is not None:
            lines.append(f"the best guess is {budget.estimate} tokens, from at least {budget.low}, with no upper end")
        return lines
    return [
        f"{title}: --max-tokens {budget.max_tokens}",
        f"it truncates {rate_text(budget.truncation)}",
        f"the smallest that would do is about {budget.estimate} ({budget.low} to {budget.max_tokens})",
    ]


def _bias(bias: BiasEstimate) -> list[str]:
    title = f"Bias for a mean of {bias.target_length} tokens"
    if bias.eos_bias is None or bias.interval is None or bias.next_set_interval is None:
        return [f"{title}: the data cannot say", str(bias.unsupported)]
    lines = [
        f"{title}: --eos-bias {bias.eos_bias:g}",
        "it gave a mean of {:.1f} ({:.1f} to {:.1f})".format(bias.mean_length, *bias.interval),
        "expect {:.1f} to {:.1f} from another set of as many prompts".format(*bias.next_set_interval),
    ]
    if bias.runs > 1:
        lines.append("the other figures are without it: run again with this flag for a budget to go with it")
    if bias.truncated:
        lines.append(f"{bias.truncated} answers were cut and count as their limit, so a higher cap raises the mean")
    if bias.empty:
        lines.append(f"{bias.empty} answers were empty: consider --min-tokens or --eos-ramp")
    return lines


def _empty_answer(empty: EmptyAnswerOdds) -> list[str]:
    lines = [f"The empty answer is likelier than the model's own: {rate_text(empty.rate)}"]
    if empty.chosen:
        lines.append(f"that includes {empty.chosen} answers that were empty")
    if empty.undecided:
        lines.append(f"{empty.undecided} answers were cut too soon to tell, and count towards the upper end only")
    return lines


def _stop(count: StopCount) -> list[str]:
    lines = [f"Stop string {count.stop!r} occurs in {count.answers} answers: {rate_text(count.rate)}"]
    if count.example:
        lines.append(f"it would remove {percent(count.text_lost)} of all text, as in {count.example!r}")
    return lines


def rate_text(rate: RateEstimate) -> str:
    return f"{percent(rate.estimate)} ({percent(rate.low)} to {percent(rate.high)})"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"

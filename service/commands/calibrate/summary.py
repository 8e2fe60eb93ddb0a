"""A calibration as JSON, and as text in which each figure has its meaning and a line that says what to do."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

from service.commands.calibrate.answers import EmptyAnswerOdds, StopCount
from service.commands.calibrate.bias import BiasEstimate
from service.commands.calibrate.budget import RateEstimate, answers_needed
from service.commands.calibrate.calibration import Calibration

JSON_VERSION = 1
MOST_WARNINGS_SHOWN = 10
# A looser target than this is no use to anyone, so it is not offered.
_LOOSEST_TARGET = 50
# What --stop reads back as the same text, from between a shell's single quotes.
_FLAG_ESCAPES = str.maketrans({"'": r"'\''", "\n": r"\n", "\t": r"\t", "\r": r"\r", "\\": r"\\"})


def as_json(result: Calibration) -> dict[str, Any]:
    return {"version": JSON_VERSION, **asdict(result)}


def as_text(result: Calibration) -> str:
    sections = [
        _sample(result),
        _budget(result),
        _bias(result.bias, result.mean_length) if result.bias else [],
        _empty_answer(result.empty_answer),
        *(_stop(count, result) for count in result.stop_strings),
        *warning_sections(result.warnings),
    ]
    return "\n\n".join("\n  ".join(lines) for lines in sections if lines)


def warning_sections(warnings: list[str]) -> list[list[str]]:
    sections = [[f"warning: {warning}"] for warning in warnings[:MOST_WARNINGS_SHOWN]]
    more = len(warnings) - MOST_WARNINGS_SHOWN
    return sections + [[f"and {counted(more, 'more warning')}, which --json lists"]] * (more > 0)


def rate_text(rate: RateEstimate) -> str:
    return f"{percent(rate.estimate)} ({percent(rate.low)} to {percent(rate.high)})"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _sample(result: Calibration) -> list[str]:
    effect = " Each counts only up to its limit, so the true mean is higher." if result.truncated else ""
    return [
        f"{result.model} answered {counted(result.prompts, 'prompt')}, with a cap of {result.cap} tokens on each",
        f"Mean length: {result.mean_length:.1f} tokens, counting the end token and any thinking.",
        f"Truncated: {result.truncated} of {result.prompts}.{effect}",
        f"A range in brackets is a {percent(result.confidence)} confidence interval, for prompts like these.",
    ]


def _budget(result: Calibration) -> list[str]:
    budget = result.budget
    title = f"Budget for at most {percent(budget.target)} truncation"
    if budget.truncation is None:
        lines = [f"{title}: the data cannot say", f"Why: {budget.unsupported}."]
        if budget.estimate is not None:
            guess = f"{budget.estimate} tokens (at least {budget.low}, with no upper end)"
            lines.append(f"The best guess is {guess}. Do not rely on it.")
        return lines + _more_data(result)
    lines = [
        f"{title}: --max-tokens {budget.max_tokens}",
        "This is the smallest budget that these answers show to meet the target.",
        f"It truncates {rate_text(budget.truncation)} of answers.",
    ]
    if budget.low != budget.max_tokens:
        guess = f"about {budget.estimate} tokens ({budget.low} to {budget.max_tokens})"
        lines.append(f"The smallest that would really do is {guess}. More prompts would narrow that range.")
    return [*lines, f"To do: {_set('max_tokens', budget.max_tokens)}."]


def _more_data(result: Calibration) -> list[str]:
    """What would let the next run recommend a budget."""
    target, lines = result.budget.target, []
    needed = answers_needed(target, result.confidence)
    if result.prompts < needed:
        # The strictest target that this many prompts can support, which holds only if none is cut.
        loosest = math.ceil(100 * (1 - ((1 - result.confidence) / 2) ** (1 / result.prompts)))
        looser = f", or settle for --target-truncation {loosest}%"
        offered = loosest <= _LOOSEST_TARGET and not result.truncated
        lines.append(f"To do: add at least {counted(needed - result.prompts, 'prompt')}{looser * offered}.")
    if result.truncated:
        lines.append(f"To do: run again with --max-tokens {2 * result.cap}, if the server's own cap allows that many.")
        lines.append("If as many answers are cut then, run `stopline doctor`: the model may be unable to stop.")
    return lines


def _bias(bias: BiasEstimate, first_mean: float) -> list[str]:
    title = f"Bias for a mean of {bias.target_length} tokens"
    meaning = "The bias is added to each end token's logit: above 0 it shortens answers, and below 0 it lengthens them."
    if bias.eos_bias is None or bias.interval is None or bias.next_set_interval is None:
        if bias.interval is None:
            way_out = "add prompts"
        elif bias.mean_length < bias.target_length:
            way_out = "lower --target-length, loosen any stop or limit, or ask for longer answers in the prompts"
        else:
            way_out = "raise --target-length, add prompts, or ask for shorter answers in the prompts"
        return [f"{title}: the data cannot say", meaning, f"Why: {bias.unsupported}.", f"To do: {way_out}."]
    lines = [
        f"{title}: --eos-bias {bias.eos_bias:g}",
        meaning,
        "With it, the mean was {:.1f} tokens ({:.1f} to {:.1f}).".format(bias.mean_length, *bias.interval),
        "Expect a mean of {:.1f} to {:.1f} from another set of as many prompts.".format(*bias.next_set_interval),
    ]
    if bias.truncated:
        lines.append(f"Truncated with it: {counted(bias.truncated, 'answer')}. A higher cap would raise the mean.")
    if bias.eos_bias > 0 and bias.empty:
        # `min_tokens` lengthens those answers, so it needs another bias than the one that was measured.
        lines.append(f"It left {counted(bias.empty, 'answer')} empty, and those count in the mean.")
        lines.append("To do: run again with --min-tokens 1 or more, and use that flag together with the new bias.")
        return lines
    if bias.eos_bias:
        lines.append(f"To do: {_set('eos_bias', f'{bias.eos_bias:g}')}.")
    else:
        lines.append("To do: nothing. The answers have this length with no bias.")
    if bias.eos_bias > 0:
        lines.append("Read some answers first: a high bias can end them in mid-sentence.")
    if not math.isclose(bias.mean_length, first_mean):
        lines.append(f"The other figures are without this bias: run again with --eos-bias {bias.eos_bias:g} for them.")
    return lines


def _empty_answer(empty: EmptyAnswerOdds) -> list[str]:
    lines = [
        f"Empty answers: {empty.chosen or 'none'}",
        f"For {rate_text(empty.rate)} of prompts, ending at once was likelier than the model's whole answer.",
        "That share is often high in a sound model, since every token lowers an answer's probability.",
    ]
    if empty.undecided:
        cut = counted(empty.undecided, "answer")
        lines.append(f"The upper end allows for {cut} that the cap cut before this could be told.")
    if empty.chosen:
        return [*lines, f"To do: if an empty answer is never right, {_set('min_tokens', 1)}."]
    if empty.likelier:
        return [*lines, "To do: nothing, unless you rank answers by log probability. If you do, divide it by length."]
    return [*lines, "To do: nothing."]


def _stop(count: StopCount, result: Calibration) -> list[str]:
    # With an equals sign, a stop such as --- is not taken for a flag.
    use = f"""pass --stop='{count.stop.translate(_FLAG_ESCAPES)}', or send "stop": {json.dumps([count.stop])}"""
    lines = [f"Stop string {count.stop!r} occurs in {counted(count.answers, 'answer')}: {rate_text(count.rate)}"]
    if count.example:
        return [
            *lines,
            f"As a stop it would end those answers there, and remove {percent(count.text_lost)} of all the text.",
            f"One place where it occurs: {count.example!r}",
            f"To do: if the text from there on is unwanted, {use}. Otherwise choose another stop.",
        ]
    lines.append(
        f"It would have cut none of these answers. It could still cut up to {percent(count.rate.high)} of others."
    )
    if count.rate.high > result.budget.target:
        needed = answers_needed(result.budget.target, result.confidence)
        return [
            *lines,
            f"To do: use {needed} prompts or more, to show that it cuts at most {percent(result.budget.target)}.",
        ]
    return [*lines, f"To do: nothing, since that is within your {percent(result.budget.target)}. To use it, {use}."]


def _set(field: str, value: object) -> str:
    return f'pass --{field.replace("_", "-")} {value}, or send "{field}": {value}'

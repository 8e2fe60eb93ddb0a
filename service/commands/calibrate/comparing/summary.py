"""A comparison as JSON, and as text that explains each figure and says what to do about the verdict."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from service.commands.calibrate.comparing.comparison import Comparison, Ending, Example
from service.commands.calibrate.comparing.paired import Paired
from service.commands.calibrate.summary import percent, rate_text, warning_sections

JSON_VERSION = 1
CHARACTERS_SHOWN = 60
MOST_FAILURES_SHOWN = 10
# With more than this share of the answers cut, even the p90 length is only the cap.
_OFTEN_CUT = 0.1
_Row = tuple[str, str, str, str]


def as_json(result: Comparison) -> dict[str, Any]:
    return {"version": JSON_VERSION, **asdict(result)}


def as_text(result: Comparison) -> str:
    sampling = ", ".join(f"{name} {value}" for name, value in result.sampling.items())
    sections = [
        [
            f"{result.pairs} of {result.prompts} prompts answered by both; the cap was {result.cap} tokens",
            f"reference: {result.reference.model}",
            f"other: {result.other.model}",
            f"sampling: {sampling}",
        ],
        _verdict(result),
        _table(result),
        _legend(result),
        [
            f"Identical answers: {rate_text(result.identical)}",
            "A low share is no fault by itself: after one different token, two answers go their own ways.",
        ],
        _examples(result),
        _failures(result),
        *([f"note: {note}"] for note in result.notes),
        *warning_sections(result.warnings),
    ]
    return "\n\n".join("\n  ".join(lines) for lines in sections if lines)


def _verdict(result: Comparison) -> list[str]:
    if not result.differences:
        if result.unsupported:
            return ["Verdict: no difference shown", result.unsupported, "To do: add prompts, and run again."]
        advice = "nothing, if you could accept either end of each interval. Otherwise add prompts to narrow them"
        if min(result.truncation.reference, result.truncation.other) > _OFTEN_CUT:
            advice = f"run again with --max-tokens {2 * result.cap}, since too many answers were cut before their end"
        return [
            "Verdict: no difference shown",
            "That does not prove that there is none: each interval below shows how large one could still be.",
            f"To do: {advice}.",
        ]
    figures = {
        "length": (result.length.mean, "its answers are shorter", "its answers are longer"),
        "truncation": (result.truncation, "it is truncated less often", "it is truncated more often"),
    }
    for name, odds, place in (("at_end", result.at_end, "where"), ("before_end", result.before_end, "before")):
        if odds:
            less, more = (f"it is {word} likely to end {place} the reference did" for word in ("less", "more"))
            figures[name] = (odds.mean, less, more)
    lines = ["Verdict: the other model ends differently"]
    lines += [up if row.difference > 0 else down for row, down, up in map(figures.__getitem__, result.differences)]
    if same := [name for name in ("length", "truncation") if name not in result.differences]:
        lines.append(f"no difference shown in {' or '.join(same)}")
    return lines + _advice(result)


def _advice(result: Comparison) -> list[str]:
    lines, length = [], result.length
    if "truncation" in result.differences and result.truncation.difference > 0:
        lines.append("To do: run `stopline doctor` on the other model, to check that it can stop.")
    if {"length", "truncation"} & set(result.differences):
        lines.append("To do: find the other model's own budget: run calibrate on its server, without --against.")
    if "length" in result.differences and length.unit == "tokens":
        target = max(1, min(round(length.mean.reference), result.cap - 1))
        lines.append(f"Add --target-length {target} there for an eos_bias that gives it the reference's mean length.")
    return lines or [
        "To do: nothing, if the intervals for length and truncation suit you. Those two are what callers get."
    ]


def _legend(result: Comparison) -> list[str]:
    lines = [
        "How to read the table",
        "difference: the other's figure less the reference's, in points for a percentage. It may be chance if its",
        "  interval holds 0. The verdict is a little stricter, since it tests four figures at once.",
        "p90 length: nine answers in ten are no longer. An answer that was truncated is counted only up to its limit.",
        "ended by: the finish reason. EOS is the model's own end token, and MAX_TOKENS is the cap.",
    ]
    if result.before_end:
        lines += [
            "at the end: how likely each model is to stop where the reference did. Lower means that it would run on.",
            "before it: how likely each is to stop earlier in that answer. Higher means that it would stop too soon.",
            "The reference chose those endings, so mere noise makes the other look a little worse in both.",
        ]
    return lines


def _examples(result: Comparison) -> list[str]:
    lines = [
        "The prompts that differ most",
        "Shown for each answer: its finish reason and length, the two chances of an end token, and its last words.",
        *(line for example in result.most_different for line in _example(example)),
    ]
    return lines if result.most_different else []


def _table(result: Comparison) -> list[str]:
    length = result.length
    rows = [
        ("Each model's own answers", "reference", "other", f"difference ({percent(result.confidence)} interval)"),
        _row(f"  mean length, {length.unit}", length.mean),
        _row("  median length", length.median),
        _row("  p90 length", length.p90),
        _row("  truncated", result.truncation, share=True),
        *(_row(f"  ended by {name}", row, share=True) for name, row in result.finish_reasons.items()),
    ]
    if result.before_end:
        rows.append(("Chance of an end token in the reference's answers", "", "", ""))
        if result.at_end:
            rows.append(_row(f"  at the end ({result.at_end.answers} answers)", result.at_end.mean, share=True))
        rows.append(_row(f"  before it ({result.before_end.answers} answers)", result.before_end.mean, share=True))
    width = max(len(title) for title, first, _, _ in rows if first)
    lines = (f"{title:{width}}  {first:>9}  {second:>9}  {change}".rstrip() for title, first, second, change in rows)
    return ["\n".join(lines)]


def _row(title: str, figure: Paired, share: bool = False) -> _Row:
    scale, unit, places = (100, "%", 2) if share else (1, "", 1)
    first, second = (f"{scale * value:.{places}f}{unit}" for value in (figure.reference, figure.other))
    interval = " to ".join(f"{scale * end:+.{places}f}" for end in figure.interval or ()) or "too few prompts"
    return title, first, second, f"{scale * figure.difference:+.{places}f} ({interval})"


def _example(example: Example) -> list[str]:
    asked = repr(example.prompt[:CHARACTERS_SHOWN]) + "..." * (len(example.prompt) > CHARACTERS_SHOWN)
    return [
        f"line {example.line}: {asked}",
        f"  reference: {_ending(example.reference)}",
        f"  other:     {_ending(example.other)}",
    ]


def _ending(ending: Ending) -> str:
    odds = ((ending.at_end, "at the end"), (ending.before_end, "before"))
    facts = [f"{ending.reason} at {ending.length}", *(f"{p:.1%} {where}" for p, where in odds if p is not None)]
    return f"{', '.join(facts)}: {'...' * (len(ending.text) > CHARACTERS_SHOWN)}{ending.text[-CHARACTERS_SHOWN:]!r}"


def _failures(result: Comparison) -> list[str]:
    lines = [f"line {one.line}, the {one.model} model, {one.stage}: {one.error}" for one in result.failures]
    if (more := len(lines) - MOST_FAILURES_SHOWN) > 0:
        lines[MOST_FAILURES_SHOWN:] = [f"and {more} more, which --json lists"]
    way_out = "To do: mend these causes and run again. The figures above leave these calls out."
    return [f"Failed calls: {len(result.failures)}", *lines, way_out] if lines else []

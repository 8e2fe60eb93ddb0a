"""A comparison as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from service.commands.calibrate.comparing.comparison import Comparison, Ending, Example
from service.commands.calibrate.comparing.paired import Paired
from service.commands.calibrate.summary import MOST_WARNINGS_SHOWN, percent, rate_text

JSON_VERSION = 1
CHARACTERS_SHOWN = 60
MOST_FAILURES_SHOWN = 10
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
        [f"Identical answers: {rate_text(result.identical)}"],
        ["The prompts that differ most", *(line for example in result.most_different for line in _example(example))]
        * bool(result.most_different),
        _failures(result),
        *([f"note: {note}"] for note in result.notes),
        *([f"warning: {warning}"] for warning in result.warnings[:MOST_WARNINGS_SHOWN]),
    ]
    return "\n\n".join("\n  ".join(lines) for lines in sections if lines)


def _verdict(result: Comparison) -> list[str]:
    if not result.differences:
        cause = result.unsupported or "that is no proof of none: the intervals say how large one could still be"
        return ["Verdict: no difference shown", cause]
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
    return lines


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
    return [f"Failed calls: {len(result.failures)}", *lines] if lines else []

"""What the counts say, in words that the terminal and the page share, and as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from service.commands.report import group_tables
from service.commands.report import tally as counts
from service.commands.report.contrasts import Comparison
from service.commands.report.shares import TruncatedShare
from service.commands.report.tally import Tally
from service.commands.report.tool_calls import CallCount, CallTally
from service.commands.report.wording import counted, percent, rate_in_words, visible

# Each outcome's label, and whether it leaves the caller without a whole answer.
PARTS = {
    counts.COMPLETE: ("Complete", False),
    counts.ANSWER_CUT: ("Answer cut", True),
    counts.THINKING_CUT: ("Thinking cut, so no answer", True),
    counts.CLOSED_COMPLETE: ("Thinking closed early, answer complete", False),
    counts.CLOSED_CUT: ("Thinking closed early, answer cut", True),
    counts.NEVER_CLOSED: ("Ended while thinking, so no answer", True),
}
_ADVICE = {
    "MAX_TOKENS": "reached `max_tokens`. Run `stopline calibrate` to find a value that fits, and `stopline doctor` to "
    "check that the model can stop.",
    "CONTEXT": "filled the context window, so a larger `max_tokens` will not help. Shorten the prompts, or raise "
    "the server's `--max-context`.",
    "TIME": "ran out of time. Raise `max_time_ms` or the deadline, or check whether requests queue at the server.",
    "REPETITION": "got stuck in a loop. Try a higher temperature or a repetition penalty, not a larger `max_tokens`.",
    "CANCELLED": "ended because the caller cancelled.",
    "SHUTDOWN": "ended because the server shut down. The stopline client resumes such answers on another replica.",
}


@dataclass(frozen=True)
class GateResult:
    """Whether the truncation rate is within --max-truncation."""

    outcome: Literal["passed", "failed", "undecided"]
    limit: float
    text: str


def judge(tally: Tally, limit: Fraction) -> GateResult:
    """The gate passes only if it would still pass with every damaged line counted as truncated."""
    rows, cut, allowed = tally.all.rows, tally.all.truncated, f"{float(limit * 100):g}%"
    if cut > limit * rows:
        return GateResult("failed", float(limit), f"{cut:,} of {rows:,} truncated is above the limit of {allowed}")
    if cut + tally.damaged > limit * (rows + tally.damaged):
        return GateResult("undecided", float(limit), f"the damaged lines could take the rate above {allowed}")
    return GateResult("passed", float(limit), f"{cut:,} of {rows:,} truncated is within the limit of {allowed}")


def reasons(tally: Tally) -> list[tuple[str, TruncatedShare]]:
    return sorted(tally.reasons.items(), key=lambda item: (-item[1].rows, item[0]))


def advice(tally: Tally) -> list[str]:
    """What to do about each kind of bad ending. Names of commands and fields are in backticks."""
    lines = [f"{_answers(share.rows)} {_ADVICE[reason]}" for reason, share in reasons(tally) if reason in _ADVICE]
    if cut := tally.parts[counts.THINKING_CUT]:
        lines.append(
            f"{_answers(cut)} ended while the model was still thinking. `--answer-reserve` keeps tokens for the answer."
        )
    lines += _advice_on_calls(tally.calls)
    if tally.empty:
        lines.append(f"{_answers(tally.empty)} had no text at all. Try `--min-tokens`, or a negative `--eos-bias`.")
    return lines


def _answers(count: int) -> str:
    return counted(count, "answer")


def _advice_on_calls(calls: CallTally) -> list[str]:
    if not calls.all.cut:
        return []
    lines = [f"{_answers(calls.all.cut)} ended inside a tool call, so that call was not delivered."]
    if worst := calls.most_cut():
        name, count = worst
        lines[0] += f" Most often cut: `{name}`, in {count.cut:,} of its {count.begun:,} calls."
    if calls.cut_after_a_call:
        lines.append(
            f"{calls.cut_after_a_call:,} of those had delivered an earlier call. A caller that runs it without "
            "checking `truncated` does only part of what the model set out to do."
        )
    return lines


def call_table(tally: Tally) -> list[tuple[str, CallCount]]:
    return [("All tools", tally.calls.all), *tally.calls.table()] if tally.calls.all.begun else []


def warnings(tally: Tally) -> list[str]:
    lines, scores = [f"left out {damage}" for damage in tally.first_damage], tally.scores
    if more := tally.damaged - len(lines):
        lines.append(f"left out {more:,} more damaged lines")
    if scores.unreadable:
        lines.append(f"{scores.unreadable:,} unreadable scores were left out, the first at {scores.first_unreadable}")
    if scores.out_of_range:
        lines.append(f"some scores are outside {scores.low:g} to {scores.high:g}: pass --score-range to get bounds")
    if len(tally.models) > 1:
        lines.append("the rows are from more than one model: --by model counts each apart")
    if tally.groups.too_many_columns:
        lines.append("the rows have too many columns to compare them all: name the ones that matter with --by")
    return [visible(line) for line in lines]


def score_table(tally: Tally) -> list[tuple[str, str]]:
    scores = tally.scores
    groups = (("All rows", None), ("Complete rows", False), ("Truncated rows", True))
    table = [
        (f"{name} ({scores.rows if cut is None else scores.count(cut):,})", f"{mean:.3f}")
        for name, cut in groups
        if (mean := scores.mean(cut)) is not None
    ]
    if bounds := scores.bounds():
        table.append(("Range if none were truncated", f"{bounds[0]:.3f} to {bounds[1]:.3f}"))
    return table


def as_text(tally: Tally, comparison: Comparison, gate: GateResult | None) -> str:
    def line_of(name: str, rows: int) -> tuple[str, str]:
        return name, f"{rows:>9,} {percent(rows / tally.all.rows):>7}"

    endings = [line_of(reason, share.rows) for reason, share in reasons(tally)]
    parts = [line_of(name, tally.parts[part]) for part, (name, _) in PARTS.items() if tally.parts[part]]
    lengths = (("Median", 0.5), ("95th percentile", 0.95), ("Longest", 1.0))
    tables = {
        "Endings": endings + ([line_of("Truncated at a clean end (landed)", tally.landed)] if tally.landed else []),
        "Output tokens": [(name, f"{tally.length_at(fraction):>9,}") for name, fraction in lengths],
        "Thinking and answer": parts if tally.thinking else [],
        "Tool calls": [
            (name, f"{count.delivered:>9,} delivered, {count.cut:,} cut") for name, count in call_table(tally)
        ],
        "Mean score": [(name, f"{value:>9}") for name, value in score_table(tally)],
    }
    width = max(len(name) for table in tables.values() for name, _ in table)
    lead = rate_in_words(tally.all)
    if comparison.findings:
        lead = f"{group_tables.plain(group_tables.headline(comparison.findings[0]))}\nIn all, {lead}"
    blocks = [lead, *map(group_tables.as_text, comparison.tables())]
    blocks += [group_tables.no_finding(comparison)]
    blocks += [
        "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in table)])
        for title, table in tables.items()
        if table
    ]
    blocks += ["\n".join(advice(tally)), f"Gate {gate.outcome}: {gate.text}" if gate else ""]
    return "\n\n".join(filter(None, blocks))


def as_json(tally: Tally, comparison: Comparison, gate: GateResult | None) -> dict[str, Any]:
    scores = tally.scores
    means = {"mean": scores.mean(), "mean_complete": scores.mean(False), "mean_truncated": scores.mean(True)}
    return {
        "version": 1,
        "groups": [group_tables.as_json(table) for table in comparison.findings],
        "by": [group_tables.as_json(table) for table in comparison.requested],
        "rows": tally.all.rows,
        "truncated": tally.all.truncated,
        "truncation_rate": tally.all.rate,
        "truncation_interval": tally.all.interval(),
        "landed": tally.landed,
        "empty": tally.empty,
        "damaged_lines": tally.damaged,
        "reasons": {reason: share.rows for reason, share in reasons(tally)},
        "parts": {part: tally.parts[part] for part in PARTS},
        "output_tokens": {"median": tally.length_at(0.5), "p95": tally.length_at(0.95), "max": tally.length_at(1)},
        "score": {"rows": scores.rows, **means, "bounds": scores.bounds()} if scores.rows else None,
        "tool_calls": tally.calls.as_json() if tally.calls.all.begun else None,
        "gate": {"outcome": gate.outcome, "max_truncation": gate.limit} if gate else None,
    }

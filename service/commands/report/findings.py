"""What the counts say, in words that the terminal and the page share, and as JSON."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

from service.commands.report import tally as counts
from service.commands.report.tally import Tally, TruncatedShare
from service.commands.report.tool_calls import CallCount, CallTally

# Each with whether it leaves the caller without a whole answer.
PARTS = {
    counts.COMPLETE: ("Complete", False),
    counts.ANSWER_CUT: ("Answer cut", True),
    counts.THINKING_CUT: ("Thinking cut, so no answer", True),
    counts.CLOSED_COMPLETE: ("Thinking closed early, answer complete", False),
    counts.CLOSED_CUT: ("Thinking closed early, answer cut", True),
    counts.NEVER_CLOSED: ("Ended while thinking, so no answer", True),
}
_ADVICE = {
    "MAX_TOKENS": "ran out of budget. `stopline calibrate` finds one that fits, and `stopline doctor` finds a model "
    "that does not stop.",
    "CONTEXT": "filled the context. A larger budget will not help: shorten the prompts, or serve a longer context.",
    "TIME": "ran out of time. Raise `max_time_ms` or the deadline, or look for a queue at the server.",
    "REPETITION": "fell into a loop. Try sampling or a repetition penalty, not a larger budget.",
    "CANCELLED": "ended because the caller cancelled.",
    "SHUTDOWN": "ended in a shutdown. The stopline client carries these on at another replica.",
}


@dataclass(frozen=True)
class GateResult:
    """Whether the truncation rate is within --max-truncation."""

    outcome: Literal["passed", "failed", "undecided"]
    limit: float
    text: str


def percent(rate: float) -> str:
    """Never 0% or 100% for what is not."""
    digits = 1
    while 0 < rate < 1 and digits < 8 and (rate * 100 < 10 ** (1 - digits) or round(rate * 100, digits) == 100):
        digits += 1
    return f"{rate * 100:.{digits}f}".rstrip("0").rstrip(".") + "%"


def rate_in_words(share: TruncatedShare) -> str:
    low, high = share.interval()
    return (
        f"{share.truncated:,} of {share.rows:,} truncated: {percent(share.rate)} "
        f"(95% interval {percent(low)} to {percent(high)})"
    )


def judge(tally: Tally, limit: Fraction) -> GateResult:
    """A gate passes only if it would whatever the damaged lines had said."""
    rows, cut, allowed = tally.all.rows, tally.all.truncated, f"{float(limit * 100):g}%"
    if cut > limit * rows:
        return GateResult("failed", float(limit), f"{cut:,} of {rows:,} is above the limit of {allowed}")
    if cut + tally.damaged > limit * (rows + tally.damaged):
        return GateResult("undecided", float(limit), f"the damaged lines could take the rate above {allowed}")
    return GateResult("passed", float(limit), f"{cut:,} of {rows:,} is within the limit of {allowed}")


def reasons(tally: Tally) -> list[tuple[str, TruncatedShare]]:
    return sorted(tally.reasons.items(), key=lambda item: (-item[1].rows, item[0]))


def advice(tally: Tally) -> list[str]:
    """Names of commands and fields are in backticks."""
    lines = [f"{share.rows:,} {_ADVICE[reason]}" for reason, share in reasons(tally) if reason in _ADVICE]
    if cut := tally.parts[counts.THINKING_CUT]:
        lines.append(f"{cut:,} never got past their thinking. `--answer-reserve` keeps room for the answer.")
    lines += _advice_on_calls(tally.calls)
    if tally.empty:
        lines.append(f"{tally.empty:,} ended before their first word. Try `--min-tokens`, or a negative `--eos-bias`.")
    return lines


def _advice_on_calls(calls: CallTally) -> list[str]:
    if not calls.all.cut:
        return []
    lines = [f"{calls.all.cut:,} ended inside a tool call, so that call was not delivered."]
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
        lines.append("the rows are from more than one model, and are counted together")
    return lines


def score_table(tally: Tally) -> list[tuple[str, str]]:
    scores = tally.scores
    groups = (("All rows", None), ("Without truncated rows", False), ("Truncated rows", True))
    table = [
        (f"{name} ({scores.rows if cut is None else scores.count(cut):,})", f"{mean:.3f}")
        for name, cut in groups
        if (mean := scores.mean(cut)) is not None
    ]
    if bounds := scores.bounds():
        table.append(("Had none been truncated", f"{bounds[0]:.3f} to {bounds[1]:.3f}"))
    return table


def as_text(tally: Tally, gate: GateResult | None) -> str:
    def counted(name: str, rows: int) -> tuple[str, str]:
        return name, f"{rows:>9,} {percent(rows / tally.all.rows):>7}"

    endings = [counted(reason, share.rows) for reason, share in reasons(tally)]
    parts = [counted(name, tally.parts[part]) for part, (name, _) in PARTS.items() if tally.parts[part]]
    lengths = (("Median", 0.5), ("95th percentile", 0.95), ("Longest", 1.0))
    tables = {
        "Endings": endings + ([counted("Landed, of those truncated", tally.landed)] if tally.landed else []),
        "Output tokens": [(name, f"{tally.length_at(fraction):>9,}") for name, fraction in lengths],
        "Thinking and answer": parts if tally.thinking else [],
        "Tool calls": [
            (name, f"{count.delivered:>9,} delivered, {count.cut:,} cut") for name, count in call_table(tally)
        ],
        "Score": [(name, f"{value:>9}") for name, value in score_table(tally)],
    }
    width = max(len(name) for table in tables.values() for name, _ in table)
    blocks = [rate_in_words(tally.all)]
    blocks += [
        "\n".join([title, *(f"  {name:<{width}}  {value}" for name, value in table)])
        for title, table in tables.items()
        if table
    ]
    blocks += ["\n".join(advice(tally)), f"Gate {gate.outcome}: {gate.text}" if gate else ""]
    return "\n\n".join(filter(None, blocks))


def as_json(tally: Tally, gate: GateResult | None) -> dict[str, Any]:
    scores = tally.scores
    means = {"mean": scores.mean(), "mean_complete": scores.mean(False), "mean_truncated": scores.mean(True)}
    return {
        "version": 1,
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

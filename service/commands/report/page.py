"""The HTML page. All that comes from a row is escaped by the template, and the page's policy allows no script."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2

from service.commands.report import charts, findings, group_tables, wording
from service.commands.report.contrasts import Comparison
from service.commands.report.rows import UNNAMED, AnswerRecord, tool_name
from service.commands.report.tally import Tally

# Of a long output the end is kept, since that is what the page is about.
_MOST_TOKENS, _MOST_CHARACTERS, _MOST_PROMPT_CHARACTERS = 600, 3000, 300
_MOST_CALLS, _MOST_CALL_CHARACTERS = 10, 600
# Probabilities are drawn on a log scale, from 10**-DECADES to 1.
DECADES = 12
_VISIBLE = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"} | {0x7F: 0x2421}


@dataclass(frozen=True)
class TracedToken:
    text: str
    probability: float

    @property
    def height(self) -> float:
        return max(0.0, 1 + math.log10(max(self.probability, 1e-30)) / DECADES)

    @property
    def shade(self) -> int:
        return sum(self.probability >= least for least in (0.001, 0.01, 0.1, 0.5))


@dataclass(frozen=True)
class SampleOutput:
    row: AnswerRecord
    name: str
    prompt: str
    thinking: str
    text: str
    tokens: list[TracedToken]
    tokens_left_out: int
    calls: list[str]
    calls_left_out: int
    cut_call: str | None


def render(tally: Tally, comparison: Comparison, names: Sequence[str], gate: findings.GateResult | None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: round(value, 2) if isinstance(value, float) else value,
    )
    environment.filters |= {"percent": wording.percent, "visible": wording.visible, "count": "{:,}".format}
    ends = (tally.timeline.first, tally.timeline.last) if tally.timeline.shares else ()
    days = sorted({f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d}" for time in ends})
    return environment.get_template("page.html").render(
        tally=tally,
        comparison=comparison,
        names=names,
        days=days,
        gate=gate,
        findings=findings,
        group_tables=group_tables,
        wording=wording,
        charts=charts,
        decades=DECADES,
        unnamed=UNNAMED,
        samples=[_sample(row) for row in tally.samples()],
    )


def _sample(row: AnswerRecord) -> SampleOutput:
    fields = row.fields
    match fields:
        case {"prompt": str(prompt)} | {"messages": [*_, {"content": str(prompt)}]}:
            pass
        case _:
            prompt = ""
    tokens = _tokens(fields.get("pieces"), fields.get("eos_probabilities"))
    calls = fields["tool_calls"] if isinstance(fields.get("tool_calls"), list) else []
    return SampleOutput(
        row,
        name=_end(str(fields.get("id", row.line)), 60),
        prompt=_end(prompt, _MOST_PROMPT_CHARACTERS),
        thinking=_end(str(fields.get("reasoning_text") or ""), _MOST_CHARACTERS),
        text=_end(fields["text"], _MOST_CHARACTERS),
        tokens=tokens[-_MOST_TOKENS:],
        tokens_left_out=max(0, len(tokens) - _MOST_TOKENS),
        calls=[f"{tool_name(call)}({_call_text(call, 'arguments')})" for call in calls[:_MOST_CALLS]],
        calls_left_out=max(0, len(calls) - _MOST_CALLS),
        cut_call=None if row.cut_call is None else _call_text(fields.get("cut_call"), "text"),
    )


def _call_text(call: Any, key: str) -> str:
    return _end(str(call.get(key, "")), _MOST_CALL_CHARACTERS) if isinstance(call, dict) else ""


def _tokens(pieces: Any, probabilities: Any) -> list[TracedToken]:
    if not isinstance(pieces, list) or not isinstance(probabilities, list) or len(pieces) != len(probabilities):
        return []
    if not all(isinstance(value, int | float) and 0 <= value < 1.01 for value in probabilities):
        return []
    pairs = zip(pieces, probabilities, strict=True)
    return [TracedToken(_end(str(piece), _MOST_CHARACTERS), min(1.0, value)) for piece, value in pairs]


def _end(text: str, most: int) -> str:
    return (text if len(text) <= most else f"…{text[-most:]}").translate(_VISIBLE)

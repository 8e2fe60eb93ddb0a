"""An examination as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from service.commands.doctor.call_probe import CallProbe
from service.commands.doctor.examination import Examination
from service.commands.doctor.probes import ProbeChat
from service.model.finding import Finding
from stopping.errors import excerpt

JSON_VERSION = 1
SHOWN_CHARACTERS = 50


def as_json(result: Examination) -> dict[str, Any]:
    return {"version": JSON_VERSION, "passed": result.passed, **asdict(result)}


def as_text(result: Examination) -> str:
    tokens = [f"{entry.token_id} {entry.text!r}: {', '.join(entry.sources)}" for entry in result.end_tokens]
    sections = {
        f"End tokens of {result.model}, each with its id and the places that name it": tokens or ["none"],
        "Probe chats, each with its finish reason (a sound model ends most with EOS, its end token)": [
            _probe(probe) for probe in result.probes
        ],
        "Tool calls (for information: many sound models never call a tool)": [
            *_tool_support(result),
            *map(_call_probe, result.call_probes),
        ],
        "Notes (these fail nothing)": result.notes,
        "Findings": [_finding(finding, finding.kind in result.accepted) for finding in result.findings],
    }
    count = len(result.findings)
    outcome = "Passed" if result.passed else "FAILED" if result.error is None else "NOT FINISHED"
    verdict = f"{outcome}: {count or 'no'} finding{'s' * (count != 1)}"
    return "\n\n".join([*("\n  ".join([title, *lines]) for title, lines in sections.items() if lines), verdict])


def _probe(probe: ProbeChat) -> str:
    answer = excerpt(probe.answer, SHOWN_CHARACTERS)
    return f"{probe.reason:<10} {probe.tokens:>4} tokens  {probe.question:<37} {answer}"


def _tool_support(result: Examination) -> list[str]:
    if result.tool_syntax:
        return [f"syntax: {result.tool_syntax}", *filter(None, [result.tool_note])]
    way_out = "if you know the syntax, serve with --tool-syntax"
    return [f"refused: {result.tool_note}", way_out] if result.tool_note else []


def _call_probe(probe: CallProbe) -> str:
    if probe.refusal:
        outcome = f"the probe was refused: {probe.refusal}"
    elif probe.call:
        outcome = f"called {excerpt(probe.call, 2 * SHOWN_CHARACTERS)}"
    elif probe.choice == "required" and probe.reason == "MAX_TOKENS":
        outcome = "the budget ran out before the call was complete: raise --probe-tokens to see it"
    else:
        outcome = f"no call; it ended with {probe.reason}, and said {excerpt(probe.answer, SHOWN_CHARACTERS)}"
    return f"with choice {probe.choice}: {outcome}"


def _finding(finding: Finding, accepted: bool) -> str:
    return f"[{finding.kind}{', accepted' * accepted}] {finding.problem}\n    fix: {finding.fix}"

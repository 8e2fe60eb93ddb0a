"""Batch results and request logs, read a line at a time into checked `AnswerRecord`s."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from service.commands.batch.results import FORMAT, VERSION
from service.commands.prompts import BadInput, read_lines

# The newest version that this module can read. It is not imported from the server, so that a new version there fails a
# test until this module can read it too.
REQUEST_LOG_VERSION = 1
_REASON = re.compile(r"[A-Z_]{1,32}")
# A tool's name cannot contain brackets, so these never clash with one.
UNNAMED, NOT_LOGGED = "(cut before its name)", "(name not logged)"
_LONGEST_TOOL_NAME = 128
_LAST_TIME = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


@dataclass(slots=True)
class AnswerRecord:
    """How one answer ended, from a line of batch results or of a request log."""

    path: Path
    line: int
    reason: str
    truncated: bool
    landed: bool
    reasoning_cut: bool
    reasoning_open: bool
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    budget: int
    # When the answer ended, as a Unix time, and how long that was after the request arrived.
    ended: float | None
    seconds: float | None
    # How many calls were delivered, by tool, and the tool of the one that was cut.
    calls: dict[str, int]
    cut_call: str | None
    # The whole line, unchecked.
    fields: dict[str, Any]


def read_rows(path: Path) -> Iterator[AnswerRecord | BadInput]:
    """Yields a `BadInput` for each damaged line. Raises one if the file is unreadable, too new, or has no good line."""
    first_damage, any_rows = None, False
    for number, line in read_lines(path):
        if line.isspace() or not line:
            continue
        try:
            row = _row(path, number, line)
        except ValueError as error:
            damage = BadInput(f"{path}:{number}: {error}")
            first_damage = first_damage or damage
            yield damage
        else:
            any_rows = True
            yield row
    if first_damage and not any_rows:
        raise BadInput(f"{first_damage}; give the JSON Lines that `stopline batch` or a server's --request-log wrote")


def tool_name(call: Any) -> str:
    match call:
        case {"name": str(name)}:
            # The server allows no other characters, but a file can hold anything, and this goes to a terminal.
            return re.sub(r"[^\w.:/-]", "\ufffd", name[:_LONGEST_TOOL_NAME]) or UNNAMED
    raise ValueError("a tool call has no name")


def _row(path: Path, number: int, line: str) -> AnswerRecord:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("not a whole line of JSON") from None
    if not isinstance(fields, dict) or not fields.get("version"):
        raise ValueError("not an object with a format version")
    version = _count(fields, "version")
    kind, newest = ("results", VERSION) if fields.get("format") == FORMAT else ("a request log", REQUEST_LOG_VERSION)
    if version > newest:
        raise BadInput(f"{path}:{number}: {kind} of version {version}; this stopline reads up to {newest}: upgrade it")
    reason = fields.get("reason")
    if not isinstance(reason, str) or not _REASON.fullmatch(reason):
        raise ValueError("it has no reason")
    return AnswerRecord(
        path,
        number,
        reason,
        _flag(fields, "truncated"),
        _flag(fields, "landed", False),
        _flag(fields, "reasoning_cut", False),
        _flag(fields, "reasoning_open", False),
        _count(fields, "prompt_tokens"),
        _count(fields, "completion_tokens"),
        _count(fields, "reasoning_tokens", 0),
        _count(fields, "token_limit" if fields.get("max_tokens") is None else "max_tokens"),
        _time(fields.get("time")),
        _seconds(fields.get("seconds")),
        *_calls(fields),
        fields,
    )


def _flag(fields: dict[str, Any], name: str, default: bool | None = None) -> bool:
    if not isinstance(value := fields.get(name, default), bool):
        raise ValueError(f"{name} is not true or false")
    return value


def _count(fields: dict[str, Any], name: str, default: int | None = None) -> int:
    value: Any = fields.get(name, default)
    # A trip through a data frame turns 12 into 12.0.
    if type(value) not in (int, float) or not 0 <= value < 2**32 or value % 1:
        raise ValueError(f"{name} is {json.dumps(value)[:40]}, not a count")
    return int(value)


def _calls(fields: dict[str, Any]) -> tuple[dict[str, int], str | None]:
    """The calls delivered, by tool, and the tool of a cut call. A request log has only counts, and no tool's name."""
    calls, cut = fields.get("tool_calls"), fields.get("cut_call")
    if isinstance(calls, list):
        return Counter(map(tool_name, calls)), None if cut is None else tool_name(cut)
    if calls is None:
        return {}, None
    count, was_cut = _count(fields, "tool_calls"), _flag(fields, "call_cut", False)
    return {NOT_LOGGED: count} if count else {}, NOT_LOGGED if was_cut else None


def _time(value: Any) -> float | None:
    try:
        moment = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        return None
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    return seconds if 0 <= seconds < _LAST_TIME else None


def _seconds(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < _LAST_TIME else None

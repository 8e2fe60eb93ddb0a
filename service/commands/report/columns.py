"""A row's columns: their names, their values as text, and which of them could explain a truncation.

The columns are the fields of the line, the input's own columns from `extra`, and `file`. A nested value is named by its
path, as in `meta.language`. The words at the ends of an id such as `reply-07` are `id.prefix` and `id.suffix`.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from service.commands.report.rows import AnswerRecord

LONGEST_VALUE = 100
_DEEPEST = 6
# These describe the answer, so of course they differ between truncated and complete rows.
_OUTCOMES = frozenset(
    {"reason", "truncated", "landed", "status", "reasoning_cut", "reasoning_open", "text", "reasoning_text"}
    | {"matched_text", "matched_token_id", "cut_pointer", "tool_calls", "cut_call", "call_cut", "warnings"}
    | {"completion_tokens", "reasoning_tokens", "overruled_tokens", "pieces", "eos_probabilities"}
    | {"seconds", "first_token_seconds"}
)
# These identify a row, or have a chart of their own.
_NOT_COMPARED = _OUTCOMES | frozenset(
    {"format", "version", "row", "line", "id", "request_id", "digest", "seed", "prompt", "messages"}
    | {"time", "prompt_tokens", "cached_prompt_tokens", "token_limit"}
)
# stopline writes these, so two spellings are two values. Any other column may have been typed by hand.
_VERBATIM = _NOT_COMPARED | {"caller", "model", "file", "settings", "row_settings"}
# A field that someone added to a result is taken for an outcome if its name is that of a grade or of a length.
_ADDED_OUTCOME = re.compile(
    r"score|grade|correct|(?<![a-z])pass(ed)?\b|verdict|judge|reward|accura|(?<![a-z])(len|length|words|chars)(?![a-z])"
    r"|(output|total|completion)_tokens|finish|truncat|latency",
    re.IGNORECASE,
)
# The input was written before the answer, so of its columns only a grade, or a copy of an earlier outcome, is left out.
# An input's `reason` or `length` is likely to be the reason for a ticket, or the length that was asked for.
_INPUT_OUTCOME = re.compile(
    r"score|(is_)?correct|(is_|was_)?(truncated|cut)|(finish|stop)_reason"
    r"|(output|completion|answer|response)_(tokens|len|length|words|chars)|"
    + "|".join(_OUTCOMES - {"reason", "status"}),
    re.IGNORECASE,
)
# The parts of an id are runs of letters and digits. A word may have a number after it, which a hash like 3fa9c2 is not.
_ID_PART, _ID_WORD = re.compile(r"[^\W_]+"), re.compile(r"([^\W\d_]+)\d*")

# A column's name, its value, and whether it is compared without being asked for.
Cell = tuple[str, Any, bool]


class ColumnReader:
    """`by` is the columns of --by, and `score` is the field that holds a row's score."""

    def __init__(self, by: Sequence[str], score: str) -> None:
        self.requested, self._score = {loose(shortened(name)) for name in by}, score.lower()
        self._requested_fields = {name.partition(".")[0] for name in self.requested}

    def cells(self, row: AnswerRecord) -> list[Cell]:
        """Leaves out the fields in `other_names`, unless they were asked for."""
        fields, cells = row.fields, list[Cell]()
        if isinstance(extra := fields.get("extra"), dict):
            for key, value in extra.items():
                name = f"extra.{key}" if key in fields or key == "file" else key
                self._flatten(cells, name, value, key.lower() != self._score and not _is_outcome(key, added=False))
        for key, value in fields.items():
            if key in _NOT_COMPARED:
                if key in self._requested_fields:
                    self._flatten(cells, key, _of_calls(row, key, value), False)
            elif key not in ("extra", "file"):
                self._flatten(cells, key, value, key.lower() != self._score and not _is_outcome(key, added=True))
        return [*cells, *_id_words(fields.get("id")), ("file", str(row.path), True)]

    def _flatten(self, cells: list[Cell], name: str, value: Any, compared: bool, depth: int = 0) -> None:
        if not isinstance(value, dict) or depth == _DEEPEST:
            cells.append((name, value, compared))
            return
        if loose(name) in self.requested:
            cells.append((name, value, False))
        for key, inner in value.items():
            self._flatten(cells, f"{name}.{key}", inner, compared and not _is_outcome(key, added=False), depth + 1)


def other_names(row: AnswerRecord) -> set[str]:
    """The row's fields that are counted only if --by asks for them."""
    return row.fields.keys() & _NOT_COMPARED


def loose(name: str) -> str:
    """The form in which a name given to --by matches a column's."""
    return name.strip().lower().removeprefix("extra.")


def folded(column: str, value: str) -> str:
    """What the spellings of one value have in common, as "Reply " and "reply" do. It is empty for a blank."""
    if column.partition(".")[0] in _VERBATIM:
        return value
    return " ".join(unicodedata.normalize("NFKC", value).casefold().split())


def value_text(value: Any) -> str | None:
    """None for a missing value. A long value is cut, and ends in a digest so that it stays distinct."""
    if type(value) is str:
        text = value or None
    elif type(value) is int:
        text = str(value)
    elif value is None or value != value or value in ([], {}):
        text = None
    elif type(value) is float and value.is_integer() and abs(value) < 2**53:
        # A trip through a data frame turns 12 into 12.0.
        text = str(int(value))
    else:
        try:
            text = json.dumps(value, ensure_ascii=False)
        except RecursionError:
            text = "[…]"
    return text and shortened(text)


def shortened(text: str) -> str:
    if len(text) <= LONGEST_VALUE:
        return text
    return f"{text[:LONGEST_VALUE]}…{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:8]}"


@functools.lru_cache(maxsize=512)
def _is_outcome(key: str, added: bool) -> bool:
    return bool(_INPUT_OUTCOME.fullmatch(key) or (added and _ADDED_OUTCOME.search(key)))


def _id_words(row_id: Any) -> list[Cell]:
    """An id is often the only place that says what kind of prompt a row has."""
    parts = _ID_PART.findall(row_id) if isinstance(row_id, str) else []
    ends = zip(("id.prefix", "id.suffix"), parts[:1] + parts[1:][-1:], strict=False)
    return [(name, word[1], True) for name, part in ends if (word := _ID_WORD.fullmatch(part))]


def _of_calls(row: AnswerRecord, key: str, value: Any) -> Any:
    """Each call's arguments differ, so rows are grouped by how many calls they have, or by the tool that was cut."""
    if key == "tool_calls" and value is not None:
        return sum(row.calls.values())
    return row.cut_call if key == "cut_call" else value

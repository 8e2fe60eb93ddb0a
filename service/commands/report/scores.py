"""Mean scores with and without the truncated rows, and how far truncation could have moved the mean."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any

from service.commands.report.rows import AnswerRecord

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
# A decimal comma, unless it could as well mark thousands, as in 1,000.
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d+,\d+")


class ScoreTally:
    def __init__(self, field: str, match: str | None, low: float, high: float) -> None:
        self.field, self.match, self.low, self.high = field, match, low, high
        self.unreadable, self.first_unreadable, self.out_of_range = 0, "", False
        # Indexed by whether the row is truncated.
        self._rows, self._sums = [0, 0], [0.0, 0.0]

    @property
    def rows(self) -> int:
        return sum(self._rows)

    def count(self, truncated: bool) -> int:
        return self._rows[truncated]

    def mean(self, truncated: bool | None = None) -> float | None:
        rows = self.rows if truncated is None else self._rows[truncated]
        total = sum(self._sums) if truncated is None else self._sums[truncated]
        return total / rows if rows else None

    def bounds(self) -> tuple[float, float] | None:
        """The mean if every truncated answer had got the lowest score, and if every one had got the highest."""
        if self.out_of_range or not self.rows:
            return None
        kept, cut = self._sums[False], self._rows[True]
        return (kept + cut * self.low) / self.rows, (kept + cut * self.high) / self.rows

    def add(self, row: AnswerRecord) -> None:
        name = "expected" if self.match else self.field
        value = _find(row.fields, name)
        if value is None or value == "":
            return
        score = self._matches(row.fields.get("text"), value) if self.match else _number(value)
        if score is None:
            self.unreadable += 1
            cause = f"{row.path}:{row.line}: {name} {repr(value)[:40]} gives no score: write it as in 0.5"
            self.first_unreadable = self.first_unreadable or cause
            return
        self.out_of_range |= not self.low <= score <= self.high
        self._rows[row.truncated] += 1
        self._sums[row.truncated] += score

    def _matches(self, text: Any, expected: Any) -> float | None:
        options = expected if isinstance(expected, list) else [expected]
        if not isinstance(text, str) or not all(isinstance(option, str | int | float) for option in options):
            return None
        answer, wanted = _plain(text), [_plain(str(option)) for option in options]
        if self.match == "exact":
            return self.high if answer in wanted else self.low
        return self.high if any(_contains(answer, option) for option in wanted if option) else self.low


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _contains(answer: str, wanted: str) -> bool:
    """As whole words and whole numbers: 4 is not in 42, nor in 4.5."""
    return bool(re.search(rf"(?<![a-z0-9])(?<!\d[.,]){re.escape(wanted)}(?![a-z0-9]|[.,]\d)", answer))


def _find(fields: dict[str, Any], name: str) -> Any:
    """A field that a grader added to the result wins over an input column of the same name in `extra`."""
    if name in fields:
        return fields[name]
    extra, name = fields.get("extra"), name.lower()
    pairs = extra.items() if isinstance(extra, dict) else ()
    return next((value for key, value in pairs if key.lower() == name), None)


def _number(value: Any) -> float | None:
    scale = 1
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().lower()
        if value.endswith("%"):
            value, scale = value[:-1].rstrip(), 100
        value = value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else _WORDS.get(value, value)
    try:
        number = float(value) / scale
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None

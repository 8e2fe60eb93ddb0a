"""Truncation counted by each value of each column, in one pass and in bounded memory.

When a column has too many values, its rarest are forgotten to make room, so a frequent value is counted however late it
first appears. What is forgotten depends only on numbers of rows, never on truncation, so the rates stay unbiased.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from service.commands.report.columns import LONGEST_VALUE, ColumnReader, loose, other_names, shortened, value_text
from service.commands.report.rows import AnswerRecord
from service.commands.report.shares import TruncatedShare
from service.commands.report.wording import listed

MOST_VALUES, MOST_COLUMNS = 8192, 256
_MOST_VALUES_IN_ALL = 65_536
# Every so many rows, room is made for new columns and values.
_ROWS_BETWEEN_SWEEPS = 128
# A smaller group is too small to draw a conclusion from.
FEWEST_ROWS = 5


class UnknownColumn(Exception):
    """--by names a column that no row has. The message is one line, for the user."""


@dataclass(slots=True)
class Group(TruncatedShare):
    # The sum of a random number drawn for each row. Two groups have the same mark only if they hold the same rows.
    mark: int = 0

    def count(self, truncated: bool, mark: int) -> None:
        self.rows += 1
        self.truncated += truncated
        self.mark += mark

    def __add__(self, other: Group) -> Group:
        return Group(self.rows + other.rows, self.truncated + other.truncated, self.mark + other.mark)

    def __sub__(self, other: Group) -> Group:
        return Group(self.rows - other.rows, self.truncated - other.truncated, self.mark - other.mark)


def total(groups: Iterable[Group]) -> Group:
    return sum(groups, Group())


@dataclass(slots=True)
class Column:
    name: str
    # Whether it is compared without being asked for, and whether --by asks for it.
    compared: bool
    requested: bool
    # Rows whose value has been forgotten, or was never counted.
    forgotten: Group
    # Rows by their value rounded down to two figures, for a table of ranges. None once a value is not a number.
    numbers: dict[float, Group] | None
    values: dict[str, Group] = field(default_factory=dict)
    # How many rows had a value too long to be a label.
    long_values: int = 0
    last_row: int = 0

    def add(self, text: str, truncated: bool, mark: int) -> None:
        if (group := self.values.get(text)) is None:
            if len(self.values) >= MOST_VALUES:
                self.forget_rarest()
            group = self.values[text] = Group()
        group.count(truncated, mark)
        self.long_values += len(text) > LONGEST_VALUE
        if self.numbers is not None:
            if (number := _two_figures(text)) is None:
                self.numbers = None
            else:
                self.numbers.setdefault(number, Group()).count(truncated, mark)

    def forget_rarest(self) -> None:
        """Keeps the commoner half. Among equals it keeps the newer, which have had less time to recur."""
        ranked = sorted(self.values.items(), key=lambda item: item[1].rows)
        half = len(ranked) // 2
        self.forgotten += total(group for _, group in ranked[:half])
        self.values = dict(ranked[half:])


class GroupTally:
    """`by` is the columns of --by, and `score` is the field that holds a row's score."""

    def __init__(self, by: Sequence[str], score: str) -> None:
        self.all, self.too_many_columns = Group(), False
        self.columns: dict[str, Column] = {}
        self._by, self._reader, self._random = by, ColumnReader(by, score), random.Random(0)
        self._other_names: set[str] = set()
        # All rows up to the last time that a column was turned away. A column added later may have been in them.
        self._uncounted = Group()

    def add(self, row: AnswerRecord) -> None:
        cut, mark, crowded = row.truncated, self._random.getrandbits(48), False
        self.all.count(cut, mark)
        for name, value, compared in self._reader.cells(row):
            if column := self.columns.get(name) or self._column(shortened(name), compared):
                self._count(column, value, cut, mark)
            else:
                crowded = True
        if crowded:
            self.too_many_columns, self._uncounted = True, replace(self.all)
        if self._by:
            self._other_names |= other_names(row)
        if self.all.rows % _ROWS_BETWEEN_SWEEPS == 0:
            self._sweep()

    def requested(self) -> list[Column]:
        """The columns of --by, in order and each once. Raises `UnknownColumn`."""
        found = {}
        for name in map(shortened, self._by):
            alike = [column for column in self.columns.values() if loose(column.name) == loose(name)]
            if not alike:
                names = sorted(self.columns.keys() | self._other_names, key=self._listing_order)
                raise UnknownColumn(f"--by: no row has a column named {name!r}; the columns are {listed(names, 100)}")
            column = min(alike, key=lambda each: (each.name != name, each.name.lower() != name.strip().lower()))
            found[column.name] = column
        return list(found.values())

    def _listing_order(self, name: str) -> tuple[bool, bool, str]:
        return name.startswith("settings."), name in self._other_names, name

    def _count(self, column: Column, value: Any, truncated: bool, mark: int) -> None:
        # Two fields can have one name, as {"a.b": 1} and {"a": {"b": 1}} do, but a row is counted once.
        if (column.compared or column.requested) and column.last_row != self.all.rows:
            column.last_row = self.all.rows
            if text := value_text(value):
                column.add(text, truncated, mark)

    def _column(self, name: str, compared: bool) -> Column | None:
        if name in self.columns:
            return self.columns[name]
        requested = loose(name) in self._reader.requested
        if len(self.columns) >= MOST_COLUMNS and not requested and name not in ("caller", "file"):
            return None
        forgotten = Group() if requested else self._uncounted
        self.columns[name] = Column(
            name, compared, requested, forgotten, {} if requested or name == "max_tokens" else None
        )
        return self.columns[name]

    def _sweep(self) -> None:
        if len(self.columns) >= MOST_COLUMNS:
            # Such columns come from objects that are keyed by an id.
            rare = [name for name, column in self.columns.items() if _is_rare(column)]
            for name in rare:
                del self.columns[name]
            self._uncounted = replace(self.all) if rare else self._uncounted
        while sum(len(column.values) for column in self.columns.values()) > _MOST_VALUES_IN_ALL:
            max(self.columns.values(), key=lambda column: len(column.values)).forget_rarest()


def _is_rare(column: Column) -> bool:
    few = len(column.values) < FEWEST_ROWS and total(column.values.values()).rows < FEWEST_ROWS
    return few and not column.requested


def _two_figures(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not abs(number) < 1e15:
        return None
    if abs(number) < 1e-9:
        return 0.0
    step = 10.0 ** (math.floor(math.log10(abs(number))) - 1)
    return float(f"{math.floor(number / step + 1e-9) * step:.2g}")

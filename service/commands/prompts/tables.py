"""CSV as spreadsheets save it: with any of four delimiters, and perhaps with title lines above the header."""

from __future__ import annotations

import csv
import os
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Self

from service.commands.prompts.lines import LONGEST_LINE, BadInput, Line, Row, plain_name, says_something

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


class Cell(str):
    """A cell without the white space around it. `as_saved` keeps that, since a line break can be a stop string."""

    as_saved: str

    @classmethod
    def of(cls, as_saved: str) -> Self:
        cell = cls(as_saved.strip())
        cell.as_saved = as_saved
        return cell


def find_header(line: str, names: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line is a header."""
    found = []
    for delimiter in _DELIMITERS:
        try:
            columns = [
                plain_name(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
        except csv.Error:
            continue
        if any(name in columns for name in names):
            # With one column, a comma is part of the prompt, quoted or not.
            found.append((delimiter if len(columns) > 1 else _NO_DELIMITER, columns))
    return max(found, key=lambda header: len(header[1]), default=None)


def table_rows(
    path: str | os.PathLike[str], head: list[Line], rest: Iterator[Line], names: tuple[str, ...]
) -> Iterator[Row]:
    headers = ((index, find_header(line, names)) for index, (_, line) in enumerate(head))
    found = next(((index, header) for index, header in headers if header), None)
    if found is None:
        raise BadInput(
            f"{path}:{head[0][0]}: no column is named {' or '.join(names)}; the first row is "
            f"{head[0][1].strip()[:80]!r}: pass --column NAME, or --input-format text for a prompt on each line"
        )
    index, (delimiter, columns) = found
    above = head[index - 1][1].split(delimiter) if index else []
    if sum(bool(cell.strip()) for cell in above) >= len(columns) > 1:
        # A cell that happens to say "text" must not turn the rows above it into a title.
        raise BadInput(
            f"{path}:{head[index][0]}: this could be the header or a row: pass --column NAME if the header is above "
            "it, or delete the lines above it"
        )
    if twice := next((name for name in columns if name and columns.count(name) > 1), None):
        raise BadInput(f"{path}:{head[index][0]}: two columns are named {twice!r}: rename one")
    for number, cells in _records(chain(head[index + 1 :], rest), delimiter):
        if cells is None:
            yield number, 'its quotes do not pair up: put the cell in quotes, and write a quote inside it as ""'
        elif any(cells[len(columns) :]):
            yield number, f"it has {len(cells)} cells, the header {len(columns)}: quote a cell that holds {delimiter!r}"
        elif says_something("".join(cells)) and list(map(plain_name, cells)) != columns:
            cells += [""] * (len(columns) - len(cells))
            pairs = enumerate(zip(columns, cells, strict=False), 1)
            yield number, {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}


def _records(lines: Iterable[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and cells. Broken quoting gives None, and reading goes on from the next line."""
    csv.field_size_limit(LONGEST_LINE)
    source, again, taken = iter(lines), deque[Line](), list[Line]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(source, None):
            taken.append(line)
            yield line[1]

    while True:
        taken.clear()
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield taken[0][0], None
            continue
        if cells is None:
            return
        yield taken[0][0], [Cell.of(cell) for cell in cells]

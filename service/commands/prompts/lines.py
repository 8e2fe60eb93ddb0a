"""A text file as numbered lines, in whichever encoding it was saved."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from service.decoding import open_text

LONGEST_LINE = 2**24
_NOT_TEXT = {b"PK\x03\x04": "a workbook or a zip archive", b"\x1f\x8b": "compressed", b"PAR1": "a Parquet file"}

Line = tuple[int, str]
# The number of a row's first line, and either the row's fields or what is wrong with the row.
Row = tuple[int, dict[str, Any] | str]


class BadInput(Exception):
    """The message is one line that names the file, the line and the cause."""


def read_lines(path: str | os.PathLike[str]) -> Iterator[Line]:
    """Numbered lines of UTF-8, -16 or -32, with any line ends. Bytes that are not UTF-8 become lone surrogates."""
    number = 0
    try:
        with open(path, "rb") as file:
            for signature, what in _NOT_TEXT.items():
                if file.peek().startswith(signature):
                    raise BadInput(f"{path} is {what}, not text: save or unpack it as CSV or JSON Lines")
            text = open_text(file)
            while line := text.readline(LONGEST_LINE):
                number += 1
                if len(line) == LONGEST_LINE:
                    raise BadInput(f"{path}:{number}: the line is longer than {LONGEST_LINE - 1:,} characters")
                # Files joined with cat have a byte order mark at each seam.
                yield number, line.lstrip("\ufeff")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        encoding = text.encoding.upper()
        raise BadInput(f"{path}: after line {number} it is not valid {encoding}: save it as UTF-8") from None


def plain_name(name: str) -> str:
    return name.strip().lower()


def says_something(row: str) -> bool:
    """False for a blank line, and for the Markdown fence around rows that were copied out of a chat."""
    return row.strip() not in ("", "```", "```json", "```jsonl", "```csv")

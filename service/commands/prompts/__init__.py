"""Files of prompts for `batch` and `calibrate`: JSON Lines, OpenAI's batch files, CSV or plain text.

A file is read a row at a time. A fault in one row is yielded, so that the other rows still run. A fault in the whole
file is raised. `starts.py` then turns each `Prompt` into a request.
"""

from __future__ import annotations

import argparse
import json
import os
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from service.commands import start_flags
from service.commands.prompts.columns import with_column_settings
from service.commands.prompts.lines import BadInput, Line, Row, plain_name, read_lines, says_something
from service.commands.prompts.openai_rows import OpenAIRows, is_openai_row
from service.commands.prompts.rows import Prompt, check_text, plain_prompt
from service.commands.prompts.tables import find_header, table_rows

__all__ = ["BadInput", "Prompt", "add_prompt_flags", "read_lines", "read_prompts"]

# In order of preference.
PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "input", "text")
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_LINES_TO_SNIFF = 50


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts")
    add = group.add_argument
    add("--input-format", choices=("jsonl", "csv", "text"), help="default: by the file's name and first lines")
    add("--column", metavar="NAME", help=f"where the prompt is (default: the first of {', '.join(PROMPT_COLUMNS)})")
    add("--row-settings", action="store_true", help="use a row's own max_tokens, stop, sampling, format and tools")
    add = group.add_mutually_exclusive_group().add_argument
    add("--raw", action="store_true", help="send each prompt as it is, with no chat template")
    add("--system", type=start_flags.text, metavar="TEXT", help="a system message, for rows that have none")


def read_prompts(path: str | os.PathLike[str], flags: argparse.Namespace) -> Iterator[Prompt | BadInput]:
    """One item for each row that is not blank. Raises `BadInput` if the file as a whole cannot be read."""
    names = (plain_name(flags.column),) if flags.column else PROMPT_COLUMNS
    rest = read_lines(path)
    first = next((line for line in rest if line[1].strip()), None)
    if first is None:
        raise BadInput(f"{path} is empty")
    head = [first, *islice(rest, _LINES_TO_SNIFF)]
    kind = flags.input_format or _FORMATS.get(Path(path).suffix.lower()) or _sniff(head, names, bool(flags.column))
    rows: Iterator[Row]
    if kind == "csv":
        rows = table_rows(path, head, rest, names)
    elif kind == "jsonl":
        if first[1].strip() == "{" or first[1].lstrip().startswith("["):
            raise BadInput(f"{path}:{first[0]}: this is one JSON document: put each row on a line, as jq -c '.[]' does")
        rows = ((number, _json_row(line, names[0])) for number, line in chain(head, rest) if says_something(line))
    else:
        rows = ((number, {names[0]: line.strip()}) for number, line in chain(head, rest) if line.strip())
    count, openai_rows = 0, OpenAIRows(flags)
    for count, (number, row) in enumerate(rows, 1):
        try:
            if isinstance(row, str):
                raise ValueError(row)
            check_text(row)
            if is_openai_row(row, names):
                yield openai_rows.read(number, count, row)
            else:
                yield with_column_settings(plain_prompt(number, count, row, names, flags.raw), flags)
        except ValueError as error:
            yield BadInput(f"{path}:{number}: {error}")
    if not count:
        raise BadInput(f"{path} has a header and no prompts")


def _sniff(head: list[Line], names: tuple[str, ...], names_a_column: bool) -> str:
    first = head[0][1].strip()
    if first.startswith("{") and not isinstance(_json_row(first, ""), str):
        return "jsonl"
    # A spreadsheet's "Unicode text" is a table with tabs, in a file named .txt.
    tabs = any("\t" in line and find_header(line, names) for _, line in head)
    return "csv" if names_a_column or tabs or find_header(first, names) else "text"


def _json_row(line: str, name: str) -> dict[str, Any] | str:
    try:
        value = json.loads(line, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        return f"not JSON at column {error.pos + 1}: {error.msg.removesuffix(' at')}"
    except (ValueError, RecursionError):
        return "the JSON is nested too deeply, or has too long a number"
    if isinstance(value, str):
        return {name: value}
    return value if isinstance(value, dict) else f'a row must be an object, such as {{"{name}": "Hello"}}'

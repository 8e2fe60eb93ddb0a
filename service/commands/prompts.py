"""Files of prompts, as people save them: JSON Lines, CSV or plain text, read a row at a time.

A fault in one row is yielded, so that the others still run. A fault in the whole file is raised.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.commands import start_flags
from service.commands.tool_files import read_call
from service.decoding import open_text

if TYPE_CHECKING:
    from stopline.v1 import generation_pb2 as pb

# In order of preference.
PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "input", "text")
LONGEST_LINE = 2**24
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_LINES_TO_SNIFF = 50
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NOT_TEXT = {b"PK\x03\x04": "a workbook or a zip archive", b"\x1f\x8b": "compressed", b"PAR1": "a Parquet file"}

Line = tuple[int, str]
# The fields of a `ChatMessage`: role and content, and those for tools only where they are in use.
Message = dict[str, Any]
# A row's first line, and its fields or what is wrong with it.
_Row = tuple[int, dict[str, Any] | str]


class BadInput(Exception):
    """The message is one line that names the file, the line and the cause."""


@dataclass(frozen=True)
class Prompt:
    """Has `text` or `messages`. Without an id of its own, `id` is the row's number, counted from 1."""

    line: int
    id: str
    text: str | None
    messages: tuple[Message, ...] | None
    extra: dict[str, Any]


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("prompts")
    add = group.add_argument
    add("--input-format", choices=("jsonl", "csv", "text"), help="default: by the file's name and first lines")
    add("--column", metavar="NAME", help=f"where the prompt is (default: the first of {', '.join(PROMPT_COLUMNS)})")
    add = group.add_mutually_exclusive_group().add_argument
    add("--raw", action="store_true", help="send each prompt as it is, with no chat template")
    add("--system", type=start_flags.text, metavar="TEXT", help="a system message, for rows that have none")


def read_prompts(path: str | os.PathLike[str], flags: argparse.Namespace) -> Iterator[Prompt | BadInput]:
    """One item for each row that is not blank. Raises `BadInput` if the file as a whole cannot be read."""
    names = (_plain(flags.column),) if flags.column else PROMPT_COLUMNS
    rest = read_lines(path)
    first = next((line for line in rest if line[1].strip()), None)
    if first is None:
        raise BadInput(f"{path} is empty")
    head = [first, *islice(rest, _LINES_TO_SNIFF)]
    kind = flags.input_format or _FORMATS.get(Path(path).suffix.lower()) or _sniff(head, names, bool(flags.column))
    rows: Iterator[_Row]
    if kind == "csv":
        rows = _csv_rows(path, head, rest, names)
    elif kind == "jsonl":
        if first[1].strip() == "{" or first[1].lstrip().startswith("["):
            raise BadInput(f"{path}:{first[0]}: this is one JSON document: put each row on a line, as jq -c '.[]' does")
        rows = ((number, _json_row(line, names[0])) for number, line in chain(head, rest) if _says_something(line))
    else:
        rows = ((number, {names[0]: line.strip()}) for number, line in chain(head, rest) if line.strip())
    count = 0
    for count, (number, row) in enumerate(rows, 1):
        try:
            if isinstance(row, str):
                raise ValueError(row)
            yield _prompt(number, count, row, names, flags.raw)
        except ValueError as error:
            yield BadInput(f"{path}:{number}: {error}")
    if not count:
        raise BadInput(f"{path} has a header and no prompts")


def set_input(start: pb.Start, prompt: Prompt, flags: argparse.Namespace, has_chat_template: bool) -> None:
    """Text is a user's message, unless it is to be raw or the model has no chat template."""
    if prompt.text is not None and (flags.raw or not (has_chat_template or flags.system is not None)):
        start.prompt = prompt.text
        return
    messages = prompt.messages or ({"role": "user", "content": prompt.text or ""},)
    if flags.system is not None and messages[0]["role"] not in ("system", "developer"):
        messages = ({"role": "system", "content": flags.system}, *messages)
    del start.chat.messages[:]
    for message in messages:
        start.chat.messages.add(**message)


def warn_of_own_tools(path: str | os.PathLike[str], prompt: Prompt) -> str | None:
    """Files for fine-tuning give each row its tools, in a column that is carried along like any other."""
    if any(_plain(name) == "tools" and value for name, value in prompt.extra.items()):
        return f"warning: {path}:{prompt.line}: a row's own tools are not sent: --tools declares them for every row"
    return None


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


def _plain(name: str) -> str:
    return name.strip().lower()


def _says_something(row: str) -> bool:
    """Rows copied out of a chat come inside a Markdown fence."""
    return row.strip() not in ("", "```", "```json", "```jsonl", "```csv")


def _sniff(head: list[Line], names: tuple[str, ...], names_a_column: bool) -> str:
    first = head[0][1].strip()
    if first.startswith("{") and not isinstance(_json_row(first, ""), str):
        return "jsonl"
    # A spreadsheet's "Unicode text" is a table with tabs, in a file named .txt.
    tabs = any("\t" in line and _header(line, names) for _, line in head)
    return "csv" if names_a_column or tabs or _header(first, names) else "text"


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


def _header(line: str, names: tuple[str, ...]) -> tuple[str, list[str]] | None:
    """The delimiter and the columns, if the line is a header."""
    found = []
    for delimiter in _DELIMITERS:
        try:
            columns = [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error:
            continue
        if any(name in columns for name in names):
            # With one column, a comma is part of the prompt, quoted or not.
            found.append((delimiter if len(columns) > 1 else _NO_DELIMITER, columns))
    return max(found, key=lambda header: len(header[1]), default=None)


def _csv_rows(
    path: str | os.PathLike[str], head: list[Line], rest: Iterator[Line], names: tuple[str, ...]
) -> Iterator[_Row]:
    headers = ((index, _header(line, names)) for index, (_, line) in enumerate(head))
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
        elif _says_something("".join(cells)) and list(map(_plain, cells)) != columns:
            cells += [""] * (len(columns) - len(cells))
            pairs = enumerate(zip(columns, cells, strict=False), 1)
            yield number, {name or f"column {place}": cell for place, (name, cell) in pairs if name or cell}


def _records(lines: Iterable[Line], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Each record's first line and cells. After broken quoting (None), reading goes on from the very next line."""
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
        yield taken[0][0], [cell.strip() for cell in cells]


def _prompt(line: int, count: int, row: dict[str, Any], names: tuple[str, ...], raw: bool) -> Prompt:
    """Raises `ValueError` with the cause."""
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8: save the file as UTF-8") from None
    except RecursionError:
        # Newer Pythons read JSON that is deeper than they can write.
        raise ValueError("the JSON is nested too deeply") from None
    keys = {_plain(key): key for key in row}
    name = next((name for name in names if name in keys), None)
    if name is None:
        raise ValueError(f"no field is named {' or '.join(names)}; it has {list(row)[:8]}: pass --column NAME")
    value = row.pop(keys.pop(name))
    own_id, system = (row.pop(keys[key]) if key in keys else None for key in ("id", "system"))
    own_id = str(count if own_id in (None, "") else own_id)
    if name == "messages" and isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError("messages is not a JSON list") from None
    if not value or (isinstance(value, str) and not value.strip()):
        raise ValueError(f"{name} is empty")
    if not isinstance(value, str | list) or not isinstance(system, str | None):
        raise ValueError(f"{name} must be text or a list of messages, and system must be text")
    if isinstance(value, str) and "\0" in value:
        raise ValueError("it has NUL characters, as UTF-16 or a binary file has: save the file as UTF-8")
    if isinstance(value, str) and not system:
        return Prompt(line, own_id, value, None, row)
    if raw:
        raise ValueError("it is a chat, which --raw cannot send")
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": "user", "content": value}] if isinstance(value, str) else value
    return Prompt(line, own_id, None, tuple(map(_message, messages)), row)


def _message(value: Any) -> Message:
    fields = {_plain(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    role, content, calls, call_id = map(fields.get, ("role", "content", "tool_calls", "tool_call_id"))
    message = {"role": role, "content": "" if calls and content is None else content}
    if not all(isinstance(item, str) for item in message.values()):
        raise ValueError('each message must have a role and a content that are text: {"role": "user", "content": "Hi"}')
    if (calls and not isinstance(calls, list)) or not isinstance(call_id, str | None):
        raise ValueError("a message's tool_calls must be a list, and its tool_call_id must be text")
    if calls:
        message["tool_calls"] = [read_call(call) for call in calls]
    if call_id:
        message["tool_call_id"] = call_id
    # JSON in a cell can spell half a character, which no request can carry.
    json.dumps(message, ensure_ascii=False).encode()
    return message

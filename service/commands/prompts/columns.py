"""The settings in a plain row's keys or columns, under the names that a chat completion has for them.

A cell is text, so it is first turned into the JSON value that it spells. The HTTP translator then checks that value.
"""

from __future__ import annotations

import argparse
import ast
import json
import re
import warnings
from dataclasses import replace
from functools import cache
from typing import Any

from service.commands.prompts.lines import plain_name
from service.commands.prompts.rows import Prompt, RowRequest
from service.commands.prompts.tables import Cell
from service.commands.start_flags import escaped
from service.commands.tool_files import read_tools

# Other names for a setting: those of our flags and proto, and of other servers.
_ALIASES = {
    **dict.fromkeys(("max_output_tokens", "max_new_tokens"), "max_tokens"),
    **dict.fromkeys(("stop_strings", "stop_sequences"), "stop"),
    "min_new_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "json_schema": "guided_json",
}
# The type of each setting that is no field of `Sampling` or `Stopping`. `object` is JSON, and `str` stays as it is.
_OTHER_SETTINGS: dict[str, type] = {
    **dict.fromkeys(("max_completion_tokens", "thinking_token_budget", "n", "best_of", "top_logprobs"), int),
    **dict.fromkeys(("include_stop_str_in_output", "parallel_tool_calls", "land", "use_beam_search"), bool),
    **dict.fromkeys(("stop", "tool_choice", "guided_regex", "guided_grammar", "reasoning_effort"), str),
    **dict.fromkeys(("tools", "functions", "response_format", "structured_outputs", "chat_template_kwargs"), object),
    **dict.fromkeys(("guided_json", "guided_choice", "logprobs", "bad_words", "reasoning", "format"), object),
    "enable_thinking": bool,
    # Other servers' options, which the translator refuses by name unless their value asks for nothing.
    **dict.fromkeys(("typical_p", "length_penalty"), float),
    **dict.fromkeys(("num_beams", "no_repeat_ngram_size"), int),
    "do_sample": bool,
    "function_call": str,
}
# Data sets use these words for columns of their own. They are settings only where they hold a JSON object.
_OFTEN_DATA = ("reasoning", "format", "repetition")
# What data frames write for a missing value.
_MISSING = ("nan", "null", "none", "n/a", "#n/a", "na", "<na>")
_SWITCHES = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def with_column_settings(prompt: Prompt, flags: argparse.Namespace) -> Prompt:
    """The settings also stay in `extra`, so that a report can group by them. Raises `ValueError` with the cause."""
    found = {column: key for column, value in prompt.extra.items() if (key := _setting_in(column, value))}
    if not (found and flags.row_settings):
        return replace(prompt, settings=tuple(found))
    # The translators take a second to import, which a file with no settings need not pay.
    from service.commands.prompts.translation import translate

    body: dict[str, Any] = {}
    for column, key in found.items():
        value = _read_value(column, key, prompt.extra[column])
        if body.setdefault(key, value) != value:
            other = next(other for other in found if found[other] == key)
            raise ValueError(f"{other} and {column} are the same setting, with different values: give one of them")
    if "enable_thinking" in body and isinstance(variables := body.get("chat_template_kwargs", {}), dict):
        body["chat_template_kwargs"] = variables | {"enable_thinking": body.pop("enable_thinking")}
    request = RowRequest(None, body)
    translate(request, flags)
    return replace(prompt, settings=tuple(found), request=request)


@cache
def _types() -> dict[str, type]:
    """A new option in the proto is a column at once."""
    from stopline.v1 import generation_pb2 as pb

    types = {}
    for field in (*pb.Sampling.DESCRIPTOR.fields, *pb.Stopping.DESCRIPTOR.fields):
        scalars = {field.TYPE_BOOL: bool, field.TYPE_FLOAT: float, field.TYPE_UINT32: int, field.TYPE_UINT64: int}
        types[field.name] = object if field.is_repeated else scalars.get(field.type, object)
    return types | _OTHER_SETTINGS


def _setting_in(column: str, value: Any) -> str | None:
    """The setting's name in a chat completion, if the column is a setting and this row sets it."""
    key = re.sub(r"[\s-]+", "_", plain_name(column))
    key = _ALIASES.get(key, key)
    if value is None or key not in _types():
        return None
    if key in _OFTEN_DATA:
        return key if isinstance(_parsed(value) if isinstance(value, str) else value, dict) else None
    if not isinstance(value, str):
        return key
    if key == "stop":
        return key if _stop_text(value) else None
    return None if not value.strip() or (_types()[key] is not str and value.strip().lower() in _MISSING) else key


def _read_value(column: str, key: str, value: Any) -> Any:
    if isinstance(value, str):
        value = _read_stop(column, value) if key == "stop" else _read_text(column, key, value)
    if key == "tools" and value != []:
        return _read_tools(value)
    if key == "tool_choice" and isinstance(value, str):
        if value.lower() in ("auto", "required", "none"):
            return value.lower()
        return _parsed(value) if value.startswith("{") else {"type": "function", "function": {"name": value}}
    return value


def _read_text(column: str, key: str, text: str) -> Any:
    kind, word = _types()[key], text.strip().lower()
    if kind is str:
        return str(text)
    value: Any
    if kind is bool:
        value, way_out = _SWITCHES.get(word), "true or false"
    elif kind is int:
        value, way_out = _whole_number(word), "a whole number, with no separator between thousands"
    elif kind is float:
        number = re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]{1,2})?", word)
        value, way_out = number and float(word.replace(",", ".")), "a number, such as 0.5"
    else:
        value, way_out = _SWITCHES.get(word) if word.isalpha() else _parsed(text), "JSON, with straight quotes"
    if value is None:
        raise ValueError(f"{column} is {text!r:.60}: write {way_out}, or leave it empty")
    return value


def _whole_number(word: str) -> int | None:
    # "1,000" and "1.000" are a thousand in one country and 1 in another.
    if whole := re.fullmatch(r"([-+]?[0-9]{1,30})([.,]0{1,2}|[.,]0{4,})?", word):
        return int(whole[1])
    if re.fullmatch(r"[-+]?[0-9]+([.,][0-9]*)?e[-+]?[0-9]{1,2}", word):
        number = float(word.replace(",", "."))
        # Spreadsheets round a number of 12 digits or more, so "1.2E+18" has lost digits.
        return int(number) if number.is_integer() and abs(number) < 1e11 else None
    return None


def _stop_text(text: str) -> str:
    return text.as_saved.strip(" \t") if isinstance(text, Cell) else text


def _read_stop(column: str, text: str) -> str | list[Any]:
    """A list of stop strings, or else one. A cell may spell a line break as the flag does."""
    if re.match(r"""\s*\[\s*(["'\u201c\u2018]|\]\s*$)""", text):
        if not isinstance(stops := _parsed(text), list):
            raise ValueError(f'{column} is {text!r:.60}: write one stop string, or a JSON list such as ["END", "Q:"]')
        return stops
    return escaped(_stop_text(text)) if isinstance(text, Cell) else text


def _read_tools(value: Any) -> list[dict[str, Any]]:
    """From any of the forms that --tools takes, to that of a chat completion."""
    try:
        tools = read_tools(json.dumps(value))
        schemas = [json.loads(tool["parameters"] or "null") for tool in tools]
    except (ValueError, RecursionError) as error:
        raise ValueError(f"tools: {error}") from None
    return [{"function": tool | {"parameters": schema}} for tool, schema in zip(tools, schemas, strict=True)]


def _parsed(text: str) -> Any:
    """The value of JSON, or of the Python literal that pandas writes for a list or a dict. Otherwise None."""
    try:
        return json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        if not text.lstrip().startswith(("[", "{")):
            return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None

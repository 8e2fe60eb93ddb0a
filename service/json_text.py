"""Parses and writes a caller's JSON without holding the GIL for long, or building too many objects.

Three bytes of `[],` become seventy in memory, so the values are counted before they are parsed.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from service.threads import stop_if_abandoned

# The limits on strings, lists and objects together, and on values of any kind (mostly token ids).
MAX_PARTS, MAX_VALUES = 500_000, 2_500_000
_SLICE = 1 << 17
_ITEMS_AT_ONCE = 64


class TooManyValues(ValueError):
    """The message is the rest of a sentence whose subject is the text's name: "has more than..."."""


def parse_json(text: str, parse_constant: Callable[[str], Any] | None = None) -> Any:
    """Raises `TooManyValues`, or as `json.loads` does."""
    if len(text) <= _SLICE:
        return json.loads(text, parse_constant=parse_constant)
    _count_values(text)
    # The parser lets go of the GIL only where it calls a Python function.
    return json.loads(
        text,
        parse_constant=parse_constant,
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        object_hook=lambda fields: fields,
    )


def write_json(value: object) -> str:
    """Like `json.dumps` with `ensure_ascii` off, but it releases the GIL now and then."""
    return json.dumps(_Deferred(value), ensure_ascii=False, check_circular=False, default=_Deferred.opened)


@dataclass(slots=True)
class _Deferred:
    """Wraps a value in a type that the encoder does not know. It then calls Python code, which can release the GIL."""

    value: object

    def opened(self) -> object:
        if isinstance(self.value, dict):
            return dict(zip(self.value, _deferring(self.value.values()), strict=True))
        return list(_deferring(self.value)) if isinstance(self.value, list) else self.value


def _deferring(items: Iterable[object]) -> Iterator[object]:
    for at, item in enumerate(items, start=1):
        yield item if at % _ITEMS_AT_ONCE and not isinstance(item, (list, dict)) else _Deferred(item)


def _count_values(text: str) -> None:
    at = quotes = brackets = closed = commas = 0
    while at < len(text):
        stop_if_abandoned()
        unescaped = text[at : at + _SLICE].replace("\\\\", "").replace('\\"', "")
        at += _SLICE + unescaped.endswith("\\")
        runs = unescaped.split('"')
        outside_strings = "".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        brackets += outside_strings.count("[") + outside_strings.count("{")
        closed += outside_strings.count("]") + outside_strings.count("}")
        commas += outside_strings.count(",")
        if brackets - closed > _SLICE // 2:
            raise RecursionError
        if quotes // 2 + brackets > MAX_PARTS:
            raise TooManyValues(f"has more than {MAX_PARTS} strings, lists and objects: send fewer")
        if commas >= MAX_VALUES:
            raise TooManyValues(f"has more than {MAX_VALUES} values: send fewer")

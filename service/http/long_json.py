"""Encodes JSON with long lists a slice at a time, so that it neither holds the GIL for long nor takes much memory."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from service.threads import stop_if_abandoned

Item = TypeVar("Item")

SLICE = 256


@dataclass(frozen=True, slots=True)
class EncodedList:
    # Each has some of the items, with commas between them.
    slices: tuple[bytes, ...]


JsonList = list[Any] | EncodedList


class _HasEncodedListError(TypeError):
    pass


def _refuse(value: object) -> NoReturn:
    raise (_HasEncodedListError if isinstance(value, EncodedList) else TypeError)(type(value).__name__)


# All ASCII: some readers of an event stream would take U+2028 for the end of a line.
_encode = json.JSONEncoder(separators=(",", ":"), default=_refuse).encode


def json_list(items: Sequence[Item], convert: Callable[[Item], Any] = lambda item: item) -> JsonList:
    """A list of `convert(item)`. A long one is returned already encoded, for `encode_in_pieces`."""
    if len(items) <= SLICE:
        return list(map(convert, items))
    slices = []
    for at in range(0, len(items), SLICE):
        stop_if_abandoned()
        slices.append(_encode(list(map(convert, items[at : at + SLICE])))[1:-1].encode())
    return EncodedList(tuple(slices))


def joined(*lists: JsonList) -> JsonList:
    """Concatenate lists, without copying the slices of an encoded one."""
    if not any(isinstance(part, EncodedList) for part in lists):
        return [item for part in lists if isinstance(part, list) for item in part]
    groups = (part.slices if isinstance(part, EncodedList) else (_encode(part)[1:-1].encode(),) for part in lists)
    return EncodedList(tuple(piece for group in groups for piece in group if piece))


def encode_in_pieces(value: Any) -> list[bytes]:
    """Encode JSON that may contain `EncodedList`s, as pieces to be written in order."""
    try:
        return [_encode(value).encode()]
    except _HasEncodedListError:
        return list(_pieces(value))


def _pieces(value: EncodedList | dict[str, Any] | list[Any]) -> Iterator[bytes]:
    if isinstance(value, EncodedList):
        members = [[piece] for piece in value.slices]
    elif isinstance(value, dict):
        members = [[f"{_encode(key)}:".encode(), *encode_in_pieces(item)] for key, item in value.items()]
    else:
        members = list(map(encode_in_pieces, value))
    yield b"{" if isinstance(value, dict) else b"["
    for index, member in enumerate(members):
        yield from (b",", *member) if index else member
    yield b"}" if isinstance(value, dict) else b"]"

"""Parses a gRPC message. Its fields are counted first, since two bytes on the wire can take a hundred in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from service.errors import CallError, Status
from service.json_text import MAX_VALUES
from service.threads import stop_if_abandoned

Parsed = TypeVar("Parsed", bound=Message)

# The limit grows with the context, since a replay may have an intervention at every token.
MAX_FIELDS, FIELDS_A_TOKEN = 150_000, 3
# The limit on numbers in packed lists, where one byte on the wire becomes eight.
MAX_NUMBERS, NUMBERS_A_TOKEN = MAX_VALUES, 8
_CONTINUING_BYTES = bytes(range(0x80, 0x100))
_FIXED_WIDTHS = {1: 8, 3: 0, 4: 0, 5: 4}
_VARINT, _DELIMITED = 0, 2


def parse(kind: type[Parsed], data: bytes, context: int = 0) -> Parsed:
    """Raises `CallError`."""
    most = MAX_FIELDS + FIELDS_A_TOKEN * context
    try:
        # Each field takes two bytes or more.
        if len(data) > 2 * most:
            _count_fields(kind.DESCRIPTOR, data, most, max(MAX_NUMBERS, NUMBERS_A_TOKEN * context))
        return kind.FromString(data)
    except (DecodeError, LookupError):
        cause = f"the message is not a valid {kind.__name__}: is each string UTF-8?"
        raise CallError(Status.INVALID_ARGUMENT, cause) from None


@dataclass(slots=True)
class _Seen:
    """The count for one field of the proto. It caches the descriptor's facts, which are slow to read for each value."""

    path: str
    # The field's own fields by number, or None if it is not a message.
    fields: dict[int, _Seen] | None = None
    is_packed: bool = False
    count: int = 0


def _list_fields(kind: Any, prefix: str, into: list[_Seen]) -> dict[int, _Seen]:
    """The tree of a message's fields. Unknown ones are counted under 0. No request type is recursive."""
    fields = {0: _Seen(f"{prefix}(unknown)")}
    into.append(fields[0])
    for field in kind.fields:
        fields[field.number] = seen = _Seen(prefix + field.name, is_packed=field.is_packed)
        into.append(seen)
        seen.fields = field.message_type and _list_fields(field.message_type, f"{seen.path}.", into)
    return fields


def _count_fields(kind: Any, data: bytes, most: int, most_numbers: int) -> None:
    every: list[_Seen] = []
    fields, at, end, numbers = _list_fields(kind, "", every), 0, len(data), 0
    # The messages that are open around this one: their fields, and where they end.
    around: list[tuple[dict[int, _Seen], int]] = []
    for total in range(most + 1):
        if not total % 4096:
            stop_if_abandoned()
        while at >= end:
            if not around:
                return
            fields, end = around.pop()
        tag, at = _varint(data, at)
        seen = fields.get(tag >> 3) or fields[0]
        seen.count += 1
        if (wire_type := tag & 7) not in (_VARINT, _DELIMITED):
            at += _FIXED_WIDTHS[wire_type]
            continue
        number, at = _varint(data, at)
        if wire_type == _DELIMITED and seen.fields:
            around.append((fields, end))
            fields, end = seen.fields, at + number
        elif wire_type == _DELIMITED:
            if seen.is_packed:
                numbers += len(data[at : at + number].translate(None, _CONTINUING_BYTES))
                if numbers > most_numbers:
                    raise _past(seen.path, f"{most_numbers} numbers")
            at += number
    # Blame the most frequent field. On a tie that is the list, which comes before its items' fields.
    raise _past(max(every, key=lambda seen: seen.count).path, f"{most} fields")


def _past(path: str, limit: str) -> CallError:
    path = path.removeprefix("start.")
    return CallError(Status.INVALID_ARGUMENT, f"{path} takes the message past {limit}: send fewer", field=path)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise DecodeError

"""Parsing a caller's message. Two bytes of it can take a hundred in memory, so its fields are counted first."""

from __future__ import annotations

from collections import Counter
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from service.errors import CallError, Status
from service.json_text import MAX_VALUES
from service.threads import stop_if_abandoned

Parsed = TypeVar("Parsed", bound=Message)

# And so many more for each token of the context, since a replay may have an intervention at each.
MAX_FIELDS, FIELDS_A_TOKEN = 150_000, 3
# In packed lists, where one byte becomes eight.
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


def _count_fields(kind: Any, data: bytes, most: int, most_numbers: int) -> None:
    counts: Counter[str] = Counter()
    # The messages that are open: their fields, their path, and where they end.
    inside, at, numbers = [(kind.fields_by_number, "", len(data))], 0, 0
    for seen in range(most + 1):
        if not seen % 4096:
            stop_if_abandoned()
        while inside and at >= inside[-1][2]:
            inside.pop()
        if not inside:
            return
        tag, at = _varint(data, at)
        fields, prefix, _ = inside[-1]
        field = fields.get(tag >> 3)
        counts[path := prefix + (field.name if field else "(unknown)")] += 1
        if (wire_type := tag & 7) not in (_VARINT, _DELIMITED):
            at += _FIXED_WIDTHS[wire_type]
            continue
        number, at = _varint(data, at)
        if wire_type == _DELIMITED and field and field.message_type:
            inside.append((field.message_type.fields_by_number, f"{path}.", at + number))
        elif wire_type == _DELIMITED:
            if field and field.is_packed:
                numbers += len(data[at : at + number].translate(None, _CONTINUING_BYTES))
                if numbers > most_numbers:
                    raise _past(path, f"{most_numbers} numbers")
            at += number
    # An item is counted before its own fields, so among equals the list comes first.
    raise _past(counts.most_common(1)[0][0], f"{most} fields")


def _past(path: str, limit: str) -> CallError:
    path = path.removeprefix("start.")
    return CallError(Status.INVALID_ARGUMENT, f"{path} takes the message past {limit}: send fewer", field=path)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise DecodeError

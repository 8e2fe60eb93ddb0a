"""Strict reading of a request's JSON. Every error names the field as the caller wrote it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from service.calls.validation import length_fault
from service.http.errors import Refusal, refuse
from service.json_text import TooManyValues, parse_json, write_json
from stopping.errors import excerpt

Value = TypeVar("Value")

# For `refuse_the_rest`: marks a field whose value, whatever it is, cannot change the answer.
ANY: Any = object()
_KINDS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}
_SCALARS: dict[int, type] = {
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_UINT32: int,
    FieldDescriptor.TYPE_FLOAT: float,
    FieldDescriptor.TYPE_STRING: str,
}


class Fields:
    """A JSON object whose fields are removed as they are read, so that `refuse_the_rest` finds unsupported ones.

    Null is the same as absent. The methods raise `Refusal` for a value of the wrong type.
    """

    def __init__(self, value: object, name: str = "") -> None:
        self._prefix = f"{name}." if name else ""
        self._left = {key: item for key, item in checked(name or "the body", value, dict).items() if item is not None}

    def __contains__(self, key: str) -> bool:
        return key in self._left

    def name(self, key: str) -> str:
        return self._prefix + key

    def take_any(self, key: str) -> Any:
        return self._left.pop(key, None)

    def drop(self, key: str, value: bool | str) -> None:
        """Remove the field if it has this value, which means the same as leaving it out."""
        if type(self._left.get(key)) is type(value) and self._left[key] == value:
            del self._left[key]

    def take(self, key: str, kind: type[Value]) -> Value | None:
        return checked(self.name(key), self._left.pop(key), kind) if key in self._left else None

    def need(self, key: str, kind: type[Value]) -> Value:
        if (value := self.take(key, kind)) is None:
            raise refuse(self.name(key), f"is missing: give {_KINDS[kind]}")
        return value

    def take_count(self, key: str, least: int, most: int) -> int | None:
        if (value := self.take(key, int)) is not None and not least <= value <= most:
            raise refuse(self.name(key), f"is {shown(value)} but must be from {least} to {most}")
        return value

    def take_object(self, key: str) -> Fields:
        return Fields(self._left.pop(key, {}), self.name(key))

    def take_the_rest(self) -> dict[str, Any]:
        rest, self._left = self._left, {}
        return rest

    def take_into(self, key: str, message: Message, path: str) -> None:
        """Set the field of `message` at the dotted `path`, which also says what type the value must have."""
        if key not in self._left:
            return
        *parents, last = path.split(".")
        for parent in parents:
            message = getattr(message, parent)
        field, name = message.DESCRIPTOR.fields_by_name[last], self.name(key)
        if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
            raise refuse(name, f"cannot be combined with {self.name(other)}: drop one")
        if field.message_type:
            inner, part = self.take_object(key), getattr(message, last)
            part.SetInParent()
            for inner_key in field.message_type.fields_by_name:
                inner.take_into(inner_key, part, inner_key)
            inner.refuse_the_rest()
        elif field.is_repeated:
            check_length(name, last, self._left[key])
            getattr(message, last).extend(checked_list(name, self._left.pop(key), _SCALARS[field.type]))
        else:
            setattr(message, last, _fitting(name, self._left.pop(key), _SCALARS[field.type]))

    def refuse_the_rest(
        self, harmless: Mapping[str, Any] | None = None, instead: Mapping[str, str] | None = None
    ) -> None:
        """Raise `Refusal` for any field that has not been taken.

        `harmless` lists, for each field to let pass, its no-op values or `ANY`. `instead` gives the replacement that an
        error should suggest.
        """
        for key, value in self._left.items():
            allowed = (harmless or {}).get(key, ())
            if allowed is not ANY and value not in allowed:
                way_out = "leave it out" + (f", or send {json.dumps(allowed[0])}" if allowed else "")
                way_out = f"use {instead[key]}" if instead and key in instead else way_out
                name = self.name(key if key.isidentifier() and len(key) < 60 else excerpt(key))
                raise Refusal(f"{name} is not supported: {way_out}", code="unsupported_parameter", field=name)


def parse_body(body: bytearray) -> Fields:
    """Parse a JSON body, or raise `Refusal`. It empties `body`, so that the data is not held twice."""
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
        body.clear()
        return Fields(parse_json(text, _refuse_constant))
    except TooManyValues as error:
        raise Refusal(f"the body {error}", code="request_too_large") from None
    except json.JSONDecodeError as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    except UnicodeDecodeError as error:
        raise Refusal(f"the body is not UTF-8, at byte {error.start}") from None
    except (RecursionError, ValueError):
        raise Refusal("the body has a value that is nested too deeply, or a number that is too long") from None


def checked(name: str, value: Any, kind: type[Value]) -> Value:
    """`value` as a `kind`, or a `Refusal` that names `name`."""
    # Many JSON writers do not tell 1 from 1.0.
    if kind is int and type(value) is float and value.is_integer():
        value = int(value)
    elif kind is float and type(value) is int and abs(value) < 1e300:
        value = float(value)
    if type(value) is not kind:
        raise refuse(name, f"is {shown(value)} but must be {_KINDS[kind]}")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise refuse(name, f"has half a surrogate pair at character {error.start}: send whole characters") from None
    result: Value = value
    return result


def checked_list(name: str, values: object, kind: type[Value]) -> list[Value]:
    items = checked(name, values, list)
    # A fast path, since formatting a name for each of a million token ids would take most of the time.
    if kind is int and all(type(item) is int and 0 <= item < 2**32 for item in items):
        return items
    return [_fitting(f"{name}[{index}]", value, kind) for index, value in enumerate(items)]


def check_length(name: str, key: str, values: object) -> None:
    """Refuse a list or map that is too long. `key` is its name in the proto, and `name` is the caller's."""
    if isinstance(values, list | dict) and (fault := length_fault(key, len(values))):
        raise refuse(name, fault)


def json_text(name: str, value: object) -> str:
    """A part of the body as text again, for a field of the proto that holds JSON."""
    try:
        return checked(name, write_json(value), str)
    except RecursionError:
        raise refuse(name, "is nested too deeply") from None


def shown(value: object) -> str:
    """A short form of a value, for an error message."""
    if isinstance(value, list | dict):
        return _KINDS[type(value)]
    text = json.dumps(value[:61] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:60]}..."


def _fitting(name: str, value: object, kind: type[Value]) -> Value:
    """Like `checked`, and a whole number must also fit the proto's uint32."""
    if kind is int and not 0 <= checked(name, value, int) < 2**32:
        raise refuse(name, f"is {shown(value)} but must be from 0 to {2**32 - 1}")
    return checked(name, value, kind)


def _refuse_constant(word: str) -> NoReturn:
    raise Refusal(f"the body is not JSON: {word} is not a number that JSON has")

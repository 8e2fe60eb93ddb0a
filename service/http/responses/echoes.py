"""Size limits on the request fields that a response echoes, since they stay in memory until the response ends."""

from __future__ import annotations

from typing import Any, TypeVar

from service.http.errors import refuse
from stopping.tools.definitions import MAX_TOOL_CHARACTERS

Value = TypeVar("Value")

# OpenAI's own limit on `metadata` comes to 9,216 characters.
MAX_ECHOED_CHARACTERS = 64 << 10
# Beside names, descriptions and schemas, tools have their keys, and fields that are only repeated.
MAX_ECHOED_TOOL_CHARACTERS = MAX_TOOL_CHARACTERS + (1 << 20)


def echoed(name: str, value: Value, most: int = MAX_ECHOED_CHARACTERS) -> Value:
    """Return `value`, or raise `Refusal` if its JSON would surely be longer than `most` characters."""
    size, waiting = 0, list[Any]([value])
    while waiting:
        item = waiting.pop()
        # A string has its characters, and a list or an object one at least for each item.
        size += 1 + (len(item) if isinstance(item, str | list | dict) else 0)
        if size > most:
            raise refuse(name, f"has more than {most} characters, and the response would repeat it: shorten it")
        if isinstance(item, list | dict):
            waiting += item
        if isinstance(item, dict):
            waiting += item.values()
    return value

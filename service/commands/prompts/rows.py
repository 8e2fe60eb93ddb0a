"""One row's fields as a `Prompt`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Literal

from service.commands.prompts.lines import plain_name
from service.commands.tool_files import read_call

# The fields of a `ChatMessage`: role and content, and the others only where they are in use.
Message = dict[str, Any]
Endpoint = Literal["chat/completions", "completions", "responses"]


@dataclass(frozen=True)
class RowRequest:
    """What a row asks for, as the JSON body of an HTTP request. It holds settings only under --row-settings."""

    # None for the setting columns of a plain row, whose `body` is that of a chat completion with no messages.
    endpoint: Endpoint | None
    body: dict[str, Any]
    # The model that the row names. The server's model answers the row in any case.
    model: str | None = None


@dataclass(frozen=True)
class Prompt:
    """Has `text` or `messages`. Without an id of its own, `id` is the row's number, counted from 1."""

    line: int
    id: str
    text: str | None
    messages: tuple[Message, ...] | None
    extra: dict[str, Any]
    # The names of the settings that the row has, whether or not they are used.
    settings: tuple[str, ...] = ()
    request: RowRequest | None = None


def check_text(row: dict[str, Any]) -> None:
    """Raises `ValueError` for a row that could not be written to a results file."""
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8: save the file as UTF-8") from None
    except RecursionError:
        # Newer Pythons read JSON that is deeper than they can write.
        raise ValueError("the JSON is nested too deeply") from None


def plain_prompt(line: int, count: int, row: dict[str, Any], names: tuple[str, ...], raw: bool) -> Prompt:
    """Takes the prompt, id and system message out of `row`. The rest is `extra`. Raises `ValueError`."""
    keys = {plain_name(key): key for key in row}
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
    fields = {plain_name(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    role, content, calls, call_id = map(fields.get, ("role", "content", "tool_calls", "tool_call_id"))
    if isinstance(content, list) and content:
        content = "\n".join(map(_text_part, content))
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


def _text_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise ValueError('only text is supported: each part of a content must be like {"type": "text", "text": "Hi"}')

"""Reads tools and tool calls from JSON in OpenAI's two forms, Anthropic's and MCP's.

Each is returned as the fields of its protobuf message. The server checks the names and schemas.
"""

from __future__ import annotations

import json
from typing import Any

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_READ = {"type", "name", "description", "strict", *_SCHEMA_KEYS}
# These are for a user interface, a provider's transport or the code that runs the tool. No model is shown them.
_NOT_FOR_THE_MODEL = {"title", "annotations", "icons", "execution", "outputSchema", "output_schema", "_meta", "meta"}
_NOT_FOR_THE_MODEL |= {"cache_control", "eager_input_streaming"}
# Keys beside the list of tools that are refused, since ignoring them would change the request silently.
_BESIDE_THE_LIST = {
    "tool_choice": "take it out, and pass --tool-choice",
    "function_call": "take it out, and pass --tool-choice",
    "parallel_tool_calls": "take it out, and pass --parallel-calls or --no-parallel-calls",
    "nextCursor": "this is one page of a longer list, so join the pages' tools",
}


def read_tools(text: str) -> list[dict[str, Any]]:
    """Raises `ValueError` with the cause."""
    try:
        entries = _entries(json.loads(text))
        tools = [_tool(entry, f"tool {number}") for number, entry in enumerate(entries, 1)]
        json.dumps(tools, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at line {error.lineno}, column {error.colno}: {_cause(error)}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("a \\u escape in it spells half a character") from None
    return tools


def read_call(value: Any) -> dict[str, str]:
    """A call in a chat's history, in OpenAI's form or as `stopline` writes one. Raises `ValueError`."""
    match value:
        case {"function": dict(function)}:
            value = function | {"id": value.get("id")}
    match value:
        case {"id": str(call_id), "name": str(name), "arguments": str() | dict() as arguments}:
            return {"id": call_id, "name": name, "arguments": _as_text(arguments)}
    example = '{"id": "a", "function": {"name": "add", "arguments": "{}"}}'
    raise ValueError(f"each of tool_calls must have an id, a name and arguments: {example}")


def _cause(error: json.JSONDecodeError) -> str:
    """Name the common mistakes, for which json says only that it expected a value."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    slips = {
        "it is empty": not before and not rest,
        "take out the Markdown fence": rest.startswith("```"),
        "take out the comment": rest.startswith(("//", "/*", "#")),
        "take out the trailing comma": before.endswith(",") and rest.startswith(("]", "}")),
        "put the tools in one list": error.msg == "Extra data",
    }
    return next((slip for slip, holds in slips.items() if holds), error.msg.removesuffix(" at"))


def _entries(document: Any) -> list[Any]:
    match document:
        case {"result": dict(result)}:
            document = result
    match document:
        case {"tools": entries} | {"functions": entries}:
            for key, way_out in _BESIDE_THE_LIST.items():
                if document.get(key) is not None:
                    raise ValueError(f"it has {key}: {way_out}")
        case {"name": _} | {"function": _}:
            entries = [document]
        case _:
            entries = document
    if not isinstance(entries, list) or not entries:
        raise ValueError('it holds no tools: give a list such as [{"name": "add", "parameters": {"type": "object"}}]')
    return entries


def _tool(entry: Any, where: str) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} is not an object")
    if isinstance(entry.get("function"), dict):
        entry = {key: value for key, value in entry.items() if key != "function"} | entry["function"]
    fields = {key: value for key, value in entry.items() if value is not None and key not in _NOT_FOR_THE_MODEL}
    # To Anthropic, "custom" is an ordinary tool. To OpenAI, it is one that takes free text.
    if (kind := fields.get("type", "function")) != "function" and (kind != "custom" or "input_schema" not in fields):
        raise ValueError(f"{where} has the type {kind!r:.60}: only functions can be declared, so take it out")
    if unknown := [key for key in fields if key not in _READ]:
        known = f"name, description, strict, and {' or '.join(_SCHEMA_KEYS)}"
        raise ValueError(f"{where} has the field {unknown[0]!r:.60}, which cannot be sent: a tool has {known}")
    schemas = [fields[key] for key in _SCHEMA_KEYS if key in fields]
    match {"description": "", "strict": False} | fields, schemas or [""]:
        case {"name": str(name), "description": str(description), "strict": bool(strict)}, [str() | dict() as schema]:
            return {"name": name, "description": description, "parameters": _as_text(schema), "strict": strict}
    raise ValueError(f"{where} needs a name and description that are text, one schema object, and strict true or false")


def _as_text(value: str | dict[str, Any]) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

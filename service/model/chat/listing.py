"""Prepares a request's tool definitions for one template. The result is cached, since agents resend the same tools."""

from __future__ import annotations

import json
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from service.model.chat.allowance import check_size, check_time, timed
from service.model.chat.marks import Marks, Place
from service.model.chat.own_prompt import escape_json
from service.model.chat.program import TemplateFault, Turn
from service.model.chat.template import ChatTemplate
from stopping import Tool
from stopping.errors import invalid
from stopping.tools.definitions import as_function

_LISTINGS_KEPT, _BYTES_KEPT = 32, 16 << 20
# Schema keywords that templates look for. They are never sealed, or the template would not recognise them.
_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_KEYWORDS = frozenset(
    (
        *_TYPES,
        "null",
        *("type", "title", "description", "default", "examples", "enum", "const", "nullable", "format", "pattern"),
        *("properties", "required", "additionalproperties", "items", "prefixitems", "minimum", "maximum"),
        *("anyof", "oneof", "allof", "$ref", "$defs", "definitions", "name"),
    )
)


class Listing(NamedTuple):
    """Each tool's JSON in two versions: `plain` has `Marks.wedge`, and `sealed` has `Marks.seal` and a tag."""

    names: list[str]
    plain: list[str]
    sealed: list[str]


class Listings:
    def __init__(self, template: ChatTemplate, marks: Marks) -> None:
        self._template, self._marks = template, marks
        # An LRU cache, with each entry's size. The most recently used comes last.
        self._kept: dict[tuple[Tool, ...], tuple[Listing, int]] = {}
        self._lock = threading.Lock()

    def of(self, tools: tuple[Tool, ...]) -> Listing:
        """Raises `InvalidRequest`."""
        if (kept := self._kept.get(tools)) is None:
            listing = self._make(tools)
            given = (text for tool in tools for text in (tool.name, tool.description, tool.parameters))
            kept = listing, sum(map(sys.getsizeof, (*given, *listing.plain, *listing.sealed)))
        if kept[1] <= _BYTES_KEPT // 4:
            with self._lock:
                self._kept.pop(tools, None)
                self._kept[tools] = kept
                while len(self._kept) > _LISTINGS_KEPT or sum(size for _, size in self._kept.values()) > _BYTES_KEPT:
                    del self._kept[next(iter(self._kept))]
        return kept[0]

    def _make(self, tools: tuple[Tool, ...]) -> Listing:
        marks, functions = self._marks, [as_function(tool) for tool in timed(tools)]
        lists_tools = self._template.tool_habits.lists_tools
        if lists_tools and self._fault(functions):
            functions = [self._fit(index, function) for index, function in enumerate(functions)]
        listing, size = Listing([tool.name for tool in tools], [], []), 0
        for index, function in enumerate(timed(functions)):
            tag = marks.tag(index, Place.TOOL)
            if lists_tools:
                listing.plain.append(_dump(self._marked(function, marks.wedge)))
                listing.sealed.append(_dump(self._marked(function, marks.seal, tag)))
            else:
                text = escape_json(_dump(function))
                listing.plain.append(marks.wedge(text))
                listing.sealed.append(marks.seal(text, tag))
            check_size(size := size + len(listing.sealed[-1]))
        return listing

    def _fault(self, functions: Sequence[dict[str, Any]]) -> TemplateFault | None:
        messages = self._template.habits.messages([Turn("user", "probe")])
        try:
            self._template.program.run(messages, tools=list(functions), add_generation_prompt=True)
        except TemplateFault as fault:
            return fault
        return None

    def _fit(self, index: int, function: dict[str, Any]) -> dict[str, Any]:
        if not self._fault([function]):
            return function
        simpler = function | {"function": _simplified(**function["function"])}
        if fault := self._fault([simpler]):
            raise invalid(f"tools.definitions[{index}]", f": {fault.explain('it')}")
        return simpler

    def _marked(self, function: dict[str, Any], mark: Callable[[str], str], tag: str = "") -> dict[str, Any]:
        def name(text: str) -> str:
            # Some templates take a parameter that is called "description" or "type" for the keyword, and skip it.
            return self._marks.disguise(text) if text.lower() in _KEYWORDS else mark(text)

        def schema(value: Any, key: str = "") -> Any:
            check_time()
            if isinstance(value, dict):
                if key == "properties":
                    return {name(inner): schema(item) for inner, item in value.items()}
                return {schema(inner): schema(item, inner) for inner, item in value.items()}
            if isinstance(value, list):
                return [name(item) if key == "required" and isinstance(item, str) else schema(item) for item in value]
            return mark(value) if isinstance(value, str) and value.lower() not in _KEYWORDS else value

        given = function["function"]
        marked = {"name": mark(given["name"]) + tag, "description": mark(given["description"])}
        return function | {"function": marked | {"parameters": schema(given["parameters"])}}


def _simplified(name: str, description: str, parameters: Any) -> dict[str, Any]:
    """A tool in a form that any template accepts. Each parameter keeps a description and at most one type.

    The rest of its schema is appended to the description, as JSON.
    """

    def described(text: object, schema: dict[str, Any], *shown: str) -> str:
        rest = {key: value for key, value in schema.items() if key not in shown}
        return f"{text or ''} {_dump(rest) if rest else ''}".strip()

    def parameter(given: Any) -> dict[str, str]:
        schema = given if isinstance(given, dict) else {}
        if (kind := schema.get("type")) in _TYPES:
            return {"type": kind, "description": described(schema.get("description"), schema, "type", "description")}
        return {"description": described(schema.get("description"), schema, "description")}

    schema = parameters if isinstance(parameters, dict) else {}
    properties = given if isinstance(given := schema.get("properties"), dict) else {}
    simple = {
        "type": "object",
        "properties": {key: parameter(value) for key, value in properties.items()},
        "required": required if isinstance(required := schema.get("required"), list) else [],
    }
    return {"name": name, "description": described(description, schema, *simple), "parameters": simple}


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)

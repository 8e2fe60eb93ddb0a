"""A request's tools, marked for one template. An agent sends the same tools at every turn, so the result is kept."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from service.model.chat.marks import Marks, Place
from service.model.chat.own_prompt import escape_json
from service.model.chat.program import TemplateFault, Turn
from service.model.chat.template import ChatTemplate
from stopping import Tool
from stopping.errors import invalid
from stopping.tools.definitions import as_function

_LISTINGS_KEPT, _MOST_CHARACTERS_KEPT = 32, 1 << 18
# The words by which a template finds its way in a schema. A seal would hide them.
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
    """The tools as JSON, with `Marks.wedge`, and with `Marks.seal` and a tag in each name."""

    names: list[str]
    plain: str
    sealed: str


class Listings:
    def __init__(self, template: ChatTemplate, marks: Marks) -> None:
        self._template, self._marks = template, marks
        self._kept = lru_cache(_LISTINGS_KEPT)(self._make)

    def of(self, tools: tuple[Tool, ...]) -> Listing:
        """Raises `InvalidRequest`."""
        size = sum(len(tool.name) + len(tool.description) + len(tool.parameters) for tool in tools)
        return self._kept(tools) if size <= _MOST_CHARACTERS_KEPT else self._make(tools)

    def _make(self, tools: tuple[Tool, ...]) -> Listing:
        marks, functions = self._marks, [as_function(tool) for tool in tools]
        names = [tool.name for tool in tools]
        if not self._template.tool_habits.lists_tools:
            texts = [escape_json(_dump(function)) for function in functions]
            sealed = (marks.seal(text, marks.tag(index, Place.TOOL)) for index, text in enumerate(texts))
            return Listing(names, marks.wedge(f"[{', '.join(texts)}]"), f"[{', '.join(sealed)}]")
        if self._fault(functions):
            functions = [self._fit(index, function) for index, function in enumerate(functions)]
        plain = [self._marked(function, marks.wedge) for function in functions]
        tagged = [self._marked(f, marks.seal, marks.tag(index, Place.TOOL)) for index, f in enumerate(functions)]
        return Listing(names, _dump(plain), _dump(tagged))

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
    """What any template takes: a description and at most one type for each parameter. All else is JSON in those."""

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

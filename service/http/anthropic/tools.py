"""A request's `tools` and `tool_choice`."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import ANY, Fields, json_text, shown
from service.http.translating.tools import choose_tools, listed_tools, read_function
from service.http.translating.translation import Translation

_CHOICES = {"auto": "auto", "any": "required", "tool": "required", "none": "none"}
_HARMLESS = {
    **dict.fromkeys(("cache_control", "eager_input_streaming"), ANY),
    "allowed_callers": (["direct"],),
}


def read_tools(body: Fields, into: Translation) -> None:
    deferred = []
    for tool in listed_tools(body):
        # The other types have no schema: only Anthropic's models know their arguments.
        if (kind := tool.take("type", str)) not in (None, "custom"):
            raise refuse(tool.name("type"), f"is {shown(kind)} but only tools with an input_schema are supported")
        read_function(tool, into, "input_schema")
        if examples := tool.take("input_examples", list):
            function, listed = into.rules.tools.definitions[-1], json_text(tool.name("input_examples"), examples)
            function.description = "\n\n".join(filter(None, (function.description, f"Example inputs: {listed}")))
        if tool.take("defer_loading", bool):
            deferred.append(tool.name("defer_loading"))
        tool.refuse_the_rest(_HARMLESS, {"parameters": "input_schema"})
    if deferred:
        into.warnings.append(f"{deferred[0]} does nothing, since the model sees every tool from the start")
    _read_choice(body, into)


def _read_choice(body: Fields, into: Translation) -> None:
    if "tool_choice" not in body:
        choose_tools(into)
        return
    choice = body.take_object("tool_choice")
    if (kind := choice.need("type", str)) not in _CHOICES:
        raise refuse(choice.name("type"), f"is {shown(kind)}: use one of {', '.join(_CHOICES)}")
    only = {choice.name("name"): choice.need("name", str)} if kind == "tool" else None
    choose_tools(into, _CHOICES[kind], only, parallel=not choice.take("disable_parallel_tool_use", bool))
    choice.refuse_the_rest()

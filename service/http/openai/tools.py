"""A chat's `tools`, `tool_choice` and `parallel_tool_calls`."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import ANY, Fields, shown
from service.http.translating.tools import CHOICES, choose_tools, listed_tools, read_function
from service.http.translating.translation import Translation


def read_tools(body: Fields, into: Translation) -> None:
    for tool in listed_tools(body):
        function = take_function(tool)
        read_function(function, into)
        function.refuse_the_rest()
        tool.refuse_the_rest({"cache_control": ANY})
    parallel = None
    if into.rules.HasField("tools"):
        parallel = body.take("parallel_tool_calls", bool)
    given = body.take_any("tool_choice")
    if given is None or (isinstance(given, str) and given in CHOICES):
        choose_tools(into, given or "auto", parallel=parallel)
    elif not isinstance(given, dict):
        raise refuse("tool_choice", f"is {shown(given)}: use auto, required, none, or an object that names a function")
    elif given.get("type") == "allowed_tools":
        _allow(Fields(given, "tool_choice"), into, parallel)
    else:
        # OpenAI promises exactly one call, and its callers read no more than the first.
        choose_tools(into, "required", _named(Fields(given, "tool_choice")), parallel=bool(parallel))


def take_function(given: Fields) -> Fields:
    """The `function` of a tool, of a choice of one, or of a call."""
    if (kind := given.take("type", str)) not in (None, "function"):
        raise refuse(given.name("type"), f"is {shown(kind)} but only function is supported: describe it as a function")
    return Fields(given.need("function", dict), given.name("function"))


def _allow(choice: Fields, into: Translation, parallel: bool | None) -> None:
    choice.take_any("type")
    allowed = Fields(choice.need("allowed_tools", dict), choice.name("allowed_tools"))
    if (mode := allowed.need("mode", str)) not in ("auto", "required"):
        raise refuse(allowed.name("mode"), f"is {shown(mode)}: use auto or required")
    only = {where: name for tool in listed_tools(allowed) for where, name in _named(tool).items()}
    allowed.refuse_the_rest()
    choice.refuse_the_rest()
    if mode == "required" and not only:
        raise refuse(allowed.name("tools"), "is empty but a call is required: name a tool")
    choose_tools(into, mode if only else "none", only, parallel)


def _named(tool: Fields) -> dict[str, str]:
    function = take_function(tool)
    name = function.need("name", str)
    # Some callers repeat the tool's whole definition here.
    function.refuse_the_rest(dict.fromkeys(("description", "parameters", "strict"), ANY))
    tool.refuse_the_rest()
    return {function.name("name"): name}

"""A request's functions, alone or in namespaces, and its `tool_choice`."""

from __future__ import annotations

from typing import NamedTuple

from service.http.errors import refuse
from service.http.fields import ANY, Fields, shown
from service.http.protocol import Json
from service.http.responses.echoes import MAX_ECHOED_TOOL_CHARACTERS, echoed
from service.http.translating.tools import CHOICES, choose_tools, listed_tools, read_function
from service.http.translating.translation import Translation
from stopping.tools.definitions import MAX_NAME_LENGTH, MAX_TOOLS

_HARMLESS = {"defer_loading": (False,), "async": (False,), "allowed_callers": (["direct"],), "output_schema": ANY}
# The most characters in `tool_choice`, which may name every tool.
_MOST_IN_A_CHOICE = 2 * MAX_NAME_LENGTH * MAX_TOOLS


class ReadTools(NamedTuple):
    # The fields of a response that repeat the request's.
    echo: Json
    # For each function of a namespace, by the name that the model knows: the `namespace` and `name` of its calls.
    namespaced: dict[str, Json]


def qualified_name(namespace: str | None, name: str) -> str:
    """The name that the model sees, since chat templates have no namespaces."""
    return f"{namespace}.{name}" if namespace else name


def read_tools(body: Fields, into: Translation) -> ReadTools:
    given = body.take("tools", list) or []
    namespaced: dict[str, Json] = {}
    listed = listed_tools(Fields({"tools": given}))
    echoed("tools", given, MAX_ECHOED_TOOL_CHARACTERS)
    for tool in listed:
        if (kind := tool.need("type", str)) == "namespace":
            namespaced |= _read_namespace(tool, into)
        else:
            _read_function(kind, tool, into)
    parallel = body.take("parallel_tool_calls", bool)
    choice = _read_choice(body.take_any("tool_choice"), into, parallel)
    echoed("tool_choice", choice, _MOST_IN_A_CHOICE)
    defaults = {"description": None, "parameters": None, "strict": False}
    tools = [defaults | tool if tool["type"] == "function" else tool for tool in given]
    rules = into.rules.tools
    parallel = rules.parallel if rules.HasField("parallel") else parallel is not False
    return ReadTools({"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}, namespaced)


def _read_function(kind: str, tool: Fields, into: Translation) -> None:
    if kind != "function":
        raise refuse(tool.name("type"), f"is {shown(kind)} but only functions are supported: leave this tool out")
    if "function" in tool:
        raise refuse(tool.name("function"), "is the form of a chat completion: put its fields beside type")
    if len(into.rules.tools.definitions) == MAX_TOOLS:
        raise refuse("tools", f"has more than {MAX_TOOLS} functions, which is the limit")
    read_function(tool, into)
    tool.refuse_the_rest(_HARMLESS)


def _read_namespace(given: Fields, into: Translation) -> dict[str, Json]:
    namespace, about, found = given.need("name", str), given.take("description", str), dict[str, Json]()
    if not 0 < len(namespace) < MAX_NAME_LENGTH:
        raise refuse(given.name("name"), f"has {len(namespace)} characters: use 1 to {MAX_NAME_LENGTH - 1}")
    for tool in listed_tools(given):
        _read_function(tool.need("type", str), tool, into)
        function = into.rules.tools.definitions[-1]
        if not found:
            function.description = "\n\n".join(filter(None, (about, function.description)))
        name, function.name = function.name, qualified_name(namespace, function.name)
        found[function.name] = {"namespace": namespace, "name": name}
    given.refuse_the_rest()
    return found


def _read_choice(given: object, into: Translation, parallel: bool | None) -> Json | str:
    """Apply `tool_choice`, and return the form of it that the response echoes."""
    if not isinstance(given, dict):
        mode = _checked_mode("tool_choice", given)
        choose_tools(into, mode, parallel=parallel)
        return mode
    choice = Fields(given, "tool_choice")
    if given.get("type") != "allowed_tools":
        # Callers that name a function take its first call for the answer, and a small model may go on calling it.
        choose_tools(into, "required", _read_named(choice), parallel=bool(parallel))
        return given
    choice.take_any("type")
    mode = _checked_mode(choice.name("mode"), choice.take_any("mode"))
    only = {where: name for tool in listed_tools(choice) for where, name in _read_named(tool).items()}
    if not only:
        raise refuse(choice.name("tools"), 'is empty: name a function, or set tool_choice to "none"')
    choice.refuse_the_rest()
    choose_tools(into, mode, None if mode == "none" else only, parallel)
    return given | {"mode": mode}


def _checked_mode(name: str, given: object) -> str:
    if given is None:
        return "auto"
    if not (isinstance(given, str) and given in CHOICES):
        raise refuse(name, f"is {shown(given)}: use one of {', '.join(CHOICES)}")
    return given


def _read_named(given: Fields) -> dict[str, str]:
    if (kind := given.need("type", str)) != "function":
        raise refuse(given.name("type"), f"is {shown(kind)} but only functions are supported: use function")
    name = qualified_name(given.take("namespace", str), given.need("name", str))
    given.refuse_the_rest()
    return {given.name("name"): name}

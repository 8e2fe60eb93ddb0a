"""Tools, calls and results in words of our own, for a chat template that does not write them.

The form is the one that SmolLM2 was trained on. Its markers may be ordinary text, so tools, arguments and results are
all given as JSON, in which a marker's first character is escaped.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from service.json_text import parse_json
from service.model.chat.program import Arguments, Call
from stopping.tools.syntaxes import write_calls

MARKERS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>")
_MARKER = re.compile(r"<(?=/?tool(?:s|_call)\b)", re.IGNORECASE)
# SmolLM2 is swayed by every word here and in `instructions`. Without these examples it calls a tool even to return a
# greeting, and with a firmer demand for the format, to answer most questions.
_PLAIN_ANSWERS = """\
Answer the user in plain words, from what you know. For example:

User: Good morning!
Assistant: Good morning! How can I help?

User: Who painted the Mona Lisa?
Assistant: Leonardo da Vinci painted it.

User: What is the longest river in Africa?
Assistant: The Nile is the longest river in Africa."""
_WHEN_TO_CALL = "Only if a tool's description matches the request, call it instead, like this:"
_GO_ON = "Now answer me in plain words, unless another tool is needed."
_STAND_IN = {"\0": 0}


def instructions(listed: str, syntax: str, may_call: bool) -> str:
    """`listed` is the tools, as JSON."""
    tools = f"You have access to these tools:\n<tools>{listed}</tools>"
    example = write_calls(syntax, [("tool_name", {"parameter": "value"})])
    rule = f"{_WHEN_TO_CALL}\n{example}" if may_call else "You cannot call them now, so answer in plain words."
    return f"{_PLAIN_ANSWERS}\n\n{tools}\n\n{rule}"


def calls_text(calls: Sequence[Call], syntax: str) -> str:
    """Where the syntax has the arguments as JSON, they keep the spelling that the model gave them."""
    first, *rest = write_calls(syntax, [(call.name, _STAND_IN) for call in calls]).split(json.dumps(_STAND_IN))
    if len(rest) != len(calls):
        return write_calls(syntax, [(call.name, call.arguments) for call in calls])
    return first + "".join(call.arguments.json_text + after for call, after in zip(calls, rest, strict=True))


def results_text(results: Sequence[tuple[str, str]]) -> str:
    """Each is a tool's name, and what it returned. SmolLM2 would only echo a result that came in markers."""
    return "".join(f"Your call of {name} is done. It returned:\n{value}\n\n" for name, value in results) + _GO_ON


def escape_json(text: str) -> str:
    """The same JSON, spelling none of the markers."""
    return _MARKER.sub(r"\\u003c", text)


def escape_call(call: Call) -> Call:
    return call._replace(arguments=Arguments(call.arguments, escape_json(call.arguments.json_text)))


def as_json(result: str) -> str:
    """One JSON value, so that no part of a result can pass for what follows it."""
    try:
        parse_json(result)
    except (ValueError, RecursionError):
        result = json.dumps(result, ensure_ascii=False)
    return escape_json(result)

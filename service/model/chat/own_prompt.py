"""The server's own prompt for tools, calls and results, for a chat template that does not render them.

It follows the format that SmolLM2 was trained on. Its markers may be ordinary text instead of special tokens. So tools,
arguments and results are all written as JSON, with the first character of any marker escaped.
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
# SmolLM2 is sensitive to every word here and in `instructions`. Without these examples it calls a tool even to return a
# greeting. With a firmer demand for the format, it calls one for most questions.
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
    """The text for the system message. `listed` is the tools, as JSON."""
    tools = f"You have access to these tools:\n<tools>{listed}</tools>"
    example = write_calls(syntax, [("tool_name", {"parameter": "value"})])
    rule = f"{_WHEN_TO_CALL}\n{example}" if may_call else "You cannot call them now, so answer in plain words."
    return f"{_PLAIN_ANSWERS}\n\n{tools}\n\n{rule}"


def calls_text(calls: Sequence[Call], syntax: str) -> str:
    """Write earlier calls in `syntax`. Where that has JSON arguments, they keep their original text."""
    first, *rest = write_calls(syntax, [(call.name, _STAND_IN) for call in calls]).split(json.dumps(_STAND_IN))
    if len(rest) != len(calls):
        return write_calls(syntax, [(call.name, call.arguments) for call in calls])
    return first + "".join(call.arguments.json_text + after for call, after in zip(calls, rest, strict=True))


def results_text(results: Sequence[tuple[str, str]]) -> str:
    """Write (tool name, result) pairs as prose, since SmolLM2 only echoes a result that comes in markers."""
    return "".join(f"Your call of {name} is done. It returned:\n{value}\n\n" for name, value in results) + _GO_ON


def escape_json(text: str) -> str:
    """Equivalent JSON in which none of `MARKERS` appears."""
    return _MARKER.sub(r"\\u003c", text)


def escape_call(call: Call) -> Call:
    return call._replace(arguments=Arguments(call.arguments, escape_json(call.arguments.json_text)))


def as_json(result: str) -> str:
    """A result as one JSON value, so that no part of it can pass for the prompt's own text."""
    try:
        parse_json(result)
    except (ValueError, RecursionError):
        result = json.dumps(result, ensure_ascii=False)
    return escape_json(result)

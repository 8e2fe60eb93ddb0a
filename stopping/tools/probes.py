"""Detect a chat template's tool call syntax, by rendering a sample call and parsing the result."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from stopping.tools.definitions import Tool, Tools, as_function
from stopping.tools.reader import read_calls
from stopping.tools.syntaxes import SYNTAXES, write_calls

# For a template that knows no tools.
DEFAULT_SYNTAX = "json-array"

_QUESTION = {"role": "user", "content": "probe-question"}
_NAME, _KEY, _VALUE, _RESULT = "probe_tool", "probe_key", "probe-value", "probe-result"
ARGUMENTS = {_KEY: _VALUE, "probe_number": 2}
_PROPERTIES = {
    _KEY: {"type": "string", "description": "A word."},
    "probe_number": {"type": "integer", "description": "A number."},
}
TOOL = Tool(
    _NAME, json.dumps({"type": "object", "properties": _PROPERTIES, "required": [_KEY]}), description="A probe."
)
_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


class CallForm(NamedTuple):
    """The form in which a chat template expects a tool call in the history."""

    # Whether an id holds the tool's name and the call's number, as Kimi's do.
    named_ids: bool
    arguments_as_text: bool
    # The content of a message that has only calls.
    no_content: str | None

    def call(self, id: str, name: str, arguments: Mapping[str, Any], text: str) -> dict[str, Any]:
        function = {"name": name, "arguments": text if self.arguments_as_text else arguments}
        return {"id": id, "type": "function", "function": function}


class CallProbe(NamedTuple):
    """What `probe_calls` found. `lists_tools` says whether the template shows the tools in the prompt."""

    lists_tools: bool
    # None if the template writes no call.
    form: CallForm | None
    # The name of the template's syntax, or empty if no known syntax fits.
    syntax: str
    # Why none fits.
    obstacle: str = ""


def named_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def probe_calls(render: Callable[..., str | None]) -> CallProbe:
    """Probe a template. `render` takes messages and template variables, and returns None if rendering fails."""

    def with_tool(*messages: dict[str, Any]) -> str:
        return render([_QUESTION, *messages], tools=[as_function(TOOL)], add_generation_prompt=True) or ""

    prompt = with_tool()
    if _QUESTION["content"] not in prompt:
        return CallProbe(False, None, "", "the model's chat template cannot render a chat with a tool")
    lists_tools = _NAME in prompt
    for form in itertools.starmap(CallForm, itertools.product((False, True), (False, True), ("", None))):
        # Nine letters and digits, as Mistral's templates demand.
        id = named_id(_NAME, 0) if form.named_ids else "probe0001"
        call = form.call(id, _NAME, ARGUMENTS, json.dumps(ARGUMENTS))
        calling = {"role": "assistant", "content": form.no_content, "tool_calls": [call]}
        # Some templates write a call only once its result has come, and some take no result.
        written = with_tool(calling, {"role": "tool", "content": _RESULT, "tool_call_id": id}) or with_tool(calling)
        if _shows_call(written, prompt):
            form = form._replace(named_ids=named_id(_NAME, 0) in written)
            output = _after(prompt, written).partition(_RESULT)[0]
            syntax = _syntax_of(output)
            obstacle = f"the model's chat template writes a call in no known syntax: {output.strip()[:300]!r}"
            return CallProbe(lists_tools, form, syntax, "" if syntax else obstacle)
    if not lists_tools:
        return CallProbe(False, None, DEFAULT_SYNTAX)
    syntax = _syntax_taught(prompt)
    obstacle = "the model's chat template shows tools, but neither writes a call nor describes one in a known syntax"
    return CallProbe(True, None, syntax, "" if syntax else obstacle)


def _shows_call(written: str, prompt: str) -> bool:
    """Whether the call was rendered correctly. Arguments in the wrong form show as a dict or as nested JSON."""

    def adds(text: str) -> bool:
        return written.count(text) > prompt.count(text)

    return adds(_NAME) and adds(_VALUE) and not (adds(f"'{_KEY}':") or adds(f'\\"{_KEY}'))


def _after(prompt: str, written: str) -> str:
    """The part of `written` that the model would have generated. `prompt` may open a trace that `written` lacks."""
    opening, output = (text.partition(_QUESTION["content"])[2] for text in (prompt, written))
    shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(opening, output, strict=False)))
    return output[next((m.start() for m in _MARKUP.finditer(output) if m.start() < shared < m.end()), shared) :]


def _syntax_of(output: str) -> str:
    """The syntax that parses `output`.

    Syntaxes tolerate models' mistakes, so several may parse it. Then the one whose usual text matches most of it wins.
    """

    def reads(syntax: str) -> bool:
        calls = read_calls(syntax, output, Tools((TOOL,)))
        return [(name, json.loads(arguments)) for name, arguments in calls] == [(_NAME, ARGUMENTS)]

    def likeness(syntax: str) -> tuple[bool, int]:
        own = write_calls(syntax, [(_NAME, ARGUMENTS)])
        return own in output, len(own)

    return max(filter(reads, _with_markup_in(output)), key=likeness, default="")


def _with_markup_in(text: str) -> Iterator[str]:
    return (syntax for syntax in SYNTAXES if _first_marker(syntax) in text)


def _first_marker(syntax: str) -> str:
    """The first marker of a call in this syntax, or empty if it has none."""
    found = _MARKUP.search(write_calls(syntax, [(_NAME, {})]))
    return found[0] if found and _NAME not in found[0] else ""


def _syntax_taught(prompt: str) -> str:
    """The syntax whose marker the prompt mentions. If several share that marker, the prompt must show an example."""

    def has_example(syntax: str) -> bool:
        opening, _, rest = write_calls(syntax, [(_NAME, {_KEY: _VALUE})]).partition(_NAME)
        return opening.rstrip('"') in prompt and rest.partition(_KEY)[0].strip('"{}:, \n') in prompt

    named = list(filter(_first_marker, _with_markup_in(prompt)))
    return named[0] if len(named) == 1 else next(filter(has_example, named), "")

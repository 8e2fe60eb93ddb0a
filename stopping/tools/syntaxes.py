"""How each known family of models writes its tool calls. A new family is one row of `SYNTAXES`.

Calls come in a *section*: `open`, one call or more with a `separator` between them, and `close`. Where each call has
markers of its own and nothing is around them, each is a section.
"""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from stopping.errors import excerpt, invalid
from stopping.formats.keywords import TYPES
from stopping.tools.arguments import JSON_ARGUMENTS, NO_ARGUMENTS, Markup, gemma_arguments, python_arguments
from stopping.tools.patterns import (
    NAME,
    NEW_LINE,
    SPACE,
    Do,
    Mark,
    Part,
    Read,
    Repeat,
    Space,
    Word,
    either,
    maybe,
    spell,
    usually,
)


@dataclass(frozen=True, eq=False)
class Syntax:
    """How one family writes a section of calls. Either `open` or `call` must contain `Mark.OPENED`."""

    call: Part
    open: Part = ()
    separator: Part = SPACE
    close: Part = ()
    # A variant with no marker to tell it from prose. It counts only before any other text.
    unmarked: Syntax | None = None
    # Whether the model is taught to give arguments in alphabetical order.
    sorts_keys: bool = False

    @property
    def section(self) -> Part:
        call = (self.call, Mark.CLOSED)
        if not self.open:
            return call, Mark.OVER
        # An end token after a whole call also closes the section, since nothing of the call is missing.
        calls = (call, Repeat((self.separator, call)), either(self.close, (SPACE, Read.END_TOKEN)))
        return self.open, either(calls, (Do.MAY_SKIP, self.close)), Mark.OVER


_OPENED = Mark.OPENED
_ID = Word(string.ascii_letters + string.digits + "_-.:", "0")
_NUMBER = Word(string.digits, "0")
_COMMA, _COLON = (SPACE, ",", Space(" ")), (SPACE, ":", Space(" "))


def _object(key: str = "arguments", name_key: str = "name", id_key: str = "", marked: bool = True) -> Part:
    """`{"name": "wx", "arguments": {...}}`. With no marker before it, it is a call once it has both keys."""
    name = (f'"{name_key}"', _COLON, '"', NAME, '"')
    keys = either(*dict.fromkeys(f'"{each}"' for each in (key, "arguments", "parameters")))
    kind = maybe('"type"', _COLON, '"function"', _COMMA) if key == "parameters" else ()
    if not marked:
        return "{", SPACE, kind, name, _COMMA, keys, _OPENED, _COLON, JSON_ARGUMENTS, SPACE, "}"
    arguments = (keys, _COLON, JSON_ARGUMENTS)
    members = either((name, _COMMA, arguments), (name, NO_ARGUMENTS), (Do.BEGIN, arguments, _COMMA, name))
    id = (f'"{id_key}"', _COLON, '"', _ID, '"')
    return "{", SPACE, kind, (maybe(id, _COMMA), members, maybe(_COMMA, id)) if id_key else members, SPACE, "}"


def _list(open: str, close: str, call: Part) -> Syntax:
    return Syntax(call, (open, _OPENED, SPACE, "[", SPACE), _COMMA, (SPACE, "]", (SPACE, close) if close else ()))


def _lines(open: str, close: str, call: Part, gap: Part = NEW_LINE) -> Syntax:
    return Syntax(call, (open, _OPENED, gap), gap, (gap, close))


def _functions(open: str, close: str, own_line: bool) -> Syntax:
    """`<function=wx><parameter=city>`. Models often leave out the marker before it."""
    end = either(("</function>", NEW_LINE, close), close)
    arguments = Markup("<parameter=", ">", "</parameter>", own_line, NEW_LINE).up_to(end)
    start = either((open, _OPENED, NEW_LINE, "<function=", NAME, ">"), ("<function=", NAME, ">", _OPENED))
    return Syntax((start, arguments), separator=NEW_LINE)


def _pairs(suffix: str = "", after_name: str = "") -> Part:
    """`<tool_call>wx<arg_key>city</arg_key><arg_value>`"""
    key_close = (f"</arg_key{suffix}>", SPACE, f"<arg_value{suffix}>")
    arguments = Markup(f"<arg_key{suffix}>", key_close, f"</arg_value{suffix}>").up_to(f"</tool_call{suffix}>")
    return f"<tool_call{suffix}>", _OPENED, SPACE, NAME, after_name, arguments


def _invokes(prefix: str, section: str, key_close: Part | Mapping[str, str]) -> Syntax:
    """`<invoke name="wx"><parameter name="city">`"""
    markup = Markup(f'<{prefix}parameter name="', key_close, f"</{prefix}parameter>", gap=NEW_LINE)
    arguments = either(('">', markup.up_to(f"</{prefix}invoke>")), (NO_ARGUMENTS, '"', SPACE, "/>"))
    return _lines(f"<{section}>", f"</{section}>", (f'<{prefix}invoke name="', NAME, arguments))


def _dsml(section: str, space: str = "") -> Syntax:
    key_close = dict.fromkeys(TYPES, '" string="false">') | {"string": '" string="true">'}
    return _invokes(f"｜DSML｜{space}", f"｜DSML｜{space}{section}", key_close)


def _deepseek(*call: Part) -> Syntax:
    call = ("<｜tool▁call▁begin｜>", *call, SPACE, "<｜tool▁call▁end｜>")
    return _lines("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", call, SPACE)


def _kimi_k2() -> Syntax:
    name = (SPACE, usually("functions."), NAME, ":", _NUMBER, SPACE)
    call = ("<|tool_call_begin|>", name, "<|tool_call_argument_begin|>", SPACE, JSON_ARGUMENTS, SPACE)
    return _lines("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", (call, "<|tool_call_end|>"), SPACE)


def _kimi_k3() -> Syntax:
    """Kimi K3 writes the answer's markers before its calls, even when the answer is empty."""
    key_close = {name: f'" type="{name.replace("integer", "number")}"<|sep|>' for name in TYPES}
    markup = Markup('<|open|>argument key="', key_close, "<|close|>argument<|sep|>", escapes_keys=True)
    arguments = markup.up_to("<|close|>call<|sep|>")
    call = ('<|open|>call tool="', NAME, '" index="', replace(_NUMBER, usual="1"), '"<|sep|>', arguments)
    open = (usually("<|close|>response<|sep|>"), "<|open|>tools<|sep|>", _OPENED)
    close = ("<|close|>tools<|sep|>", either("<|close|>message<|sep|>", Read.END_TOKEN))
    row = Syntax(call, open, close=close)
    return replace(row, unmarked=replace(row, open=("<|open|>response<|sep|>", open)))


def _gpt_oss() -> Syntax:
    """A message whose header names a function, before or after its channel."""
    channel = ("<|channel|>", either("commentary", "analysis"))
    recipient = (Space(" "), "to=functions.", _OPENED, NAME)
    kind = either((Space(" "), "<|constrain|>", SPACE, "json"), (" ", SPACE, "json"), ())
    header = (maybe("<|start|>assistant"), either((channel, recipient), (recipient, channel)), kind, SPACE)
    message = Syntax((header, "<|message|>", SPACE, JSON_ARGUMENTS), separator="<|call|><|start|>assistant")
    return Syntax((), unmarked=message)


def _llama4() -> Syntax:
    """`[wx(city="Oslo")]`. With no marker before it, it is a call once it has a name and a bracket."""
    unmarked = Syntax((NAME, python_arguments(_OPENED)), "[", _COMMA, (SPACE, "]"))
    return replace(_list("<|python_start|>", "<|python_end|>", (NAME, python_arguments())), unmarked=unmarked)


_MISTRAL_ID = maybe("[CALL_ID]", _ID)
_MINICPM = Markup('<param name="', '">', "</param>")

# Resume tokens hold these names, so a row is never renamed or removed.
SYNTAXES = {
    "hermes": Syntax(("<tool_call>", _OPENED, NEW_LINE, _object(), NEW_LINE, "</tool_call>"), separator=NEW_LINE),
    "json-array": _list("<tool_call>", "</tool_call>", _object()),
    "qwen-xml": _functions("<tool_call>", "</tool_call>", own_line=True),
    "glm": Syntax(_pairs()),
    "llama3": Syntax(
        ("<|python_tag|>", _OPENED, SPACE, _object("parameters")),
        unmarked=Syntax((maybe(";", SPACE), _object("parameters", marked=False)), separator="; "),
    ),
    "llama4": _llama4(),
    "mistral": Syntax(("[TOOL_CALLS]", _OPENED, SPACE, NAME, _MISTRAL_ID, "[ARGS]", SPACE, JSON_ARGUMENTS)),
    "mistral-array": _list("[TOOL_CALLS]", "", _object(id_key="id")),
    "deepseek-v3": _deepseek("function<｜tool▁sep｜>", NAME, "\n```json", NEW_LINE, JSON_ARGUMENTS, NEW_LINE, "```"),
    "deepseek-v3.1": _deepseek(NAME, "<｜tool▁sep｜>", SPACE, JSON_ARGUMENTS),
    "deepseek-v3.2": _dsml("function_calls"),
    "deepseek-v4": _dsml("tool_calls"),
    "deepseek-v4.1": _dsml("calls", " "),
    "kimi-k2": _kimi_k2(),
    "kimi-k3": _kimi_k3(),
    "gemma4": Syntax(
        ("<|tool_call>", _OPENED, "call:", NAME, gemma_arguments('<|"|>'), SPACE, "<tool_call|>"), sorts_keys=True
    ),
    "gpt-oss": _gpt_oss(),
    "seed": _functions("<seed:tool_call>", "</seed:tool_call>", own_line=False),
    "minimax-m1": _lines("<tool_calls>", "</tool_calls>", _object()),
    "minimax-m2": _invokes("", "minimax:tool_call", '">'),
    "minicpm": Syntax(('<function name="', _OPENED, NAME, '">', _MINICPM.up_to("</function>")), separator=NEW_LINE),
    "hunyuan": _lines(
        "<tool_calls:opensource>", "</tool_calls:opensource>", _pairs(":opensource", "<tool_sep:opensource>")
    ),
    "apriel": _list("<tool_calls>", "</tool_calls>", _object(id_key="id")),
    "nemotron": _list("<TOOLCALL>", "</TOOLCALL>", _object()),
    "granite3": _list("<|tool_call|>", "", _object()),
    "cohere": _list("<|START_ACTION|>", "<|END_ACTION|>", _object("parameters", "tool_name", "tool_call_id")),
    "apertus": _list("<|tools_prefix|>", "<|tools_suffix|>", ('{"', NAME, '"', _COLON, JSON_ARGUMENTS, SPACE, "}")),
    "gigachat": Syntax(("<|function_call|>", _OPENED, SPACE, _object())),
    "functionary": Syntax(("<function=", _OPENED, NAME, ">", JSON_ARGUMENTS, "</function>")),
    "lfm": _list("<|tool_call_start|>", "<|tool_call_end|>", (NAME, python_arguments())),
}


def syntax_named(name: str) -> Syntax:
    """The syntax of this name. Raises `InvalidRequest` if there is none."""
    if name not in SYNTAXES:
        given = f"is {excerpt(name)}" if name else "is unset, and the model has none"
        raise invalid("tools.syntax", f" {given}: use one of {', '.join(SYNTAXES)}")
    return SYNTAXES[name]


def write_calls(syntax: str, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """Write (name, arguments) pairs as a model of this syntax usually does, with no extra escaping."""
    row = syntax_named(syntax)
    row = row.unmarked or row
    written = spell(row.separator).join(spell(row.call, name, arguments) for name, arguments in calls)
    return spell(row.open) + written + spell(row.close)

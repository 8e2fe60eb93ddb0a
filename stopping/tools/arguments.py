"""Patterns for the ways in which models write a call's arguments. Each translates them into JSON."""

from __future__ import annotations

import json
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stopping.formats.keywords import type_of
from stopping.tools.patterns import (
    SPACE,
    Arguments,
    Copy,
    Do,
    IfType,
    Mark,
    Part,
    Read,
    Repeat,
    Say,
    Text,
    either,
    maybe,
    spell,
    usually,
)

_QUOTE = Say('"')
_FIRST_CHARACTERS = {"integer": "-" + string.digits, "boolean": "tf", "null": "n", "array": "[", "object": "{"}
# Models whose templates render values with Jinja's `string` filter have learned these Python spellings.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ENTITIES = either((Say("&"), "&amp;"), (Say('\\"'), "&quot;"))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


JSON_ARGUMENTS = Arguments((Do.BEGIN, Copy("{"), Read.JSON, Do.AFTER_ARGUMENTS), as_json)
NO_ARGUMENTS: Part = (Do.BEGIN, Say("{}"))


@dataclass(frozen=True)
class Markup:
    """XML-like arguments, each between its own markers. A string is written raw, and any other value as JSON.

    A value ends at `close` only if more markup follows, so a marker's spelling in a line of text stays text.
    """

    key_open: str
    # The markup between the name and the value. Some syntaxes state the type there, and map each type to its markup.
    key_close: Part | Mapping[str, str]
    close: str
    # Whether a value has a line of its own. Those two line breaks are no part of it.
    own_line: bool = False
    # The white space before each argument.
    gap: Part = SPACE
    # Whether a name is escaped, as an attribute's value is in XML.
    escapes_keys: bool = False

    def up_to(self, end: Part) -> Part:
        """The pattern of the arguments, followed by `end`, the markup that closes the call."""
        close = "\n" * self.own_line + self.close
        follows = (self.key_open, spell(end).strip().partition(">")[0])
        until = [close + gap + "<" for gap in ("", "\n")]
        until += [self.close + gap + follow for gap in ("", "\n") for follow in follows]
        text = (_QUOTE, Text(tuple(until), close), _QUOTE)
        key = (Text(), Repeat((_ENTITIES, Mark.DECIDED, Text())) if self.escapes_keys else ())
        # A model that closes its call on lines of its own, or as its turn ends, has finished the last value too.
        left_open = (Say("}"), either((maybe("\n"), end, Read.END_TOKEN), *["\n" + spell(end)] * self.own_line))
        # Models sometimes forget the close marker, so a line that opens another declared argument also ends a value.
        next_line = (Do.UNENFORCED, Do.MEMBER, "\n" + self.key_open, Text((">", "\n")), Say('": '), Do.AWAITED)
        argument = (
            (SPACE, Do.MEMBER, self.key_open, Mark.DECIDED, key, Say('": '), self._value(text)),
            Repeat((next_line, self._value(text))) if self.own_line else (),
            either(close, self.close, (left_open, Mark.CLOSED, Mark.OVER)),
        )
        return Arguments((Do.BEGIN, Say("{"), Repeat(argument)), self._write), self.gap, Say("}"), end

    def _value(self, text: Part) -> Part:
        others = [(IfType(name), SPACE, Copy(first), Read.JSON_VALUE) for name, first in _FIRST_CHARACTERS.items()]
        words = [(IfType(type_of(json.loads(to))), Say(to), word) for word, to in _PYTHON_WORDS.items()]
        value = either((either(*others, *words), Do.AFTER_VALUE), text)
        if not isinstance(self.key_close, Mapping):
            return self.key_close, Mark.DECIDED, usually("\n", Mark.DECIDED) if self.own_line else (), value
        stated = {close for name, close in self.key_close.items() if name != "string"}
        stated_text = either((IfType("string"), text), (IfType("string", allowed=False), value))
        return either(
            (self.key_close["string"], Mark.DECIDED, stated_text), (either(*sorted(stated)), Mark.DECIDED, value)
        )

    def _write(self, arguments: Mapping[str, Any]) -> str:
        written, line = [], "\n" * self.own_line
        for key, value in arguments.items():
            key_close = self.key_close[type_of(value)] if isinstance(self.key_close, Mapping) else spell(self.key_close)
            text = value if isinstance(value, str) else as_json(value)
            written.append(f"{spell(self.gap)}{self.key_open}{key}{key_close}{line}{text}{line}{self.close}")
        return "".join(written)


def _literals(strings: Part, others: Part, inner: bool) -> Part:
    """Values written as in JSON, except for their `strings` and `others`. The JSON walker checks their structure."""
    return Repeat(either(strings, others, Copy("{}[],: \t\n\r+-.0123456789eE", inner)))


def _words(words: Mapping[str, str]) -> Part:
    return either(*((Say(to), word) for word, to in words.items()))


def _write_literal(value: Any, quote: Callable[[str], str]) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_literal(item, quote)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_literal(item, quote) for item in value) + "]"
    return quote(value) if isinstance(value, str) else as_json(value)


def gemma_arguments(quote: str) -> Arguments:
    """`{city:<|"|>Oslo<|"|>,n:2}`: bare names, and unescaped strings between two of a marker."""
    text = (_QUOTE, quote, Mark.DECIDED, Text((quote,)), _QUOTE, quote, Mark.DECIDED)
    name = (Text((quote, *'{}[],:" \t\n\r'), once=True), Text((quote, "}")))
    key = (_QUOTE, Do.AT_KEY, name, Say('":'), ":", Mark.DECIDED)
    words = _words({word: word for word in _PYTHON_WORDS.values()})
    part = (Do.BEGIN, Copy("{"), _literals(text, either(words, key), inner=False), Do.AFTER_ARGUMENTS)
    return Arguments(part, lambda arguments: _write_literal(dict(arguments), lambda text: quote + text + quote))


def _python_string(quote: str) -> Part:
    escapes: list[Part] = [(Say("'"), "\\'"), (Copy("\\"), Copy('"\\bfnrt'))]
    escapes.append((Copy("\\"), Copy("u"), *[Copy(string.hexdigits)] * 4))
    escapes.append((Say("\\u00"), "\\x", *[Copy(string.hexdigits)] * 2))
    # Python leaves the backslash of an escape that it does not know.
    escapes.append((Say("\\\\"), "\\", Text(tuple("'\"\\bfnrtux"), once=True)))
    text = Text((quote, "\\"))
    return _QUOTE, quote, text, Repeat((either(*escapes), text)), _QUOTE, quote


def python_arguments(after_bracket: Part = ()) -> Arguments:
    """`(city="Oslo", n=2)`"""
    words = _words(_PYTHON_WORDS | {word: word for word in _PYTHON_WORDS.values()})
    value = (_literals(either(_python_string('"'), _python_string("'")), words, inner=True), Do.AFTER_VALUE)
    argument = (Text(tuple("=(),'\" \t\n\r")), Say('": '), SPACE, "=", Mark.DECIDED, value)
    arguments = (Do.MEMBER, argument, Repeat((Say(", "), ",", Mark.DECIDED, SPACE, _QUOTE, argument)))
    part = (Do.BEGIN, Say("{"), "(", after_bracket, SPACE, maybe(arguments), Say("}"), ")")
    return Arguments(part, lambda given: "(" + ", ".join(f"{key}={value!r}" for key, value in given.items()) + ")")

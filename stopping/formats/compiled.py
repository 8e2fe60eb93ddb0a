"""`Format`, and its compilation: all the work on a format that needs no vocabulary."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from stopping.errors import invalid
from stopping.formats.automaton import determinize
from stopping.formats.builder import build_layout
from stopping.formats.footprint import footprint
from stopping.formats.grammars import check_depth, read_grammar
from stopping.formats.lark import json_grammar, regex_grammar
from stopping.formats.layout import Layout
from stopping.formats.limits import MAX_SOURCE_CHARACTERS, FormatError, TooComplex
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import NOTHING, RegexTable
from stopping.formats.rehearsal import rehearse
from stopping.formats.scalars import Text
from stopping.formats.schema import shortened


@dataclass(frozen=True)
class Format:
    """A constraint on the answer. See docs/formats.md.

    `source` is the schema, regex or grammar, as text. With `no_landing`, the token limit may cut the output open,
    instead of the output being closed in time. `source` is checked when a `Generation` compiles it.
    """

    kind: Literal["json_schema", "regex", "grammar"]
    source: str
    _: KW_ONLY
    no_landing: bool = False

    def __post_init__(self) -> None:
        if self.kind not in ("json_schema", "regex", "grammar"):
            raise invalid("format.kind", f" is {self.kind!r}: use json_schema, regex or grammar")
        if not isinstance(self.source, str):
            raise invalid(f"format.{self.kind}", f" is a {type(self.source).__name__}: give it as text")


@dataclass(frozen=True)
class CompiledFormat:
    """A compiled format, which can be pickled and shared between requests and threads.

    `lark` is the grammar for llguidance's masks. Closing plans come from `outline`, if there is one.
    """

    format: Format
    lark: str = field(repr=False, compare=False)
    outline: Layout | Text | None = field(repr=False, compare=False)
    # What the caller should know about how the format was read.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # The length in bytes of the shortest document, or 0 if the format has no closing plan.
    shortest: int = field(default=0, compare=False)
    # The memory that all this takes.
    held_bytes: int = field(default=0, compare=False)
    # The memory that one llguidance matcher for it takes, or 0 if that has not been measured.
    matcher_bytes: int = field(default=0, compare=False)


def compile_format(format: Format) -> CompiledFormat:
    """Raises `InvalidRequest` for a format that cannot be enforced. May take seconds, holding the GIL."""
    path = f"format.{format.kind}"
    try:
        lark, outline, warnings = _read(format)
        check_depth(lark)
        shortest = rehearse(lark, outline)
    except FormatError as refusal:
        raise invalid(path, f": {_place(format, refusal.place)}{refusal}") from None
    except RecursionError:
        raise invalid(path, f": {_place(format)}nested too deeply: flatten it") from None
    except OverflowError:
        raise invalid(path, f": {_place(format)}a number is too large to compute with: use a smaller one") from None
    return CompiledFormat(format, lark, outline, warnings, shortest, footprint(format.source, lark, outline, warnings))


def _place(format: Format, place: str | None = None) -> str:
    """The prefix that locates an error in a schema. An error with no place is reported at the root."""
    return f"at {shortened(place or '#')}: " if format.kind == "json_schema" else ""


def _read(format: Format) -> tuple[str, Layout | Text | None, tuple[str, ...]]:
    if len(format.source) > MAX_SOURCE_CHARACTERS:
        raise FormatError(f"{len(format.source)} characters is over the limit of {MAX_SOURCE_CHARACTERS}: shorten it")
    # A source that was read from a file as plain UTF-8 still has the file's byte-order mark.
    source = format.source.removeprefix("\ufeff")
    if format.kind == "grammar":
        return read_grammar(source), None, ()
    regexes = RegexTable()
    if format.kind == "json_schema":
        layout, warnings = build_layout(source, regexes)
        return json_grammar(regexes, layout), layout, warnings
    regex = read_pattern(regexes, source, whole=True)
    try:
        text = Text(regex, determinize(regexes, regex))
    except TooComplex:
        if not format.no_landing:
            way_out = "lower its counts, or switch landing off (format.no_landing)"
            raise FormatError(f"too many states to plan an ending: {way_out}") from None
        text = None
    if regex == NOTHING or (text and not text.possible):
        raise FormatError("no text matches the pattern: correct it")
    return regex_grammar(regexes, regex), text, ()

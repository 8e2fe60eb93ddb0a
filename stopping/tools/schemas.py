"""Compile a tool's schema for parsing and constraining its calls.

An invalid schema is always refused. A valid one that cannot be enforced is refused only if its tool is strict. Any
other tool loses the keywords at fault, one at a time, with a warning for each.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from stopping.errors import invalid
from stopping.formats import keywords
from stopping.formats.builder import build_layout
from stopping.formats.footprint import footprint
from stopping.formats.grammars import check_depth
from stopping.formats.keywords import EFFECTIVE, TYPES, Keywords
from stopping.formats.lark import json_grammar
from stopping.formats.layout import Layout
from stopping.formats.limits import MAX_SOURCE_CHARACTERS, FormatError
from stopping.formats.planner import planner_for
from stopping.formats.references import subschemas
from stopping.formats.regexes import RegexTable
from stopping.formats.schema import SchemaReader, shortened
from stopping.tools.definitions import Tool, Tools
from stopping.tools.syntaxes import SYNTAXES

# After so many keywords have been dropped one at a time, the rest of the schema is not worth the search.
MOST_DROPPED = 32
# The `SchemaReader` steps charged for each name, which bounds the work on a union of many branches with many names.
_STEPS_A_NAME = 40
_ANY_TYPE = frozenset(TYPES)
# Dropping one of these loses most of what a schema says, so they go last.
_STRUCTURE = ("anyOf", "allOf", "$ref", "items", "required", "properties", "type")


@dataclass(frozen=True, eq=False)
class ArgumentRules:
    """An enforced schema, compiled by `stopping.formats`, with the shortest arguments that satisfy it."""

    layout: Layout = field(repr=False)
    lark: str = field(repr=False)
    shortest: str


@dataclass(frozen=True, eq=False)
class CompiledTool:
    """A tool with its compiled schema. Picklable, and safe to share between requests and threads."""

    name: str
    # The types that each declared argument may have, and those of any other.
    types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    other_types: frozenset[str] = _ANY_TYPE
    enforced: ArgumentRules | None = None
    # What the caller should know about how the schema was read.
    warnings: tuple[str, ...] = ()
    # The memory that all this takes.
    held_bytes: int = 0

    def types_of(self, argument: str) -> frozenset[str]:
        return self.types.get(argument, self.other_types)


@cache
def any_arguments() -> ArgumentRules:
    return _build('{"type": "object"}')[0]


def check_schemas(tools: Tools) -> None:
    """Refuse a schema that is broken. This is quick, since it compiles nothing."""
    for index, tool in enumerate(tools.definitions):
        with _refusing(index):
            _read(tool)


def compile_tools(tools: Tools) -> tuple[CompiledTool, ...]:
    return tuple(compile_tool(tools, index) for index in range(len(tools.definitions)))


def compile_tool(tools: Tools, index: int) -> CompiledTool:
    """Raises `InvalidRequest`. For a tool whose schema is enforced this may take seconds, holding the GIL."""
    tool = tools.definitions[index]
    with _refusing(index):
        reader = _read(tool)
        if not tools.enforces(tool):
            return _measured(CompiledTool(tool.name, *_types(reader)))
        is_sorted = tools.syntax in SYNTAXES and SYNTAXES[tools.syntax].sorts_keys
        source = json.dumps(_as_object(reader.root))
        source = json.dumps(json.loads(source, object_pairs_hook=_in_order)) if is_sorted else source
        rules, warnings = _build(source) if tool.strict else _build_what_can_be(source)
    return _measured(CompiledTool(tool.name, *_types(reader), rules, warnings))


def _measured(tool: CompiledTool) -> CompiledTool:
    return replace(tool, held_bytes=footprint(tool))


def loosely(tools: Tools, index: int) -> CompiledTool:
    """The fallback for a tool that is not strict and whose schema is too costly to compile: any object is allowed."""
    warning = "it is too costly to compile, so the arguments may be any object: simplify it"
    return CompiledTool(tools.definitions[index].name, warnings=(warning,))


@contextmanager
def _refusing(index: int) -> Iterator[None]:
    try:
        with _as_format_errors():
            yield
    except FormatError as refusal:
        path = f"tools.definitions[{index}].parameters"
        raise invalid(path, f": at {shortened(refusal.place or '#')}: {refusal}") from None


@contextmanager
def _as_format_errors() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise FormatError("nested too deeply: flatten it") from None
    except OverflowError:
        raise FormatError("a number is too large to compute with: use a smaller one") from None


def _read(tool: Tool) -> SchemaReader:
    if (size := len(tool.parameters)) > MAX_SOURCE_CHARACTERS:
        raise FormatError(f"{size} characters is over the limit of {MAX_SOURCE_CHARACTERS}: shorten it")
    reader = SchemaReader(tool.parameters.removeprefix("\ufeff") or "{}")
    if not isinstance(reader.root, dict):
        raise FormatError('it must be a JSON object, such as {"type": "object", "properties": {...}}')
    for schema in subschemas(reader.root):
        with reader.at(schema):
            keywords.check_forms(schema)
        # A reference to another document is sound, though it cannot be enforced.
        if schema.get("$ref", "").startswith("#"):
            reader.targets(schema)
    if "object" not in keywords.types((reader.root,)):
        raise FormatError("its type must be object, since arguments have names: make the value one of its properties")
    return reader


def _in_order(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Sort keys as Jinja's `dictsort` does."""
    return dict(sorted(pairs, key=lambda pair: pair[0].lower()))


def _as_object(root: Any) -> Keywords:
    # An empty list of properties is how callers declare a function that takes nothing.
    takes_nothing = root.get("properties") == {} and EFFECTIVE.intersection(root) <= {"type", "properties", "required"}
    closed = {"additionalProperties": False} if takes_nothing and not root.get("required") else {}
    return {**root, **closed, "type": "object", "nullable": False}


def _types(reader: SchemaReader) -> tuple[dict[str, frozenset[str]], frozenset[str]]:
    """The types of each declared argument, and of any other. They decide how a value in markup is parsed."""
    assert isinstance(reader.root, dict)
    for schema in subschemas(reader.root):
        for keyword in keywords.unenforceable(schema):
            del schema[keyword]

    # A set takes far more memory than a name, and most arguments have the same few.
    distinct: dict[frozenset[str], frozenset[str]] = {}

    def of(name: str | None) -> frozenset[str]:
        found: set[str] = set()
        for plain in objects if name is None else declaring[name]:
            for value in reader.alternatives(keywords.member(plain, name, lambda _: False)):
                listed = keywords.listed(value)
                found |= keywords.types(value) if listed is None else set(map(keywords.type_of, listed))
        types = frozenset(found | ({"integer"} if "number" in found else set())) or _ANY_TYPE
        return distinct.setdefault(types, types)

    with suppress(FormatError):
        objects = reader.alternatives((reader.root,))
        declaring = defaultdict(list)
        for plain in objects:
            for name in keywords.names_in(plain, "properties"):
                reader.spend(_STEPS_A_NAME)
                declaring[name].append(plain)
        has_patterns = any(keywords.every(plain, "patternProperties") for plain in objects)
        return {name: of(name) for name in declaring}, _ANY_TYPE if has_patterns else of(None)
    return {}, _ANY_TYPE


def _build(source: str) -> tuple[ArgumentRules, tuple[str, ...]]:
    regexes = RegexTable()
    with _as_format_errors():
        layout, warnings = build_layout(source, regexes)
        check_depth(lark := json_grammar(regexes, layout, embedded=True))
    planner = planner_for(layout, b"")
    if (shortest := planner.closing(planner.start)) is None:
        raise FormatError("no arguments that satisfy it were found: correct or simplify it")
    return ArgumentRules(layout, lark, shortest.decode()), warnings


def _build_what_can_be(source: str) -> tuple[ArgumentRules | None, tuple[str, ...]]:
    root, dropped = json.loads(source), []
    places = SchemaReader(source)
    assert isinstance(places.root, dict)
    by_place = {places.place((a,)): b for a, b in zip(subschemas(places.root), subschemas(root), strict=True)}

    def drop(place: str, keyword: str, cause: str) -> None:
        dropped.append(f"at {shortened(place)}: {keyword} is not enforced, since {cause}")
        _drop(by_place[place], keyword)

    for place, schema in by_place.items():
        for keyword in keywords.unenforceable(schema):
            drop(place or "#", keyword, "no grammar can hold it")
    for _ in range(MOST_DROPPED):
        try:
            rules, warnings = _build(json.dumps(root))
        except FormatError as refusal:
            cause, place = str(refusal).rpartition(": ")[0] or str(refusal), refusal.place or "#"
            while not (keyword := _at_fault(by_place.get(place, {}), cause, place == "#")) and place != "#":
                place = place.rpartition("/")[0]
            if not keyword:
                break
            drop(place, keyword, cause)
        else:
            return rules, (*dropped, *warnings)
    return None, ("it cannot be enforced, so the arguments may be any object: simplify it",)


def _at_fault(schema: Keywords, cause: str, is_root: bool) -> str:
    """The keyword that a refusal names, or else the one whose loss matters least."""
    present = [k for k in schema if k in EFFECTIVE and not (is_root and k in ("type", "nullable"))]
    present.sort(key=lambda keyword: _STRUCTURE.index(keyword) if keyword in _STRUCTURE else -1)
    return next((k for k in present if k not in _STRUCTURE and k in cause.split()), present[0] if present else "")


def _drop(schema: Keywords, keyword: str) -> None:
    """Remove `keyword`, and any keyword that depends on it and would become stricter without it."""
    value = schema.pop(keyword)
    if keyword == "oneOf":
        schema.setdefault("anyOf", value)
    resting = {
        "properties": "additionalProperties",
        "patternProperties": "additionalProperties",
        "prefixItems": "items",
    }
    schema.pop(resting.get(keyword), None)

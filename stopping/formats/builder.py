"""Turn the alternatives of a schema into shapes."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from stopping.errors import excerpt
from stopping.formats import keywords
from stopping.formats.automaton import FAR, Automaton, determinize
from stopping.formats.keywords import Conjunction, Plain
from stopping.formats.layout import Array, Layout, Member, Object, Position, Shape, prune
from stopping.formats.limits import (
    MAX_COUNT,
    MAX_COUNTED_MEMBERS,
    MAX_POSITIONS,
    MAX_SHAPES,
    MAX_SHORTEST_BYTES,
    FormatError,
)
from stopping.formats.numbers import number_regex
from stopping.formats.overlap import exclusive
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import ANYTHING, RegexTable
from stopping.formats.scalars import Literals, Text
from stopping.formats.schema import SchemaReader
from stopping.formats.spelling import CONTROLS, UNPRINTABLE
from stopping.formats.string_formats import DESCRIPTIVE_FORMATS, LONGEST, STRING_FORMATS
from stopping.regex.characters import ALL_CHARACTERS

# The escapes of a class such as \p{L}, with its hundreds of ranges, would swamp the lexer.
_MAX_ESCAPED_RANGES = 32


def build_layout(source: str, regexes: RegexTable) -> Layout:
    return _LayoutBuilder(SchemaReader(source), regexes).build()


class _LayoutBuilder:
    def __init__(self, reader: SchemaReader, regexes: RegexTable) -> None:
        self._reader, self._regexes = reader, regexes
        self._shapes: list[Shape] = []
        self._shape_numbers: dict[Hashable, int] = {}
        self._wanted: list[Conjunction] = []
        self._value_numbers: dict[Hashable, int] = {}
        self._automata: dict[tuple[int, int], Automaton] = {}
        self._patterns: dict[tuple[str, bool, bool], int] = {}

    def build(self) -> Layout:
        self._value((self._reader.root,))
        # Building one value asks for others, which join the list: that is how recursion ends.
        values = [
            tuple(dict.fromkeys(shape for plain in self._alternatives(schemas) for shape in self._shapes_of(plain)))
            for schemas in self._wanted
        ]
        return prune(self._shapes, values)

    def _alternatives(self, schemas: Conjunction) -> list[Plain]:
        return self._reader.alternatives(schemas, partial(exclusive, self._reader))

    def _value(self, schemas: Conjunction) -> int:
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        number = self._value_numbers.setdefault(tuple(distinct), len(self._wanted))
        if number == len(self._wanted):
            self._wanted.append(tuple(distinct.values()))
        return number

    def _shape(self, identity: Hashable, make: Callable[[], Shape]) -> int:
        if identity not in self._shape_numbers:
            if max(len(self._shapes), len(self._wanted)) > MAX_SHAPES:
                raise FormatError(f"over {MAX_SHAPES} distinct names and values: split the schema")
            self._shapes.append(make())
            self._shape_numbers[identity] = len(self._shapes) - 1
        return self._shape_numbers[identity]

    def _shapes_of(self, plain: Plain) -> Iterator[int]:
        values = keywords.listed(plain)
        if values is not None:
            yield self._literals([v for v in values if not isinstance(v, dict | list) and self._admits(plain, v)])
            for value in values:
                if isinstance(value, dict | list):
                    yield self._container(keywords.type_of(value), (self._exactly(value), *plain))
            return
        types = keywords.types(plain)
        if "integer" in types:
            bounds = keywords.bounds(plain)
            yield self._shape(repr(bounds), lambda: self._bare(number_regex(self._regexes, bounds)))
        if "string" in types:
            yield self._string(plain, ANYTHING)
        yield from (self._container(kind, plain) for kind in ("array", "object") if kind in types)
        yield self._literals([value for value in (None, False, True) if keywords.type_of(value) in types])

    def _exactly(self, value: dict[str, Any] | list[Any]) -> dict[str, Any]:
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            return self._reader.made({"prefixItems": items, "items": False, "minItems": len(value)})
        members = {name: {"const": inner} for name, inner in value.items()}
        return self._reader.made({"properties": members, "required": list(value), "additionalProperties": False})

    def _literals(self, values: list[Any]) -> int:
        values = values + [int(v) for v in values if isinstance(v, float) and v.is_integer()]
        words = tuple(sorted({json.dumps(v, ensure_ascii=only).encode() for v in values for only in (False, True)}))
        return self._shape(words, lambda: Literals(words))

    def _admits(self, plain: Plain, value: Any) -> bool:
        """Whether a scalar meets the constraints of its own type."""
        if isinstance(value, str):
            regex, least, most = self._string_rules(plain)
            return least <= len(value) <= most and self._automaton(regex).matches(value)
        return type(value) not in (int, float) or keywords.bounds(plain).admits(value)

    def _automaton(self, regex: int, least: int = 0) -> Automaton:
        if (regex, least) not in self._automata:
            self._automata[regex, least] = determinize(self._regexes, regex, least)
        return self._automata[regex, least]

    def _pattern(self, pattern: str, whole: bool = False, wide: bool = False) -> int:
        if (pattern, whole, wide) not in self._patterns:
            self._patterns[pattern, whole, wide] = read_pattern(self._regexes, pattern, whole=whole, wide=wide)
        return self._patterns[pattern, whole, wide]

    def _bare(self, regex: int) -> Text:
        return Text(regex, self._automaton(regex))

    def _string_rules(self, plain: Plain) -> tuple[int, int, int]:
        parts = [self._pattern(pattern) for pattern in keywords.every(plain, "pattern")]
        described = bool(parts)
        least, most = _counts(plain, "Length")
        longest = FAR - 1 if most is None else most
        for name in keywords.every(plain, "format"):
            if name in STRING_FORMATS:
                parts.append(self._pattern(STRING_FORMATS[name], whole=True))
                longest = min(longest, LONGEST.get(name, longest))
            # Zod names many formats of its own, and gives each one's pattern beside it.
            elif name not in DESCRIPTIVE_FORMATS and not described:
                raise FormatError(
                    f"format {excerpt(name)} cannot be enforced: remove it, or add a pattern that says it"
                )
        return self._regexes.both(parts), least, longest

    def _string(self, plain: Plain, also: int) -> int:
        regex, least, most = self._string_rules(plain)
        regex = self._regexes.both([regex, also])

        def make() -> Text:
            size = max(len(self._regexes.nodes[part].ranges) for part in self._regexes.reachable(regex))
            escapable = ALL_CHARACTERS if regex == ANYTHING else CONTROLS if size > _MAX_ESCAPED_RANGES else UNPRINTABLE
            return Text(regex, self._automaton(regex, least), escapable, least, most)

        return self._shape(("string", regex, least, most), make)

    def _container(self, kind: str, plain: Plain) -> int:
        return self._shape((kind, *map(id, plain)), partial(self._array if kind == "array" else self._object, plain))

    def _array(self, plain: Plain) -> Array:
        *prefix, rest = (self._value(keywords.item(plain, at)) for at in range(keywords.prefix_length(plain) + 1))
        return Array(tuple(prefix), rest, *_counts(plain, "Items"))

    def _object(self, plain: Plain) -> Object:
        required = keywords.required(plain)
        names = list(dict.fromkeys([*(n for named in keywords.every(plain, "properties") for n in named), *required]))
        naming = self._alternatives((*keywords.every(plain, "propertyNames"), self._reader.made({"type": "string"})))
        declared = []
        for name in names:
            key = self._literals([name] if any(self._names(rules, name) for rules in naming) else [])
            declared.append((key, self._value(self._member(plain, name)), name in required))
        extras = list(self._extras(plain, names, naming))
        least, most = _counts(plain, "Properties")
        if extras and least > len(required) + 1:
            raise FormatError(
                f"minProperties {least} cannot be enforced where a name may repeat: list the names in required, "
                "or use an array with minItems"
            )
        if not extras and most is not None and most >= len(names):
            most = None
        return _positions(declared, extras, least if least > len(required) else 0, most)

    def _names(self, rules: Plain, name: str) -> bool:
        values = keywords.listed(rules)
        return "string" in keywords.types(rules) and (values is None or name in values) and self._admits(rules, name)

    def _member(self, plain: Plain, name: str) -> Conjunction:
        def matches(pattern: str, wide: bool) -> bool:
            return self._automaton(self._pattern(pattern, wide=wide)).matches(name)

        return tuple(s for wide in (False, True) for s in keywords.member(plain, name, partial(matches, wide=wide)))

    def _extras(self, plain: Plain, names: list[str], naming: list[Plain]) -> Iterator[tuple[int, int]]:
        """The keys and values of undeclared properties, whose names match one of `patternProperties` or none."""
        regexes = self._regexes
        patterns = list(dict.fromkeys(p for named in keywords.every(plain, "patternProperties") for p in named))
        for own in (*patterns, None):
            schemas = keywords.member(plain, None, {own}.__contains__)
            if any(schema is False for schema in schemas):
                continue
            taken = [*map(regexes.literal, names), *(self._pattern(p, wide=True) for p in patterns if p != own)]
            untaken = regexes.without(regexes.either(taken))
            free = regexes.both([untaken, ANYTHING if own is None else self._pattern(own)])
            for rules in naming:
                values = keywords.listed(rules)
                if values is not None:
                    left = [v for v in values if self._admits(rules, v) and self._automaton(free).matches(v)]
                    yield self._literals(left), self._value(schemas)
                elif "string" in keywords.types(rules):
                    yield self._string(rules, free), self._value(schemas)


def _counts(plain: Plain, of: str) -> tuple[int, int | None]:
    least, most = keywords.counts(plain, of)
    if least > MAX_SHORTEST_BYTES:
        raise FormatError(f"min{of} is over the limit of {MAX_SHORTEST_BYTES}: lower it")
    # A lower maximum is still enforced, and no output comes near this one.
    return least, None if most is None else min(most, MAX_COUNT)


def _positions(
    declared: list[tuple[int, int, bool]], extras: list[tuple[int, int]], least: int, most: int | None
) -> Object:
    """A position for each next declared property and each count of members, as far as the count matters."""
    if most is not None:
        most = min(most, max(len(declared), min(MAX_POSITIONS // (len(declared) + 1) - 1, MAX_COUNTED_MEMBERS)))
    counted = 1 + (least if most is None else most)
    if (len(declared) + 1) * counted > MAX_POSITIONS:
        raise FormatError("an object has too many properties, or too many for minProperties or maxProperties: split it")
    last_required = max((index for index, (_, _, required) in enumerate(declared) if required), default=-1)
    positions = []
    for index in range(len(declared) + 1):
        here = [declared[index][:2]] if index < len(declared) else extras
        optional = index < len(declared) and not declared[index][2]
        following = min(index + 1, len(declared)) * counted
        for count in range(counted):
            then = following + min(count + 1, counted - 1)
            members = () if count == most else tuple(Member(key, value, then) for key, value in here)
            may_close = index > last_required and count >= least
            positions.append(Position(members, following + count if optional else None, may_close))
    return Object(tuple(positions))

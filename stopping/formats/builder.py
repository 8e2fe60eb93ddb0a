"""Build a schema's `Layout`, by turning each value's alternatives into shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from stopping.formats import keywords
from stopping.formats.keywords import Conjunction, Derived, Plain
from stopping.formats.layout import Array, Layout
from stopping.formats.limits import MAX_DIFFERENT_ITEMS, FormatError
from stopping.formats.negation import exactly
from stopping.formats.numbers import Bounds, lowered_ceiling, number_regex
from stopping.formats.objects import ObjectBuilder
from stopping.formats.pruning import ShapeError, prune
from stopping.formats.regexes import RegexTable
from stopping.formats.scalars import Text
from stopping.formats.schema import SchemaReader
from stopping.formats.table import Mark, Table


def build_layout(source: str, regexes: RegexTable) -> tuple[Layout, tuple[str, ...]]:
    """The layout, and any warnings."""
    reader = SchemaReader(source)
    return _LayoutBuilder(Table(reader, regexes)).build(), tuple(reader.warnings)


class _LayoutBuilder:
    def __init__(self, table: Table) -> None:
        self._table, self._reader, self._strings = table, table.reader, table.strings

    def build(self) -> Layout:
        table = self._table
        table.value((self._reader.root,))
        # Building one value appends those it refers to to `wanted`. Each is listed once, so a recursive schema
        # terminates.
        values = list(map(self._value, table.wanted))
        try:
            return prune(table.shapes, values)
        except ShapeError as error:
            error.place = self._reader.place(table.wanted[error.value])
            raise

    def _value(self, schemas: Conjunction) -> tuple[int, ...]:
        shapes: list[int] = []
        with self._reader.at(*schemas):
            for plain in self._table.alternatives(schemas):
                with self._reader.at(*reversed(plain)):
                    shapes += self._shapes_of(plain)
        return tuple(dict.fromkeys(shapes))

    def _shapes_of(self, plain: Plain) -> Iterator[int]:
        table, values = self._table, keywords.listed(plain)
        if values is not None:
            yield table.literals(self._admitted(plain, values))
            for value in values:
                if isinstance(value, dict | list):
                    yield self._container(keywords.type_of(value), (exactly(self._reader, value), *plain))
            return
        types = keywords.types(plain)
        if "integer" in types:
            spans = _around(keywords.bounds(plain), keywords.excluded(plain))
            yield table.shape(repr(spans), partial(self._number, plain, spans))
        if "string" in types:
            yield table.string(self._strings.rule(plain))
        yield from (self._container(kind, plain) for kind in ("array", "object") if kind in types)
        if constants := keywords.constants(plain):
            yield table.literals(constants)

    def _admitted(self, plain: Plain, values: list[Any]) -> list[Any]:
        """The scalars that meet the constraints of their own type."""
        admitted: list[Any] = [value for value in values if value is None or isinstance(value, bool)]
        if texts := [value for value in values if isinstance(value, str)]:
            admitted += filter(partial(self._strings.admits, self._strings.rule(plain)), texts)
        if numbers := [value for value in values if type(value) in (int, float)]:
            admitted += filter(keywords.bounds(plain).admits, numbers)
        return admitted

    def _number(self, plain: Plain, spans: list[Bounds]) -> Text:
        if ceiling := max(lowered_ceiling(bounds) or 0 for bounds in spans):
            warning = f"multipleOf needs too many states to allow magnitudes over {ceiling}, which are barred"
            self._reader.warn(plain, f"{warning}: count in larger units")
        regexes = self._strings.regexes
        regex = regexes.either([number_regex(regexes, bounds) for bounds in spans])
        return Text(regex, self._strings.automaton(regex))

    def _container(self, kind: str, plain: Plain) -> int:
        # Only these keywords can tell one container from another, so schemas that lack them share a shape.
        plain = tuple(schema for schema in plain if not keywords.OF_CONTAINERS[kind].isdisjoint(schema))
        identity = (kind, *map(id, plain))
        if kind == "array":
            return self._table.shape(identity, partial(self._array, plain))
        return self._table.shape(identity, lambda: ObjectBuilder(self._table, plain).build())

    def _array(self, plain: Plain) -> Array:
        contained, broken = keywords.contained(plain), keywords.every(plain, Derived.BREAKS_ITEMS)
        items = []
        for index in range(keywords.prefix_length((*plain, *broken)) + 1):
            wanted = contained + [self._reader.negated(*keywords.item((schema,), index)) for schema in broken]
            marks: list[Mark] = [(1 << bit, schema) for bit, schema in enumerate(wanted)]
            items.append(self._table.options(keywords.item(plain, index), 0, marks))
        least, most = keywords.bounded_counts(plain, "Items")
        needed = (1 << len(contained) + len(broken)) - 1
        # If any first item satisfies the marks, they amount to a minimum length of 1, which the grammar can enforce.
        if needed and items[0][0].bits == needed:
            least, needed = max(least, 1), 0
        distinct = any(keywords.every(plain, "uniqueItems")) and (most is None or most > 1)
        if distinct and least > MAX_DIFFERENT_ITEMS:
            raise FormatError(f"minItems is over {MAX_DIFFERENT_ITEMS}, the limit beside uniqueItems: lower it")
        return Array(tuple(items), needed, least, most, distinct)


def _around(bounds: Bounds, excluded: list[Any]) -> list[Bounds]:
    """The parts of `bounds` that lie between the excluded numbers."""
    spans = []
    for gap in sorted({value for value in excluded if type(value) in (int, float) and bounds.within(value)}):
        spans.append(replace(bounds, upper=(gap, True)))
        bounds = replace(bounds, lower=(gap, True))
    return [*spans, bounds]

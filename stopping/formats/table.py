"""A layout under construction: it numbers shapes and values, and holds the objects that the builders share."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from stopping.formats.conditions import Conditions
from stopping.formats.keywords import Conjunction, Schema
from stopping.formats.layout import Option, Shape
from stopping.formats.limits import MAX_SHAPES, FormatError
from stopping.formats.overlap import Prover
from stopping.formats.regexes import RegexTable
from stopping.formats.scalars import Literals
from stopping.formats.schema import SchemaReader
from stopping.formats.strings import StringRule, Strings

# A mark's bit, and the schema of the values that set it.
Mark = tuple[int, Schema]


class Table:
    def __init__(self, reader: SchemaReader, regexes: RegexTable) -> None:
        self.reader, self.prover, self.strings = reader, Prover(reader), Strings(reader, regexes)
        self.alternatives = Conditions(reader, self.prover).alternatives
        self.shapes: list[Shape] = []
        # The schemas of each value that has been asked for.
        self.wanted: list[Conjunction] = []
        self._shape_numbers: dict[Hashable, int] = {}
        self._value_numbers: dict[Hashable, int] = {}

    def value(self, schemas: Conjunction) -> int:
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        number = self._value_numbers.setdefault(tuple(distinct), len(self.wanted))
        if number == len(self.wanted):
            self.wanted.append(tuple(distinct.values()))
        return number

    def shape(self, identity: Hashable, make: Callable[[], Shape]) -> int:
        if identity not in self._shape_numbers:
            if max(len(self.shapes), len(self.wanted)) > MAX_SHAPES:
                raise FormatError(f"over {MAX_SHAPES} distinct names and values: split the schema")
            self.shapes.append(make())
            self._shape_numbers[identity] = len(self.shapes) - 1
        return self._shape_numbers[identity]

    def literals(self, values: list[Any]) -> int:
        values = values + [int(v) for v in values if isinstance(v, float) and v.is_integer()]
        words = tuple(sorted({word.encode() for value in values for word in _spellings(value)}))
        return self.shape(words, lambda: Literals(words))

    def string(self, rule: StringRule) -> int:
        return self.shape(("string", rule), lambda: self.strings.text(rule))

    def options(self, schemas: Conjunction, bits: int, marks: Sequence[Mark]) -> tuple[Option, ...]:
        """Any value of `schemas`, which sets `bits`, and then the narrower values that set a mark too."""
        exclusive, some = self.prover.exclusive, []
        for bit, wanted in marks:
            if exclusive((*schemas, wanted)):
                continue
            if exclusive((*schemas, _opposite(self.reader, wanted))):
                bits |= bit
            else:
                some.append((bit, wanted))
        # The walker combines the marks of all options that a value fits. A closing picks one option, so add one that
        # has all the marks.
        groups = [[mark] for mark in some] + [some] * (len(some) > 1)
        narrower = [((*schemas, *(wanted for _, wanted in group)), sum(bit for bit, _ in group)) for group in groups]
        return Option(self.value(schemas), bits), *(Option(self.value(each), bits | more) for each, more in narrower)


def _opposite(reader: SchemaReader, schema: Schema) -> Schema:
    is_negation = isinstance(schema, dict) and schema.keys() == {"not"}
    return schema["not"] if isinstance(schema, dict) and is_negation else reader.negated(schema)


def _spellings(value: Any) -> set[str]:
    escaped = json.dumps(value)
    return {escaped, json.dumps(value, ensure_ascii=False)} if "\\u" in escaped else {escaped}

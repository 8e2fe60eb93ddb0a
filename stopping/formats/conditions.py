"""Eliminate `not`, `if` and dependent schemas, by splitting a plain conjunction (see `schema`) into cases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stopping.formats import keywords
from stopping.formats.keywords import Conjunction, Derived, Keywords, Plain, Schema
from stopping.formats.negation import has_open_rules, member_failures
from stopping.formats.overlap import Prover
from stopping.formats.schema import SchemaReader, check_alternatives

_CONDITIONAL = frozenset(["not", "if", "dependencies", "dependentSchemas"])


class _Condition(NamedTuple):
    """One of the `cases` must hold, unless the value cannot satisfy the `premise` anyway.

    For a `not`, `cases` is None: its cases are the ways to fail the `premise`, and are worked out only if needed.
    """

    source: Keywords
    premise: Schema
    cases: list[Conjunction] | None = None


class Conditions:
    def __init__(self, reader: SchemaReader, prover: Prover) -> None:
        self._reader, self._prover = reader, prover

    def alternatives(self, schemas: Conjunction) -> list[Plain]:
        """Plain conjunctions with no logical keyword left to apply, whose union allows the same values as `schemas`."""
        found: dict[frozenset[int], Plain] = {}
        todo = [(plain, self._conditions(plain)) for plain in reversed(self._options(schemas))]
        while todo:
            plain, pending = todo.pop()
            if pending:
                with self._reader.at(pending[0].source):
                    cases = reversed(self._split(plain, pending[0]))
                    todo += [(plain + added, self._conditions(added) + pending[1:]) for added in cases]
            else:
                found.setdefault(frozenset(map(id, plain)), plain)
                check_alternatives(len(found))
        return list(found.values())

    def _options(self, schemas: Conjunction) -> list[Plain]:
        return self._reader.alternatives(schemas, self._prover.exclusive)

    def _conditions(self, plain: Plain) -> list[_Condition]:
        return [each for schema in plain if not _CONDITIONAL.isdisjoint(schema) for each in self._read(schema)]

    def _read(self, schema: Keywords) -> Iterator[_Condition]:
        reader = self._reader
        if "if" in schema and ("then" in schema or "else" in schema):
            premise, then, otherwise = schema["if"], schema.get("then", True), schema.get("else", True)
            yield _Condition(schema, True, [(premise, then), (reader.negated(premise), otherwise)])
        for name, demand in keywords.dependencies(schema):
            # A dependency that only lists other properties needs no cases: the object's shape enforces it.
            if not isinstance(demand, list):
                present = reader.made({"type": "object", Derived.PRESENT: [name]})
                yield _Condition(schema, present, [(reader.made({"properties": {name: False}}),), (present, demand)])
        if "not" in schema:
            yield _Condition(schema, schema["not"])

    def _split(self, plain: Plain, condition: _Condition) -> list[Plain]:
        """What each possible case adds to `plain`."""
        reader, prover = self._reader, self._prover
        if prover.excludes(plain, (condition.premise,)):
            return [()]
        there, found = set(map(id, plain)), []
        for case in prover.failures(condition.premise) if condition.cases is None else condition.cases:
            for option in self._options(case):
                option = reader.loosened(tuple(schema for schema in option if id(schema) not in there))
                if not (added := tuple(schema for schema in option if id(schema) not in there)):
                    return [()]
                if prover.impossible(plain + added):
                    continue
                for keyword in keywords.every(added, Derived.BREAKS_KEYWORD):
                    reader.warn(added, f"a value that is valid only because it breaks this {keyword} is barred")
                    break
                else:
                    found.append(tuple(self._simplified(plain, schema) for schema in added))
        return found

    def _simplified(self, plain: Plain, schema: Keywords) -> Keywords:
        """If only one member or item, such as a tag, can make a negated schema fail, state that in plain keywords."""
        broken = schema.get(Derived.BREAKS_MEMBERS)
        if broken is None or has_open_rules(broken):
            return schema
        ways = (way for way in member_failures(self._reader, broken) if not self._prover.impossible((*plain, way)))
        first = next(ways, schema)
        return first if next(ways, None) is None else schema

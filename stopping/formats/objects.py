"""Build an object's shape from the plain schemas (see `schema`) that apply to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations

from stopping.formats import keywords
from stopping.formats.keywords import Conjunction, Derived, Plain
from stopping.formats.layout import Clause, Member, Object
from stopping.formats.limits import MAX_DIFFERENT_NAMES, MAX_NAME_CLASSES, FormatError, TooComplex
from stopping.formats.table import Mark, Table


class ObjectBuilder:
    """Gives each declared name a bit, and then a mark for each negated schema that the object must fail."""

    def __init__(self, table: Table, plain: Plain) -> None:
        self._table, self._plain = table, plain
        self._broken: Plain = tuple(keywords.every(plain, Derived.BREAKS_MEMBERS))
        self._dependencies = [
            (name, others) for s in plain for name, others in keywords.dependencies(s) if isinstance(others, list)
        ]
        names = keywords.names_in(plain, "properties", "required", Derived.PRESENT)
        names += keywords.names_in(self._broken, "properties", "required", Derived.PRESENT)
        names += [each for name, others in self._dependencies for each in (name, *others)]
        self._bits = {name: 1 << index for index, name in enumerate(dict.fromkeys(names))}
        self._marks = [(1 << index, schema) for index, schema in enumerate(self._broken, len(self._bits))]
        self._patterns = keywords.names_in(plain + self._broken, "patternProperties")

    def build(self) -> Object:
        plain, bits = self._plain, self._bits
        required, needed = set(keywords.names_in(plain, "required")), keywords.needed(plain)
        undeclared = tuple(self._undeclared())
        least, most = keywords.bounded_counts(plain, "Properties")
        if undeclared and least - len(bits) > MAX_DIFFERENT_NAMES:
            raise FormatError(f"minProperties asks for over {MAX_DIFFERENT_NAMES} undeclared names: lower it")
        clauses = [Clause(bits[other], bits[name]) for name, others in self._dependencies for other in others]
        clauses += [Clause(mark, sum(map(bits.__getitem__, keywords.needed((s,))))) for mark, s in self._marks]
        # A repeated name would be counted twice, or replace the value that set a mark.
        is_marked = any(option.bits for member in undeclared for option in member.options)
        return Object(
            ordered=tuple(self._declared(name) for name in bits if name in required),
            unordered=tuple(self._declared(name) for name in bits if name not in required),
            undeclared=undeclared,
            needed=sum(map(bits.__getitem__, needed)),
            clauses=tuple(dict.fromkeys(clauses)),
            least=least if least > len(needed) else 0,
            most=most if undeclared or (most is not None and most < len(bits)) else None,
            welcoming=any("additionalProperties" in schema or "patternProperties" in schema for schema in plain),
            distinct=is_marked or (bool(undeclared) and least > len(needed) + 1),
        )

    def _declared(self, name: str) -> Member:
        table = self._table

        def read(plain: Plain, wide: bool) -> Conjunction:
            return keywords.member(plain, name, lambda pattern: table.strings.matches(pattern, name, wide))

        # Where validators differ on whether the name matches a pattern, its value satisfies both readings.
        schemas = read(self._plain, False) + (read(self._plain, True) if self._patterns else ())
        marks: list[Mark] = []
        for mark, broken in self._marks:
            if self._has_name(self._names_breaking(broken), name):
                marks.append((mark, True))
            elif (rules := read((broken,), False)) == read((broken,), True):
                marks.append((mark, table.reader.negated(*rules)))
        key = table.literals([name] if self._has_name(self._naming, name) else [])
        return Member(key, self._bits[name], table.options(schemas, self._bits[name], marks))

    def _undeclared(self) -> Iterator[Member]:
        table, strings = self._table, self._table.strings
        for matched in self._name_classes():
            schemas = keywords.member(self._plain, None, matched.__contains__)
            if any(schema is False for schema in schemas):
                continue
            unmatched = strings.other_than(self._bits, (p for p in self._patterns if p not in matched))
            free = strings.regexes.both([unmatched, *map(strings.pattern, matched)])
            marks = [(mark, self._breaking(broken, matched.__contains__)) for mark, broken in self._marks]
            options = table.options(schemas, 0, marks)
            yield from (Member(key, 0, options) for key in self._keys(self._naming, free))
            for bits, naming in self._misnamings:
                yield from (Member(key, 0, table.options(schemas, bits, marks)) for key in self._keys(naming, free))

    def _name_classes(self) -> list[tuple[str, ...]]:
        """The sets of patterns that some name may match all of."""
        strings, patterns = self._table.strings, self._patterns
        classes: list[tuple[str, ...]] = [(pattern,) for pattern in patterns]
        most = len(classes) + MAX_NAME_CLASSES
        # A class that is added is extended in its turn.
        for matched in classes:
            for pattern in patterns[patterns.index(matched[-1]) + 1 :]:
                try:
                    if len(classes) >= most:
                        raise TooComplex
                    if strings.is_possible(strings.regexes.both(map(strings.pattern, (*matched, pattern)))):
                        classes.append((*matched, pattern))
                except TooComplex:
                    warning = "patternProperties overlap in too many ways, so a name that matches several may be barred"
                    self._table.reader.warn(self._plain, warning)
                    return [*classes, ()]
        return [*classes, ()]

    def _breaking(self, broken: keywords.Keywords, matches: Callable[[str], bool]) -> keywords.Schema:
        return self._table.reader.negated(*keywords.member((broken,), None, matches))

    @cached_property
    def _naming(self) -> list[Plain]:
        return self._names(*keywords.every(self._plain, "propertyNames"))

    @cached_property
    def _misnamings(self) -> list[tuple[int, list[Plain]]]:
        """The marks that one name can earn by breaking `propertyNames`, each with the alternatives for that name."""
        own, negated = keywords.every(self._plain, "propertyNames"), self._table.reader.negated
        opposites = {mark: negated(broken.get("propertyNames", True)) for mark, broken in self._marks}
        marks = [mark for mark, opposite in opposites.items() if opposite is not False]
        most = len(marks) if 2 ** len(marks) <= MAX_NAME_CLASSES else 1
        groups = (group for size in range(most) for group in combinations(marks, size + 1))
        return [(sum(group), self._names(*own, *(opposites[mark] for mark in group))) for group in groups]

    def _names_breaking(self, broken: keywords.Keywords) -> list[Plain]:
        opposite = self._table.reader.negated(broken.get("propertyNames", True))
        return [] if opposite is False else self._names(opposite)

    def _names(self, *schemas: keywords.Schema) -> list[Plain]:
        """The alternatives for a name that satisfies `schemas`."""
        table = self._table
        found = table.alternatives((*schemas, table.reader.made({"type": "string"}))) if schemas else [()]
        return [rules for rules in found if "string" in keywords.types(rules)]

    def _has_name(self, naming: list[Plain], name: str) -> bool:
        strings = self._table.strings
        return any(
            not rules or (name in _listed_or(rules, name) and strings.admits(strings.rule(rules), name))
            for rules in naming
        )

    def _keys(self, naming: list[Plain], free: int) -> Iterator[int]:
        table, strings = self._table, self._table.strings
        for rules in naming:
            rule, values = strings.rule(rules, free), keywords.listed(rules)
            yield (
                table.string(rule) if values is None else table.literals([v for v in values if strings.admits(rule, v)])
            )


def _listed_or(rules: Plain, name: str) -> list[str]:
    values = keywords.listed(rules)
    return [name] if values is None else values

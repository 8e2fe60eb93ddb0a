"""Prove that no value satisfies several schemas at once. Most `oneOf`s then need no negation, and `if`s lose cases.

A proof covers every JSON value, not only those that the server would write. When in doubt, the answer is "not proved".
"""

from __future__ import annotations

from typing import Any

from stopping.formats import keywords
from stopping.formats.keywords import Conjunction, Derived, Keywords, Plain, Schema
from stopping.formats.negation import failures, has_open_rules, member_failures
from stopping.formats.schema import SchemaReader

_DEPTH = 4
_OPPOSITES = (("pattern", Derived.UNMATCHED), ("format", Derived.NOT_FORMAT))


class Prover:
    def __init__(self, reader: SchemaReader) -> None:
        self._reader = reader
        self._known: dict[tuple[int, ...], bool] = {}
        self._failures: dict[int, list[Conjunction]] = {}

    def failures(self, schema: Schema) -> list[Conjunction]:
        if id(schema) not in self._failures:
            self._failures[id(schema)] = failures(self._reader, schema)
        return self._failures[id(schema)]

    def exclusive(self, schemas: Conjunction, depth: int = _DEPTH) -> bool:
        """Whether it can be proved that no value satisfies all of `schemas`."""
        schemas = tuple(schema for schema in schemas if schema is not True)
        if any(schema is False for schema in schemas):
            return True
        if depth <= 0 or not schemas:
            return False
        key = (depth, *map(id, schemas))
        if key not in self._known:
            self._known[key] = self._contradict(schemas) or self.excludes((), schemas, depth)
        return self._known[key]

    def excludes(self, plain: Plain, schemas: Conjunction, depth: int = _DEPTH) -> bool:
        """Whether no value of `plain` satisfies all of `schemas`. Only the `not`s of `schemas` are looked into."""
        return all(
            self.impossible(plain + option, depth) or any(self._never_fails(plain + option, s, depth) for s in option)
            for option in self._reader.alternatives(schemas)
        )

    def impossible(self, plain: Plain, depth: int = _DEPTH) -> bool:
        self._reader.spend(1)
        values = keywords.listed(plain)
        if values is not None:
            return all(_out_of_bounds(plain, value) for value in values)
        kinds = keywords.types(plain) - {"boolean", "null"}
        return not keywords.constants(plain) and all(self._none_of_type(plain, kind, depth) for kind in sorted(kinds))

    def _contradict(self, schemas: Conjunction) -> bool:
        """Whether one of the schemas is the negation of another."""
        follow = self._reader.followed
        negated = [schema["not"] for schema in schemas if isinstance(schema, dict) and schema.keys() == {"not"}]
        return any(_same(follow(one), follow(other)) for one in negated for other in schemas)

    def _never_fails(self, plain: Plain, schema: Keywords, depth: int) -> bool:
        if "not" not in schema or depth <= 1 or schema["not"] is False:
            return False
        return all(self.excludes(plain, way, depth - 1) for way in self.failures(schema["not"]))

    def _none_of_type(self, plain: Plain, kind: str, depth: int) -> bool:
        if kind in ("integer", "number"):
            bounds = keywords.bounds(plain)
            if not set(bounds.non_multiples).isdisjoint([*bounds.multiples, *[1] * bounds.integer]):
                return True
            if not (bounds.lower and bounds.upper):
                return False
            return bounds.lower[0] >= bounds.upper[0] and not bounds.within(bounds.lower[0])
        least, most = keywords.counts(plain, {"string": "Length", "array": "Items", "object": "Properties"}[kind])
        if most is not None and least > most:
            return True
        if kind == "string":
            return any(set(keywords.every(plain, yes)) & set(keywords.every(plain, no)) for yes, no in _OPPOSITES)
        return self._no_array(plain, least, depth) if kind == "array" else self._no_object(plain, depth)

    def _no_array(self, plain: Plain, least: int, depth: int) -> bool:
        places = range(min(least, keywords.prefix_length(plain) + 1))
        if any(self.exclusive(keywords.item(plain, place), depth - 1) for place in places):
            return True
        for broken in keywords.every(plain, Derived.BREAKS_ITEMS):
            places = range(keywords.prefix_length((*plain, broken)) + 1)
            opposites = [self._reader.negated(*keywords.item((broken,), place)) for place in places]
            if all(self.exclusive((*keywords.item(plain, at), opposites[at]), depth - 1) for at in places):
                return True
        return False

    def _no_object(self, plain: Plain, depth: int) -> bool:
        members = [_known_member(plain, name) for name in keywords.needed(plain)]
        # A discriminating tag gives a proof at once, so check every property shallowly before going deep into any.
        if any(self.exclusive(m, reach) for reach in sorted({min(1, depth - 1), depth - 1}) for m in members):
            return True
        rest = tuple(schema for schema in plain if Derived.BREAKS_MEMBERS not in schema)
        return any(
            not has_open_rules(broken)
            and all(self.impossible((*rest, way), depth) for way in member_failures(self._reader, broken))
            for broken in keywords.every(plain, Derived.BREAKS_MEMBERS)
        )


def _known_member(plain: Plain, name: str) -> Conjunction:
    """The schemas of a property's value, as far as they are known without matching any pattern."""
    unpatterned = tuple(s for s in plain if "patternProperties" not in s or name in s.get("properties", ()))
    return keywords.member(unpatterned, name, lambda _: False)


def _same(one: Schema, other: Schema) -> bool:
    """Two copies of a reference can mean different schemas, so a schema that has one equals only itself."""
    return one is other or (one == other and (text := repr(one)) == repr(other) and "'$" not in text)


def _out_of_bounds(plain: Plain, value: Any) -> bool:
    if isinstance(value, str):
        least, most = keywords.counts(plain, "Length")
        return len(value) < least or (most is not None and len(value) > most)
    return type(value) in (int, float) and not keywords.bounds(plain).within(value)

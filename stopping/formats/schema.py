"""Read a JSON Schema: its text, its references, and the alternatives that its combinators stand for.

A *conjunction* is a tuple of schemas that a value must satisfy all at once. `SchemaReader.alternatives` turns one
into conjunctions of *plain* schemas: those whose `$ref`, `allOf`, `anyOf`, `oneOf` and `nullable` have been taken into
account. What is left of the logic, such as `not` and `if`, is for `conditions` to settle.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from stopping.errors import excerpt
from stopping.formats import keywords
from stopping.formats.keywords import CONSTRAINTS, EFFECTIVE, REFERENCES, Conjunction, Derived, Keywords, Plain, Schema
from stopping.formats.limits import MAX_ALTERNATIVES, FormatError
from stopping.formats.references import References

_MAX_STEPS = 1_000_000
_MAX_WARNINGS = 8
# Says that nothing satisfies a conjunction.
Exclusive = Callable[[Conjunction], bool]


class SchemaReader:
    """Reads one schema document. Schemas are compared by `id`, so it keeps every derived schema alive."""

    def __init__(self, source: str) -> None:
        self._known: dict[int, Keywords] = {}
        try:
            self.root: Schema = json.loads(
                source, object_hook=self._keep, parse_float=_finite, parse_int=_integer, parse_constant=_finite
            )
        except json.JSONDecodeError as error:
            raise FormatError(f"not valid JSON: {error}") from None
        self.references = References(self.root)
        self.warnings: list[str] = []
        self._warned: set[str] = set()
        self._checked: set[int] = set()
        self._made: dict[Hashable, Keywords] = {}
        self._origins: dict[int, Keywords] = {}
        self._expansions: dict[tuple[int, bool], list[Plain]] = {}
        self._steps = 0

    def made(self, schema: Keywords, origin: Keywords | None = None) -> Keywords:
        """Intern a derived schema. Errors in it are reported at the place of `origin`."""
        schema = self._keep(self._made.setdefault(self._key(schema), schema))
        self._checked.add(id(schema))
        if origin is not None and origin is not schema:
            self._origins.setdefault(id(schema), self._origins.get(id(origin), origin))
        return schema

    def negated(self, *schemas: Schema) -> Schema:
        """The schema of the values that fail at least one of `schemas`."""
        parts = [schema for schema in schemas if schema is not True and schema != {}]
        if not parts or any(part is False for part in parts):
            return bool(parts)
        part = parts[0] if len(parts) == 1 else self.made({"allOf": parts})
        return self.made({"not": part}, parts[0] if isinstance(parts[0], dict) else None)

    def place(self, schemas: Conjunction) -> str | None:
        """The JSON Pointer of the first of `schemas` that is, or derives from, a part of the caller's document."""
        written = (self._origins.get(id(schema), schema) for schema in schemas if isinstance(schema, dict))
        return next(filter(None, map(self.references.place, written)), None)

    @contextmanager
    def at(self, *schemas: Schema) -> Iterator[None]:
        """Give a refusal the place of these schemas, unless it has one."""
        try:
            yield
        except FormatError as error:
            error.place = error.place or self.place(schemas)
            raise

    def warn(self, schemas: Conjunction, warning: str) -> None:
        """Each warning is given once, at its first place."""
        if warning not in self._warned and len(self.warnings) < _MAX_WARNINGS:
            self._warned.add(warning)
            self.warnings.append(f"at {shortened(self.place(schemas) or '#')}: {warning}")

    def check(self, schema: Keywords) -> None:
        if id(schema) not in self._checked:
            with self.at(schema):
                keywords.check_keywords(schema)
            self._checked.add(id(schema))

    def targets(self, schema: Keywords) -> list[Schema]:
        """What a schema refers to."""
        if schema.keys().isdisjoint(REFERENCES):
            return []
        with self.at(schema):
            return [self.references.resolve(schema, keyword) for keyword in REFERENCES if keyword in schema]

    def followed(self, schema: Schema) -> Schema:
        """A schema that is only a `$ref` stands for its target."""
        for _ in range(8):
            if not (isinstance(schema, dict) and EFFECTIVE.intersection(schema) == {"$ref"}):
                break
            [schema] = self.targets(schema)
        return schema

    def alternatives(self, schemas: Conjunction, exclusive: Exclusive | None = None) -> list[Plain]:
        """Expand a conjunction into plain conjunctions, of which a value must satisfy one.

        With `exclusive`, each branch of a `oneOf` gets a `not` for every other branch that may overlap it. Without it
        the result is for proofs, and allows at least every value that any validator does.
        """
        found: list[Plain] = [()]
        for schema in schemas:
            found = self._joined(found, self._expand(schema, (), exclusive))
        return found

    def loosened(self, plain: Plain, kept: frozenset[str] = frozenset()) -> Plain:
        """Let required names, other than `kept`, come in any order. For names that are required only on a condition."""
        return tuple(self._loosen(schema, kept) for schema in plain)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise FormatError("$ref, allOf, anyOf, oneOf, not and if combine in too many ways: simplify the schema")

    def _expand(self, schema: Schema, inside: tuple[int, ...], exclusive: Exclusive | None) -> list[Plain]:
        if isinstance(schema, bool):
            return [()] if schema else []
        key = id(schema), exclusive is None
        if key not in self._expansions:
            with self.at(schema):
                self.check(schema)
                if id(schema) in inside:
                    raise FormatError("a $ref leads back to itself with no object or array in between: break the cycle")
                self._expansions[key] = self._combine(schema, (*inside, id(schema)), exclusive)
        return self._expansions[key]

    def _combine(self, schema: Keywords, inside: tuple[int, ...], exclusive: Exclusive | None) -> list[Plain]:
        # Old drafts ignore keywords beside a $ref. They are enforced anyway, as the caller intends, but no proof may
        # rely on them.
        own = {} if exclusive is None and self.references.ignores_siblings(schema) else schema
        found: list[Plain] = [() if CONSTRAINTS.isdisjoint(own) else (schema,)]
        for part in [*self.targets(schema), *own.get("allOf", ())]:
            found = self._joined(found, self._expand(part, inside, exclusive))
        for keyword in ("anyOf", "oneOf"):
            if keyword in own and (enum := self._as_enum(schema, keyword)):
                found = self._joined(found, [(enum,)])
            elif keyword in own:
                branches = [
                    [self._as_branch(o, schema) for o in self._expand(b, inside, exclusive)] for b in own[keyword]
                ]
                if keyword == "oneOf" and exclusive:
                    branches = list(map(self._joined, branches, self._only_one(schema, exclusive)))
                found = self._joined(found, [option for options in branches for option in options])
        if schema.get("nullable") is True and found != [()]:
            return [*found, (self.made({"type": "null"}),)]
        return found

    def _as_enum(self, union: Keywords, keyword: str) -> Keywords | None:
        """Turn a union of constants into one `enum`, however long. Schemas use that form to give each value a title."""
        values: list[Any] = []
        holders: Counter[Hashable] = Counter()
        for branch in union[keyword]:
            if not (isinstance(branch, dict) and EFFECTIVE.intersection(branch) <= {"const", "enum", "type"}):
                return None
            self.check(branch)
            if (listed := keywords.listed((branch,))) is None:
                return None
            values += listed
            holders.update(set(map(keywords.identity, listed)))
        kept = [value for value in values if keyword == "anyOf" or holders[keywords.identity(value)] == 1]
        return self.made({"enum": kept}, union)

    def _as_branch(self, option: Plain, union: Keywords) -> Plain:
        """Keep the order only of the required names that the branch declares and the union does not."""
        own = frozenset(keywords.names_in(option, "properties")).difference(union.get("properties", ()))
        return self.loosened(option, kept=own)

    def _loosen(self, schema: Keywords, kept: frozenset[str]) -> Keywords:
        if kept.issuperset(required := schema.get("required", ())):
            return schema
        present = [*schema.get(Derived.PRESENT, ()), *required]
        changes = {"required": [name for name in required if name in kept], Derived.PRESENT: present}
        return self.made({k: v for k, v in schema.items() if k in CONSTRAINTS or k in _QUALIFIERS} | changes, schema)

    def _only_one(self, schema: Keywords, exclusive: Exclusive) -> list[list[Plain]]:
        """For each branch of a `oneOf`, what a value must also satisfy so that it fits no other."""
        tag: Plain = ()
        match schema.get("discriminator"):
            # Pydantic leaves a tag that has a default out of `required`, and yet cannot read a value without it.
            case {"propertyName": str(name)}:
                tag = (self.made({"type": "object", Derived.PRESENT: [name]}),)
        branches = schema["oneOf"]
        rules = [list(tag) for _ in branches]
        for second in range(len(branches)):
            for first in range(second):
                if not exclusive((branches[first], branches[second], *tag)):
                    rules[first].append(self.made({"not": branches[second]}, schema))
                    rules[second].append(self.made({"not": branches[first]}, schema))
        ways = [[tuple(rule)] for rule in rules]
        for index, branch in enumerate(branches):
            if tag and (untagged := self._untagged(branch, tag, exclusive)) is not None:
                others = [*branches[:index], *branches[index + 1 :]]
                rivals = (other for other in others if not exclusive((branch, other, *untagged)))
                ways[index].append((*untagged, *(self.made({"not": rival}, schema) for rival in rivals)))
        return ways

    def _untagged(self, branch: Schema, tag: Plain, exclusive: Exclusive) -> Plain | None:
        """The schemas that select those values of a branch that cannot hold a tag, such as null, if any."""
        if exclusive((branch, *tag)):
            return ()
        stated = (keywords.types(plain) for plain in self.alternatives((branch,)) if keywords.every(plain, "type"))
        others = sorted(set().union(*stated) - {"object"})
        return (self.made({"type": others}),) if others else None

    def _joined(self, these: list[Plain], those: list[Plain]) -> list[Plain]:
        self.spend(len(these) * len(those))
        joined = {}
        for one in these:
            for other in those:
                parts = {id(part): part for part in one + other}
                joined[tuple(parts)] = tuple(parts.values())
        check_alternatives(len(joined))
        return list(joined.values())

    def _keep(self, schema: Keywords) -> Keywords:
        return self._known.setdefault(id(schema), schema)

    def _key(self, value: Any) -> Hashable:
        if isinstance(value, dict):
            return id(value) if id(value) in self._known else tuple((k, self._key(v)) for k, v in value.items())
        return (list, *map(self._key, value)) if isinstance(value, list) else (type(value).__name__, value)


# Keywords that mean something only beside one of the constraints.
_QUALIFIERS = ("then", "else", "minContains")


def check_alternatives(count: int) -> None:
    if count > MAX_ALTERNATIVES:
        raise FormatError(
            f"anyOf, oneOf, not and if give a value over {MAX_ALTERNATIVES} alternatives: use fewer, or an enum"
        )


def shortened(place: str) -> str:
    """Make a JSON Pointer fit in a one-line message. Its names are the caller's, and may be long or unprintable."""
    place = place if len(place) <= 120 else f"{place[:40]}...{place[-77:]}"
    return place if place.isprintable() else repr(place)


def _finite(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise FormatError(f"the number {excerpt(spelling, 30)} is not a finite float: use a smaller one")
    return value


def _integer(spelling: str) -> int:
    _finite(spelling)
    return int(spelling)

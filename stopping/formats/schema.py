"""Read a JSON Schema: its text, its references, and the alternatives that its combinators stand for.

A *conjunction* is a tuple of schemas that a value must satisfy all at once. `SchemaReader.alternatives` turns one
into conjunctions of *plain* schemas: those whose `$ref`, `allOf`, `anyOf` and `oneOf` have been taken into account.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from stopping.errors import excerpt
from stopping.formats.keywords import CONSTRAINTS, Conjunction, Plain, Schema, check_keywords
from stopping.formats.limits import MAX_ALTERNATIVES, MAX_SCHEMA_DEPTH, FormatError

_MAX_STEPS = 500_000


class SchemaReader:
    """One schema document. Schemas are told apart by identity, so every one that is made up is kept here."""

    def __init__(self, source: str) -> None:
        try:
            self.root: Schema = json.loads(source, parse_float=_finite, parse_int=_integer, parse_constant=_finite)
        except json.JSONDecodeError as error:
            raise FormatError(f"not valid JSON: {error}") from None
        self._anchors: dict[str, Schema] = {}
        self._rebased: set[int] = set()
        self._survey(self.root, 0, False)
        self._checked: set[int] = set()
        self._made: dict[str, dict[str, Any]] = {}
        self._steps = 0

    def made(self, schema: dict[str, Any]) -> dict[str, Any]:
        return self._made.setdefault(json.dumps(schema), schema)

    def alternatives(self, schemas: Conjunction, exclusive: Callable[[Conjunction], bool] | None = None) -> list[Plain]:
        """With `exclusive`, which says that nothing satisfies a conjunction, each `oneOf` is proved to be an `anyOf`.

        Without it each is taken as one, so the alternatives may allow more than the schemas do.
        """
        found: list[Plain] = [()]
        for schema in schemas:
            found = self._joined(found, self._expand(schema, (), schemas, exclusive))
        return found

    def _expand(
        self,
        schema: Schema,
        inside: tuple[int, ...],
        around: Conjunction,
        exclusive: Callable[[Conjunction], bool] | None,
    ) -> list[Plain]:
        if isinstance(schema, bool):
            return [()] if schema else []
        self._spend(1)
        if id(schema) not in self._checked:
            check_keywords(schema)
            self._checked.add(id(schema))
        if id(schema) in inside:
            raise FormatError("a $ref leads back to itself with no object or array in between: break the cycle")
        if "not" in schema and schema["not"] is not False:
            return []
        inside += (id(schema),)
        own: Plain = (schema,) if CONSTRAINTS.intersection(schema) else ()
        found = [own]
        for part in [*([self._resolve(schema)] if "$ref" in schema else []), *schema.get("allOf", ())]:
            found = self._joined(found, self._expand(part, inside, around, exclusive))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [o for branch in schema[keyword] for o in self._expand(branch, inside, around, exclusive)]
                found = self._joined(found, options)
        if "oneOf" in schema and exclusive:
            found = self._joined(found, [self._prove_one_of(schema, around, exclusive)])
        return found

    def _prove_one_of(
        self, schema: dict[str, Any], around: Conjunction, exclusive: Callable[[Conjunction], bool]
    ) -> Plain:
        """What a value must also satisfy so that it fits only one branch."""
        tag: Plain = ()
        match schema.get("discriminator"):
            # Pydantic leaves a tag that has a default out of `required`, and without it a value fits every branch.
            case {"propertyName": str(name)}:
                tag = (self.made({"type": "object", "required": [name]}),)
        branches = schema["oneOf"]
        for second in range(len(branches)):
            for first in range(second):
                pair = (branches[first], branches[second], *tag)
                if not exclusive(pair) and not exclusive((*pair, *around)):
                    raise FormatError(
                        f"oneOf cannot be enforced, as a value may fit both branch {first} and branch {second}: "
                        "use anyOf, or give each branch a required property with its own const"
                    )
        return tag

    def _joined(self, these: list[Plain], those: list[Plain]) -> list[Plain]:
        self._spend(len(these) * len(those))
        joined = {}
        for one in these:
            for other in those:
                parts = {id(part): part for part in one + other}
                joined[tuple(parts)] = tuple(parts.values())
        if len(joined) > MAX_ALTERNATIVES:
            raise FormatError(
                f"anyOf and oneOf give a value over {MAX_ALTERNATIVES} alternatives: use fewer, or an enum"
            )
        return list(joined.values())

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise FormatError("$ref, allOf, anyOf and oneOf combine in too many ways: simplify the schema")

    def _resolve(self, schema: dict[str, Any]) -> Schema:
        reference: str = schema["$ref"]
        base, _, fragment = reference.partition("#")
        own = self.root.get("$id") if isinstance(self.root, dict) else None
        if base and not (isinstance(own, str) and base == own.rstrip("#")):
            raise FormatError(f"$ref {excerpt(reference)} is remote, and nothing is fetched: copy it into $defs")
        if id(schema) in self._rebased:
            raise FormatError(
                f"$ref {excerpt(reference)} lies under a nested $id, which is not supported: remove the $id"
            )
        anchor, *steps = unquote(fragment).split("/")
        try:
            target: Any = self._anchors[anchor] if anchor else self.root
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) and name.isdigit() else name]
        except (LookupError, TypeError, ValueError):
            target = None
        if not isinstance(target, dict | bool):
            raise FormatError(f"$ref {excerpt(reference)} points at no schema: define it, or correct the path")
        return target

    def _survey(self, value: Any, depth: int, rebased: bool) -> None:
        if depth > MAX_SCHEMA_DEPTH:
            raise FormatError(f"nested over {MAX_SCHEMA_DEPTH} levels deep: move the inner parts into $defs")
        if isinstance(value, dict):
            identifier = value.get("$id")
            if isinstance(identifier, str) and identifier.startswith("#"):
                self._anchors[identifier[1:]] = value
            elif isinstance(identifier, str) and depth:
                rebased = True
            if rebased:
                self._rebased.add(id(value))
            elif isinstance(value.get("$anchor"), str):
                self._anchors[value["$anchor"]] = value
            value = [*value, *value.values()]
        if isinstance(value, list):
            for inner in value:
                self._survey(inner, depth + 1, rebased)
        elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            raise FormatError(
                f"the string {excerpt(ascii(value))} has a lone surrogate, which no text can hold: remove it"
            )


def _finite(spelling: str) -> float:
    if not math.isfinite(value := float(spelling)):
        raise FormatError(f"the number {excerpt(spelling, 30)} is not a finite float: use a smaller one")
    return value


def _integer(spelling: str) -> int:
    _finite(spelling)
    return int(spelling)

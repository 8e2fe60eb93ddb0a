"""Locate each part of a JSON Schema document, and resolve its references. Nothing is ever fetched.

A reference is first read by the rules of the draft that the document declares, as a validator reads it. Real schemas
mix drafts and carry junk identifiers, so one that leads nowhere by those rules is read again, with the identifiers of
every draft. The second reading only gives a meaning to references for which a validator has none.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

from stopping.errors import excerpt
from stopping.formats.limits import MAX_SCHEMA_DEPTH, FormatError

_Schema = dict[str, Any] | bool

_LATEST = 2020
_DRAFTS = {
    **{f"http://json-schema.org/draft-0{draft}/schema": draft for draft in (3, 4, 6, 7)},
    "https://json-schema.org/draft/2019-09/schema": 2019,
    "https://json-schema.org/draft/2020-12/schema": 2020,
}
# The keywords that hold a schema or a list of schemas, each with the first and last draft in which it does.
_APPLICATORS = {
    **dict.fromkeys(["items", "additionalProperties"], (3, _LATEST)),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "not"], (4, _LATEST)),
    **dict.fromkeys(["contains", "propertyNames"], (6, _LATEST)),
    **dict.fromkeys(["if", "then", "else"], (7, _LATEST)),
    **dict.fromkeys(["contentSchema", "unevaluatedItems", "unevaluatedProperties"], (2019, _LATEST)),
    "prefixItems": (2020, _LATEST),
    "additionalItems": (3, 2019),
    "extends": (3, 3),
}
# The same for those that hold schemas by name.
_MAPS = {
    **dict.fromkeys(["properties", "patternProperties", "definitions"], (3, _LATEST)),
    **dict.fromkeys(["$defs", "dependentSchemas"], (2019, _LATEST)),
    "dependencies": (3, 7),
}
# The keywords whose values are documents, however like schemas they look.
_DATA = frozenset(["const", "enum", "default", "example", "examples"])


class References:
    """One parsed document, whose parts are told apart by identity. Raises `FormatError` if it cannot be a schema."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._parents: dict[int, tuple[Any, str | int]] = {}
        self._targets: dict[tuple[int, str], _Schema] = {}
        self._survey(root, 0)

    def place(self, schema: dict[str, Any]) -> str | None:
        """A JSON Pointer such as `#/properties/a`, or None for a schema that is not part of the document."""
        if schema is not self._root and id(schema) not in self._parents:
            return None
        steps = [str(self._parents[id(part)][1]) for part in self._outward(schema) if part is not self._root]
        return "#" + "".join("/" + step.replace("~", "~0").replace("/", "~1") for step in reversed(steps))

    def draft(self, schema: dict[str, Any]) -> int:
        """The draft that `$schema` declares at or around `schema`: 3, 4, 6, 7, 2019, or by default 2020."""
        return next(filter(None, map(_declared, self._outward(schema))), _LATEST)

    def ignores_siblings(self, schema: dict[str, Any]) -> bool:
        """Whether `schema` has a `$ref` beside which validators read no other keyword, as they do up to draft 7."""
        if "$ref" not in schema or self.draft(self._root) > 7:
            return False
        return all((_declared(part) or 0) <= 7 for part in self._outward(schema))

    def resolve(self, schema: dict[str, Any], keyword: str = "$ref") -> _Schema:
        """The target of a `$ref`, `$dynamicRef` or `$recursiveRef` in a part of the document."""
        if (id(schema), keyword) not in self._targets:
            reference = schema[keyword]
            if not isinstance(reference, str):
                raise FormatError(f"{keyword} must be a string")
            try:
                self._targets[id(schema), keyword] = self._in_scope(self._find(schema, reference), keyword, reference)
            except _Unresolved as reason:
                raise FormatError(f"{keyword} {excerpt(reference)} {reason}") from None
        return self._targets[id(schema), keyword]

    @cached_property
    def _strict(self) -> _Identifiers:
        return _Identifiers(self._root, lenient=False)

    @cached_property
    def _lenient(self) -> _Identifiers:
        return _Identifiers(self._root, lenient=True)

    @cached_property
    def _anywhere(self) -> _Identifiers:
        return _Identifiers(self._root, lenient=True, under_unknown=True)

    def _find(self, schema: dict[str, Any], reference: str) -> _Schema:
        for targets in self._readings(schema, reference):
            if any(target != targets[0] for target in targets[1:]):
                raise _Unresolved("may mean several schemas, which have the same $id or $anchor: rename one")
            if targets:
                return targets[0]
        address = reference.partition("#")[0]
        if address and not self._lenient.named(_joined(self._bases(self._lenient, schema)[0], address), ""):
            raise _Unresolved("is remote, and nothing is fetched: copy it into $defs")
        raise _Unresolved("points at no schema: define it, or correct the path")

    def _readings(self, schema: dict[str, Any], reference: str) -> Iterator[list[_Schema]]:
        """What a reference may mean, from the validators' reading to the loosest."""
        address, _, fragment = reference.partition("#")
        yield self._strict.named(_joined(self._bases(self._strict, schema)[0], address), fragment)
        # Schema generators often give every subschema an id, and still write their pointers from the root.
        for base in self._bases(self._lenient, schema):
            yield self._lenient.named(_joined(base, address), fragment)
        yield self._lenient.spelled.get(reference, [])
        yield [target for named in self._lenient.spelled.get(address, []) for target in _pointed(named, fragment)]
        # OpenAPI keeps its schemas under `components`, which is no keyword.
        for base in self._bases(self._anywhere, schema):
            yield self._anywhere.named(_joined(base, address), fragment)

    def _in_scope(self, target: _Schema, keyword: str, reference: str) -> _Schema:
        """Resolve a dynamic reference: its target is the outermost anchor of that name on the validation path."""
        if isinstance(target, bool):
            return target
        if keyword == "$recursiveRef" and target.get("$recursiveAnchor") is True:
            resources = [resource for same in self._lenient.resources.values() for resource in same]
            rivals = [resource for resource in resources if resource.get("$recursiveAnchor") is True]
            outermost = [self._root] if len(rivals) == len(resources) else []
        elif target.get("$dynamicAnchor") == (name := reference.partition("#")[2]):
            bases = self._lenient.bases
            rivals = self._lenient.dynamic.get(name, [])
            outermost = [rival for rival in rivals if bases[id(rival)] == bases[id(self._root)]]
            # Validators disagree on whether a plain $ref to a dynamic anchor is dynamic.
            outermost = [rival for rival in outermost if keyword == "$dynamicRef" or rival is target]
        else:
            return target
        if not outermost and len(rivals) > 1:
            raise _Unresolved("has a target that depends on how it is reached: use a $ref to the one that is meant")
        return outermost[0] if outermost else target

    def _bases(self, identifiers: _Identifiers, schema: dict[str, Any]) -> list[str]:
        """The base URIs around a schema, the nearest first."""
        parts = [part for part in (*self._outward(schema), self._root) if id(part) in identifiers.bases]
        return list(dict.fromkeys(identifiers.bases[id(part)] for part in parts))

    def _outward(self, part: Any) -> Iterator[Any]:
        yield part
        while id(part) in self._parents:
            yield (part := self._parents[id(part)][0])

    def _survey(self, value: Any, depth: int) -> None:
        if isinstance(value, str):
            _check_text(value)
        elif value and isinstance(value, dict | list):
            if depth >= MAX_SCHEMA_DEPTH:
                raise FormatError(f"nested over {MAX_SCHEMA_DEPTH} levels deep: move the inner parts into $defs")
            for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
                if isinstance(step, str):
                    _check_text(step)
                if isinstance(inner, dict | list):
                    self._parents[id(inner)] = value, step
                self._survey(inner, depth + 1)


class _Unresolved(Exception):
    pass


class _Identifiers:
    """The `$id`s and anchors of a document. Only schemas have them: in an example or a constant they are data."""

    def __init__(self, root: dict[str, Any], *, lenient: bool, under_unknown: bool = False) -> None:
        self._root, self._lenient, self._under_unknown = root, lenient, under_unknown
        self.bases: dict[int, str] = {}
        self.resources: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.dynamic: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self.spelled: defaultdict[str, list[_Schema]] = defaultdict(list)
        self._anchors: defaultdict[tuple[str, str], list[_Schema]] = defaultdict(list)
        self._read(root, "", _LATEST)

    def named(self, uri: str, fragment: str) -> list[_Schema]:
        """The schemas at a URI, of which there are several only if an identifier is used twice."""
        if fragment and not unquote(fragment).startswith("/"):
            return self._anchors.get((uri, unquote(fragment)), [])
        resources = self.resources.get(uri, [])
        # A part that repeats the root's identifier does not take its place.
        if resources and resources[0] is self._root and (targets := _pointed(self._root, fragment)):
            return targets
        return [target for resource in resources for target in _pointed(resource, fragment)]

    def _read(self, schema: dict[str, Any], base: str, draft: int) -> None:
        draft = _declared(schema) or draft
        identifier, anchors = self._names(schema, draft)
        if identifier is not None:
            base = _joined(base, identifier.rstrip("#"))
        if identifier is not None or schema is self._root:
            self.resources[base].append(schema)
        self.bases[id(schema)] = base
        for anchor in anchors:
            self._anchors[base, anchor].append(schema)
        for keyword, value in schema.items():
            if keyword in ("$id", "id") and isinstance(value, str):
                self.spelled[value.rstrip("#")].append(schema)
            elif keyword == "$dynamicAnchor" and isinstance(value, str):
                self.dynamic[value].append(schema)
            elif drafts := _APPLICATORS.get(keyword) or _MAPS.get(keyword):
                if not (self._lenient or drafts[0] <= draft <= drafts[1]):
                    continue
                parts = list(value.values()) if keyword in _MAPS and isinstance(value, dict) else value
                for part in parts if isinstance(parts, list) else [parts]:
                    if isinstance(part, dict):
                        self._read(part, base, draft)
            elif self._under_unknown and keyword not in _DATA and isinstance(value, dict):
                self._read(value, base, draft)

    def _names(self, schema: dict[str, Any], draft: int) -> tuple[str | None, list[str]]:
        """The identifier that gives a schema a base URI of its own, if any, and its anchors."""
        identifier = schema.get("id" if draft <= 4 else "$id")
        if self._lenient and identifier is None:
            identifier = schema.get("$id", schema.get("id"))
        anchors = [schema.get("$anchor")] if draft >= 2019 or self._lenient else []
        anchors += [schema.get("$dynamicAnchor")] if draft >= 2020 or self._lenient else []
        if isinstance(identifier, str) and identifier.startswith("#"):
            anchors += [identifier[1:]] if draft <= 7 or self._lenient else []
            identifier = None
        elif not isinstance(identifier, str) or ("$ref" in schema and draft <= 7 and not self._lenient):
            identifier = None
        return identifier, [anchor for anchor in anchors if isinstance(anchor, str)]


def _declared(schema: Any) -> int | None:
    dialect = schema.get("$schema") if isinstance(schema, dict) else None
    return _DRAFTS.get(dialect.removesuffix("#")) if isinstance(dialect, str) else None


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address) if address else base
    except ValueError:  # Not a URI, but it can still be matched as it is spelled.
        return address


def _pointed(target: Any, pointer: str) -> list[_Schema]:
    """The schema at a JSON Pointer, if there is one."""
    first, *steps = unquote(pointer).split("/")
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) and name.isdigit() else name]
    except (LookupError, TypeError, ValueError):
        return []
    return [target] if isinstance(target, dict | bool) and not first else []


def _check_text(text: str) -> None:
    if not text.isascii() and text.encode(errors="ignore").decode() != text:
        raise FormatError(f"the string {excerpt(ascii(text))} has a lone surrogate, which no text can hold: remove it")


def subschemas(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `schema` and every subschema under any draft. The caller may edit each before its children are read."""
    yield schema
    for keyword, value in list(schema.items()):
        if keyword in _MAPS or keyword in _APPLICATORS:
            named = keyword in _MAPS and isinstance(value, dict)
            for inner in value.values() if named else value if isinstance(value, list) else [value]:
                if isinstance(inner, dict):
                    yield from subschemas(inner)

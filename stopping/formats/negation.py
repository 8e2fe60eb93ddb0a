"""Negate a schema, by listing the ways in which a value can fail it. Every failing value fits at least one way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stopping.formats import keywords
from stopping.formats.keywords import TYPES, Conjunction, Derived, Keywords, Schema
from stopping.formats.limits import FormatError
from stopping.formats.schema import SchemaReader
from stopping.formats.string_formats import STRING_FORMATS

_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_MEMBER_RULES = ("required", "properties", "patternProperties", "additionalProperties", "propertyNames")

# For each of these formats, a loose pattern that every valid text matches. A text that fails it is certainly not in the
# format. The patterns in `string_formats` cannot show that, since they allow only a subset.
OUTLINES = {
    "date": r"^\d{4}-\d\d-\d\d$",
    "time": r"^\d\d?:\d\d?:\d",
    "date-time": r"^\d{4}-\d\d-\d\d[Tt ]",
    "duration": r"^[+-]?P",
    **dict.fromkeys(["ipv4", "ip-address"], r"^\d+\.\d+\.\d+\.\d+$"),
    "uuid": r"^[^:/@ ]{8}-[^ ]{27}",
    **dict.fromkeys(["ipv6", "uri", "url", "iri"], ":"),
    **dict.fromkeys(["email", "idn-email", "name-email"], "@"),
    **dict.fromkeys(["hostname", "host-name", "idn-hostname"], r"^[^ :/@]*$"),
}


def failures(reader: SchemaReader, schema: Schema, inside: tuple[int, ...] = ()) -> list[Conjunction]:
    if isinstance(schema, bool):
        return [] if schema else [()]
    reader.check(schema)
    reader.spend(1)
    with reader.at(schema):
        if id(schema) in inside:
            raise FormatError("a $ref leads back to itself with no object or array in between: break the cycle")
        own = {} if reader.references.ignores_siblings(schema) else schema
        parts = [*reader.targets(schema), *own.get("allOf", ())]
        ways = [way for part in parts for way in failures(reader, part, (*inside, id(schema)))]
        if own:
            ways += [(reader.made(way, schema),) for way in _own_failures(reader, schema)]
            ways += _logical_failures(reader, schema)
    if schema.get("nullable") is True:
        return [(*way, reader.made({Derived.EXCLUDED: [None]})) for way in ways]
    return ways


def member_failures(reader: SchemaReader, schema: Keywords) -> Iterator[Keywords]:
    """The ways to break `properties` and `required`, one for each name."""
    required = keywords.needed((schema,))
    for name in keywords.names_in((schema,), "properties", "required", Derived.PRESENT):
        opposite = reader.negated(schema.get("properties", {}).get(name, True))
        present = {} if name in required else {Derived.PRESENT: [name]}
        yield reader.made({"type": "object", "properties": {name: opposite}} | present, schema)


def has_open_rules(schema: Keywords) -> bool:
    """Whether a member that the schema does not declare can break it."""
    return any(schema.get(keyword, True) not in (True, {}) for keyword in _MEMBER_RULES[2:])


def _logical_failures(reader: SchemaReader, schema: Keywords) -> Iterator[Conjunction]:
    if "not" in schema:
        yield (schema["not"],)
    if "anyOf" in schema:
        yield tuple(map(reader.negated, schema["anyOf"]))
    if "oneOf" in schema:
        branches = schema["oneOf"]
        yield tuple(map(reader.negated, branches))
        reader.spend(len(branches) ** 2)
        yield from ((first, second) for index, second in enumerate(branches) for first in branches[:index])
    if "if" in schema:
        yield schema["if"], reader.negated(schema.get("then", True))
        yield reader.negated(schema["if"]), reader.negated(schema.get("else", True))
    for name, then in keywords.dependencies(schema):
        demand = reader.made({"required": then}) if isinstance(then, list) else then
        yield reader.made({"type": "object", Derived.PRESENT: [name]}), reader.negated(demand)


def _own_failures(reader: SchemaReader, schema: Keywords) -> Iterator[Keywords]:
    if "type" in schema:
        allowed = keywords.types((schema,))
        if others := [
            name for name in TYPES if name not in allowed and not (name == "number" and "integer" in allowed)
        ]:
            yield {"type": others}
        if "integer" in allowed and "number" not in allowed:
            yield {"type": "number", Derived.NOT_MULTIPLE: 1}
    for values in keywords.every((schema,), "enum") + [[value] for value in keywords.every((schema,), "const")]:
        containers = [reader.negated(exactly(reader, value)) for value in values if isinstance(value, dict | list)]
        scalars = [value for value in values if not isinstance(value, dict | list)]
        yield {Derived.EXCLUDED: scalars} | ({"allOf": containers} if containers else {})
    for of, kind in _COUNTED.items():
        least, most = keywords.counts((schema,), of)
        if least:
            yield {"type": kind, f"max{of}": least - 1}
        if most is not None:
            yield {"type": kind, f"min{of}": most + 1}
    yield from _number_failures(schema)
    yield from _string_failures(schema)
    if any(keyword in schema for keyword in (*_MEMBER_RULES, Derived.PRESENT)):
        yield {"type": "object", Derived.BREAKS_MEMBERS: schema}
    if "items" in schema or "prefixItems" in schema:
        yield {"type": "array", Derived.BREAKS_ITEMS: schema}
    for wanted in keywords.contained((schema,)):
        yield {"type": "array", "items": reader.negated(wanted)}
    if schema.get("uniqueItems"):
        yield {"type": "array", "minItems": 2, Derived.BREAKS_KEYWORD: "uniqueItems"}


def _number_failures(schema: Keywords) -> Iterator[Keywords]:
    bounds = keywords.bounds((schema,))
    if bounds.lower:
        yield {"type": "number", "maximum" if bounds.lower[1] else "exclusiveMaximum": bounds.lower[0]}
    if bounds.upper:
        yield {"type": "number", "minimum" if bounds.upper[1] else "exclusiveMinimum": bounds.upper[0]}
    for divisor in bounds.multiples:
        yield {"type": "number", Derived.NOT_MULTIPLE: divisor}


def _string_failures(schema: Keywords) -> Iterator[Keywords]:
    if "pattern" in schema:
        yield {"type": "string", Derived.UNMATCHED: schema["pattern"]}
    if (name := schema.get("format")) in STRING_FORMATS:
        how: Keywords = {Derived.UNMATCHED: OUTLINES[name]} if name in OUTLINES else {Derived.BREAKS_KEYWORD: "format"}
        yield {"type": "string", Derived.NOT_FORMAT: name} | how


def exactly(reader: SchemaReader, value: dict[str, Any] | list[Any]) -> Keywords:
    """The schema of one array or object, whose names may come in any order."""
    if isinstance(value, list):
        items = [reader.made({"const": item}) for item in value]
        return reader.made({"type": "array", "prefixItems": items, "items": False, "minItems": len(value)})
    members = {name: reader.made({"const": inner}) for name, inner in value.items()}
    closed = {"type": "object", "properties": members, "additionalProperties": False}
    return reader.made({**closed, Derived.PRESENT: list(value)})

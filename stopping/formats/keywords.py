"""Which JSON Schema keywords are enforced or refused, and functions that merge a keyword over several schemas.

`schema` defines *conjunction* and *plain*.
"""

from __future__ import annotations

import enum
import json
from collections.abc import Callable, Hashable
from typing import Any

from stopping.errors import excerpt
from stopping.formats.limits import MAX_COUNT, MAX_SHORTEST_BYTES, FormatError
from stopping.formats.numbers import Bounds

Keywords = dict[Any, Any]
Schema = Keywords | bool
Conjunction = tuple[Schema, ...]
Plain = tuple[Keywords, ...]


class Derived(enum.Enum):
    """Internal keywords, used in schemas that the reader derives. They are not strings, so no caller can write one."""

    # Names that an object must have, at any point. Those in `required` also keep their order.
    PRESENT = enum.auto()
    # Scalars that the value is not.
    EXCLUDED = enum.auto()
    # A pattern that a string does not match, a format that it does not have, and a divisor that a number lacks.
    UNMATCHED = enum.auto()
    NOT_FORMAT = enum.auto()
    NOT_MULTIPLE = enum.auto()
    # A schema whose rules for an object's members, or for an array's items, are broken somewhere.
    BREAKS_MEMBERS = enum.auto()
    BREAKS_ITEMS = enum.auto()
    # A keyword that the value breaks, in a way that cannot be enforced.
    BREAKS_KEYWORD = enum.auto()


TYPES = ("number", "integer", "string", "array", "object", "boolean", "null")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


def _object_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


_Form = tuple[str, Callable[[Any], bool]]
_SCHEMA: _Form = ("a schema", _is_schema)
_SCHEMAS: _Form = ("a list of schemas", _list_of(_is_schema))
_NAMED: _Form = ("an object of schemas", _object_of(_is_schema))
_COUNT: _Form = ("a whole number, 0 or more", lambda v: _is_number(v) and v >= 0 and v == int(v))
_STRING: _Form = ("a string", lambda v: isinstance(v, str))
_NAMES: _Form = ("a list of names", _list_of(_STRING[1]))
_CONSTRAINTS: dict[str, _Form] = {
    "type": (f"one or a list of {', '.join(TYPES)}", lambda v: v in TYPES or _list_of(TYPES.__contains__)(v)),
    "enum": ("a list", lambda v: isinstance(v, list)),
    "const": ("a value", lambda v: True),
    **dict.fromkeys(["minimum", "maximum"], ("a number", _is_number)),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], ("a number", lambda v: isinstance(v, int | float))),
    "multipleOf": ("a number above 0", lambda v: _is_number(v) and v > 0),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], _COUNT),
    **dict.fromkeys(["pattern", "format"], _STRING),
    "items": ("a schema", lambda v: _is_schema(v) or _list_of(_is_schema)(v)),
    "prefixItems": _SCHEMAS,
    "uniqueItems": ("true or false", lambda v: isinstance(v, bool)),
    **dict.fromkeys(["additionalItems", "contains", "additionalProperties", "propertyNames", "not", "if"], _SCHEMA),
    **dict.fromkeys(["properties", "patternProperties", "dependentSchemas"], _NAMED),
    "required": _NAMES,
    "dependentRequired": ("an object of lists of names", _object_of(_NAMES[1])),
    "dependencies": ("an object of schemas or lists of names", _object_of(lambda v: _is_schema(v) or _NAMES[1](v))),
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_FORMS = {
    **_CONSTRAINTS,
    **dict.fromkeys(REFERENCES, _STRING),
    **dict.fromkeys(["allOf", "anyOf", "oneOf"], _SCHEMAS),
    **dict.fromkeys(["then", "else"], _SCHEMA),
}
CONSTRAINTS = frozenset([*_CONSTRAINTS, *Derived])
# The keywords that can change what a schema allows.
EFFECTIVE = frozenset([*_FORMS, *Derived, "nullable"])

_OF_ARRAYS = "items prefixItems minItems maxItems uniqueItems contains"
_OF_OBJECTS = (
    "properties patternProperties additionalProperties propertyNames required minProperties maxProperties "
    "dependencies dependentRequired dependentSchemas"
)
OF_CONTAINERS = {
    "array": frozenset([*_OF_ARRAYS.split(), Derived.BREAKS_ITEMS]),
    "object": frozenset([*_OF_OBJECTS.split(), Derived.PRESENT, Derived.BREAKS_MEMBERS]),
}

# Keywords that cannot be enforced, each with the values at which it has no effect and so is accepted.
_UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], ({}, True)),
    **dict.fromkeys(["divisibleBy", "disallow", "extends"], ()),
}
_UNENFORCEABLE_WITH_CONTAINS = _UNENFORCEABLE | {"minContains": (0, 1), "maxContains": ()}


def check_keywords(schema: Any) -> None:
    """Refuse what is malformed or cannot be enforced. A keyword of no JSON Schema draft is an annotation."""
    check_forms(schema)
    for keyword in unenforceable(schema):
        raise FormatError(f"the keyword {keyword} cannot be enforced: remove it, and check that rule on the result")


def unenforceable(schema: Keywords) -> list[str]:
    harmless = _UNENFORCEABLE_WITH_CONTAINS if "contains" in schema else _UNENFORCEABLE
    return [
        keyword
        for keyword, value in schema.items()
        if keyword in harmless and not any(type(value) is type(h) and value == h for h in harmless[keyword])
    ]


def check_forms(schema: Any) -> None:
    if not isinstance(schema, dict):
        raise FormatError(f"a schema is an object or a boolean, not {excerpt(json.dumps(schema))}")
    for keyword, value in schema.items():
        if keyword in _FORMS and not _FORMS[keyword][1](value):
            raise FormatError(f"{keyword} is {excerpt(json.dumps(value))} but must be {_FORMS[keyword][0]}")
    if "prefixItems" in schema and isinstance(schema.get("items"), list):
        raise FormatError("items must be one schema when there is prefixItems")


def every(plain: Plain, keyword: str | Derived) -> list[Any]:
    return [schema[keyword] for schema in plain if keyword in schema]


def types(plain: Plain) -> set[str]:
    """The allowed types. `number` comes with `integer`."""
    allowed = set(TYPES)
    for named in every(plain, "type"):
        names = {named} if isinstance(named, str) else set(named)
        allowed &= names | ({"integer"} if "number" in names else set())
    return allowed


def counts(plain: Plain, of: str) -> tuple[int, int | None]:
    """The bounds on `Length`, `Items` or `Properties`."""
    most = min(every(plain, f"max{of}"), default=None)
    return int(max(every(plain, f"min{of}"), default=0)), None if most is None else int(most)


def bounded_counts(plain: Plain, of: str) -> tuple[int, int | None]:
    """`counts`, within the limits. A huge maximum is lowered, which is safe because no output comes near it."""
    least, most = counts(plain, of)
    if least > MAX_SHORTEST_BYTES:
        raise FormatError(f"min{of} is over the limit of {MAX_SHORTEST_BYTES}: lower it")
    return least, None if most is None else min(most, MAX_COUNT)


def bounds(plain: Plain) -> Bounds:
    def gather(inclusive: str, exclusive: str) -> list[tuple[float, bool]]:
        # In draft 4 the exclusive keyword is a flag on the other.
        flagged = [(schema[inclusive], schema.get(exclusive) is True) for schema in plain if inclusive in schema]
        return flagged + [(value, True) for value in every(plain, exclusive) if _is_number(value)]

    lower = max(gather("minimum", "exclusiveMinimum"), default=None)
    upper = min(gather("maximum", "exclusiveMaximum"), key=lambda bound: (bound[0], not bound[1]), default=None)
    multiples, non_multiples = tuple(every(plain, "multipleOf")), tuple(every(plain, Derived.NOT_MULTIPLE))
    return Bounds(lower, upper, multiples, "number" not in types(plain), non_multiples)


def listed(plain: Plain) -> list[Any] | None:
    """The values that every `enum` and `const` allows and whose type is allowed, or None if there is neither."""
    lists = every(plain, "enum") + [[value] for value in every(plain, "const")]
    if not lists:
        return None
    allowed, kept = types(plain), set.intersection(*(set(map(identity, values)) for values in lists))
    kept -= set(map(identity, excluded(plain)))
    return [value for value in lists[0] if type_of(value) in allowed and identity(value) in kept]


def excluded(plain: Plain) -> list[Any]:
    return [value for values in every(plain, Derived.EXCLUDED) for value in values]


def constants(plain: Plain) -> list[bool | None]:
    """Those of null, false and true that are allowed where no values are listed."""
    allowed, others = types(plain), excluded(plain)
    return [v for v in (None, False, True) if type_of(v) in allowed and not any(v is other for other in others)]


def type_of(value: Any) -> str:
    if _is_number(value):
        return "integer" if value == int(value) else "number"
    return {str: "string", list: "array", dict: "object", bool: "boolean"}.get(type(value), "null")


def prefix_length(plain: Plain) -> int:
    return max((len(_items(schema)[0]) for schema in plain), default=0)


def item(plain: Plain, index: int) -> Conjunction:
    return tuple(prefix[index] if index < len(prefix) else rest for prefix, rest in map(_items, plain))


def contained(plain: Plain) -> list[Schema]:
    """The `contains` schemas, each of which some item must satisfy."""
    return [schema["contains"] for schema in plain if "contains" in schema and schema.get("minContains") != 0]


def names_in(plain: Plain, *keywords: str | Derived) -> list[str]:
    """The names in these keywords' lists, or the keys of their objects, each once."""
    return list(dict.fromkeys(name for keyword in keywords for names in every(plain, keyword) for name in names))


def needed(plain: Plain) -> list[str]:
    return names_in(plain, "required", Derived.PRESENT)


def dependencies(schema: Keywords) -> list[tuple[str, list[str] | Schema]]:
    """Each name whose presence asks for other names, or for a schema of the whole object."""
    keywords = ("dependencies", "dependentRequired", "dependentSchemas")
    return [(name, _as_names(demand)) for keyword in keywords for name, demand in schema.get(keyword, {}).items()]


def _as_names(demand: list[str] | Schema) -> list[str] | Schema:
    """Reduce a schema that has only `required` to its list of names, which avoids splitting the object into cases."""
    if isinstance(demand, dict) and demand.keys() == {"required"} and _NAMES[1](demand["required"]):
        return list(demand["required"])
    return demand


def member(plain: Plain, name: str | None, matches: Callable[[str], bool]) -> Conjunction:
    """The schemas of a property's value. `matches` says whether its name matches a pattern."""
    schemas: list[Schema] = []
    for schema in plain:
        own = [value for pattern, value in schema.get("patternProperties", {}).items() if matches(pattern)]
        if name in schema.get("properties", {}):
            own.insert(0, schema["properties"][name])
        schemas += own or [schema.get("additionalProperties", True)]
    return tuple(schemas)


def _items(schema: Keywords) -> tuple[list[Schema], Schema]:
    items = schema.get("items", True)
    if not isinstance(items, list):
        return schema.get("prefixItems", []), items
    return items, schema.get("additionalItems", True)


def identity(value: Any) -> Hashable:
    """A key that is equal for values that JSON Schema treats as equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, identity(inner)) for name, inner in value.items())
    return ("array", *map(identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)

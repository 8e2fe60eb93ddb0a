"""Which JSON Schema keywords are enforced and which are refused, and what several plain schemas ask for together."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from typing import Any

from stopping.errors import excerpt
from stopping.formats.limits import FormatError
from stopping.formats.numbers import Bounds

Schema = dict[str, Any] | bool
Conjunction = tuple[Schema, ...]
Plain = tuple[dict[str, Any], ...]

TYPES = ("number", "integer", "string", "array", "object", "boolean", "null")


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


_Form = tuple[str, Callable[[Any], bool]]
_SCHEMA: _Form = ("a schema", _is_schema)
_SCHEMAS: _Form = ("a list of schemas", _list_of(_is_schema))
_NAMED: _Form = ("an object of schemas", lambda v: isinstance(v, dict) and all(map(_is_schema, v.values())))
_COUNT: _Form = ("a whole number, 0 or more", lambda v: _is_number(v) and v >= 0 and v == int(v))
_STRING: _Form = ("a string", lambda v: isinstance(v, str))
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
    **dict.fromkeys(["additionalItems", "additionalProperties", "propertyNames"], _SCHEMA),
    **dict.fromkeys(["properties", "patternProperties"], _NAMED),
    "required": ("a list of names", _list_of(_STRING[1])),
}
_FORMS = {**_CONSTRAINTS, "$ref": _STRING, **dict.fromkeys(["allOf", "anyOf", "oneOf"], _SCHEMAS)}
CONSTRAINTS = frozenset(_CONSTRAINTS)

# Each with the values at which it is no trouble. Zod writes "never" as {"not": {}}.
_UNENFORCEABLE: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "not": ({}, True, False),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], ({}, True)),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
    **dict.fromkeys(["if", "then", "else", "contains", "minContains", "maxContains"], ()),
    **dict.fromkeys(["$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends"], ()),
}


def check_keywords(schema: Any) -> None:
    """Refuse what is malformed or cannot be enforced. A keyword of no JSON Schema draft is an annotation."""
    if not isinstance(schema, dict):
        raise FormatError(f"a schema is an object or a boolean, not {excerpt(json.dumps(schema))}")
    for keyword, value in schema.items():
        if keyword in _FORMS and not _FORMS[keyword][1](value):
            raise FormatError(f"{keyword} is {excerpt(json.dumps(value))} but must be {_FORMS[keyword][0]}")
        harmless = _UNENFORCEABLE.get(keyword)
        if harmless is not None and not any(type(value) is type(h) and value == h for h in harmless):
            raise FormatError(f"the keyword {keyword} cannot be enforced: remove it, and check that rule on the result")


def every(plain: Plain, keyword: str) -> list[Any]:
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


def bounds(plain: Plain) -> Bounds:
    def gather(inclusive: str, exclusive: str) -> list[tuple[float, bool]]:
        # In draft 4 the exclusive keyword is a flag on the other.
        flagged = [(schema[inclusive], schema.get(exclusive) is True) for schema in plain if inclusive in schema]
        return flagged + [(value, True) for value in every(plain, exclusive) if _is_number(value)]

    lower = max(gather("minimum", "exclusiveMinimum"), default=None)
    upper = min(gather("maximum", "exclusiveMaximum"), key=lambda bound: (bound[0], not bound[1]), default=None)
    return Bounds(lower, upper, tuple(every(plain, "multipleOf")), "number" not in types(plain))


def listed(plain: Plain) -> list[Any] | None:
    """The values that every `enum` and `const` allows and whose type is allowed, or None if there is neither."""
    lists = every(plain, "enum") + [[value] for value in every(plain, "const")]
    if not lists:
        return None
    allowed, others = types(plain), [set(map(_identity, values)) for values in lists[1:]]
    return [v for v in lists[0] if type_of(v) in allowed and all(_identity(v) in other for other in others)]


def type_of(value: Any) -> str:
    if _is_number(value):
        return "integer" if value == int(value) else "number"
    return {str: "string", list: "array", dict: "object", bool: "boolean"}.get(type(value), "null")


def prefix_length(plain: Plain) -> int:
    return max((len(_items(schema)[0]) for schema in plain), default=0)


def item(plain: Plain, index: int) -> Conjunction:
    return tuple(prefix[index] if index < len(prefix) else rest for prefix, rest in map(_items, plain))


def required(plain: Plain) -> list[str]:
    return list(dict.fromkeys(name for names in every(plain, "required") for name in names))


def member(plain: Plain, name: str | None, matches: Callable[[str], bool]) -> Conjunction:
    """The schemas of a property's value. `matches` says whether its name matches a pattern."""
    schemas: list[Schema] = []
    for schema in plain:
        own = [value for pattern, value in schema.get("patternProperties", {}).items() if matches(pattern)]
        if name in schema.get("properties", {}):
            own.insert(0, schema["properties"][name])
        schemas += own or [schema.get("additionalProperties", True)]
    return tuple(schemas)


def _items(schema: dict[str, Any]) -> tuple[list[Schema], Schema]:
    items = schema.get("items", True)
    if not isinstance(items, list):
        return schema.get("prefixItems", []), items
    if "prefixItems" in schema:
        raise FormatError("items must be one schema when there is prefixItems")
    return items, schema.get("additionalItems", True)


def _identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, _identity(inner)) for name, inner in value.items())
    return ("array", *map(_identity, value)) if isinstance(value, list) else (isinstance(value, bool), value)

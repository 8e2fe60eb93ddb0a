"""Random schemas, each with its shortest document as worked out here, without the planner."""

from __future__ import annotations

import json
import math
import random
from typing import Any

Case = tuple[Any, Any]

NAMES = ["id", "name", "tags", "a", "ab", "first name", "é", "a/b", 'q"', "終", "🌍", "", "total_price", "\n"]
VALUES = [0, 1, 12, -3, 1.5, True, False, None, "", "red", "reddish", "é", 'a"b', "🌍", [1, "a"], {"k": [None]}]
PATTERNS = [
    (r"^[A-Z]{2}-\d{3}$", "AA-000"),
    (r"\d", "0"),
    (r"^(ab)+$", "ab"),
    (r"^[^a-z]+x$", "0x"),
    (r"^\S+@\S+\.\w{2,}$", "a@a.aa"),
    (r"^[é終🌍]{2,5}$", "éé"),
    (r'^"\\\n?$', '"\\'),
    (r"^(?!a)(?=.*\d)[a-c\d]{3,}$", "000"),
    (r"^x|y$", "x"),
]
FORMATS = {
    "date": "2000-01-01",
    "date-time": "2000-01-01T00:00:00Z",
    "uuid": "aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa",
    "email": "a@a.aa",
    "ipv4": "0.0.0.0",
    "ipv6": "::",
}


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def shortest(values: list[Any]) -> Any:
    return min(values, key=lambda value: len(compact(value).encode()))


def generate(rng: random.Random) -> Case:
    definitions: dict[str, Any] = {}
    schema, document = _value(rng, 3, definitions)
    return {"$defs": definitions, "allOf": [schema]}, document


def _value(rng: random.Random, depth: int, definitions: dict[str, Any]) -> Case:
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([_string, _string, _integer, _number, _listed, _loose])(rng)
    kind = rng.choice([_object, _object, _object, _array, _array, _record, _union, _tagged, _recursive])
    return kind(rng, lambda: _value(rng, depth - 1, definitions), definitions)


def _string(rng: random.Random) -> Case:
    if rng.random() < 0.2:
        name = rng.choice(list(FORMATS))
        return {"type": "string", "format": name}, FORMATS[name]
    if rng.random() < 0.5:
        least = rng.choice([0, 0, 1, 3, 20])
        return {"type": "string", "minLength": least} | rng.choice([{}, {"maxLength": least + 3}]), "a" * least
    pattern, text = rng.choice(PATTERNS)
    bounds = rng.choice([{}, {"maxLength": len(text) + rng.randrange(4)}, {"minLength": len(text)}])
    return {"type": "string", "pattern": pattern} | bounds, text


def _integer(rng: random.Random) -> Case:
    low, step = rng.choice([0, 1, -50, 7, 1300, -100000, 2**53]), rng.choice([1, 1, 1, 5, 7, 100])
    high = low + step * rng.choice([1, 2, 30, 1000]) + 1
    schema = {"type": "integer", rng.choice(["minimum", "exclusiveMinimum"]): low, "maximum": high}
    first = low + ("exclusiveMinimum" in schema)
    values = list(range(-(-first // step) * step, high + 1, step))
    return schema | ({"multipleOf": step} if step > 1 else {}), shortest(values)


def _number(rng: random.Random) -> Case:
    if rng.random() < 0.3:
        return {"type": "number", "minimum": -3, "maximum": 9.5, "multipleOf": rng.choice([0.1, 0.25, 0.01, 1.5])}, 0
    low = rng.choice([0, 0.1, -0.3, 1e-7, 99.95, -273.15])
    high = low + rng.choice([0.2, 1, 1e-3, 1e6])
    tries = [round(value, n or None) for n in range(9) for value in (0, low + 10**-n, (low + high) / 2)]
    tries.append(math.ceil(low))
    return {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}, shortest(
        [v for v in tries if low < v < high]
    )


def _listed(rng: random.Random) -> Case:
    values = rng.sample(VALUES, rng.randint(1, 5))
    return {"enum": values} if len(values) > 1 else {"const": values[0]}, shortest(values)


def _loose(rng: random.Random) -> Case:
    return rng.choice([(True, 0), ({}, 0), ({"type": "number"}, 0), ({"type": ["boolean", "null"]}, None)])


def _object(rng: random.Random, inner: Any, _: Any) -> Case:
    members = {name: inner() for name in rng.sample(NAMES, rng.randint(0, 4))}
    required = [name for name in members if rng.random() < 0.6]
    schema = {"type": "object", "properties": {name: case[0] for name, case in members.items()}, "required": required}
    more = [{}, {"additionalProperties": False}, {"additionalProperties": {"type": "null"}}]
    return schema | rng.choice([*more, {"maxProperties": len(required) + 1}]), {n: members[n][1] for n in required}


def _record(rng: random.Random, inner: Any, _: Any) -> Case:
    values, document = inner()
    keys = rng.choice([{"propertyNames": {"type": "string"}}, {"propertyNames": {"pattern": "^[a-c]$"}}, {}])
    schema = {"type": "object", "additionalProperties": values} | keys
    if rng.random() < 0.3:
        schema |= {"patternProperties": {"^b": {"type": "integer"}}, "required": ["a"]}
        return schema, {"a": document}
    return (schema | {"minProperties": 1}, {"a": document}) if rng.random() < 0.5 else (schema, {})


def _array(rng: random.Random, inner: Any, _: Any) -> Case:
    prefix, rest, least = [inner() for _ in range(rng.choice([0, 0, 1, 2]))], inner(), rng.choice([0, 0, 1, 3])
    schema = {"type": "array", "items": rest[0], "minItems": least} | rng.choice([{}, {"maxItems": least + 1}])
    schema |= {"prefixItems": [case[0] for case in prefix]} if prefix else {}
    return schema, [case[1] for case in [*prefix, rest, rest, rest][:least]]


def _union(rng: random.Random, inner: Any, _: Any) -> Case:
    cases = [inner() for _ in range(rng.randint(2, 3))]
    return {"anyOf": [case[0] for case in cases]}, shortest([case[1] for case in cases])


def _tagged(rng: random.Random, inner: Any, _: Any) -> Case:
    cases = {tag: inner() for tag in ("cat", "cattle")}
    branches = [
        {"type": "object", "properties": {"v": case[0], "kind": {"const": tag}}, "required": ["v", "kind"]}
        for tag, case in cases.items()
    ]
    return {"oneOf": branches}, shortest([{"v": case[1], "kind": tag} for tag, case in cases.items()])


def _recursive(rng: random.Random, inner: Any, definitions: dict[str, Any]) -> Case:
    leaf, document = inner()
    name = f"node{len(definitions)}"
    itself = {"$ref": f"#/$defs/{name}"}
    properties = {"next": {"anyOf": [itself, {"type": "array", "items": itself}]}, "leaf": leaf}
    definitions[name] = {"type": "object", "properties": properties, "required": ["next", "leaf"]}
    return itself, {"next": [], "leaf": document}

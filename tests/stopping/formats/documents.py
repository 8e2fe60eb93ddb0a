"""Random schemas, each with a way to draw valid documents that keep to the subset in docs/formats.md."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from typing import Any

from tests.stopping.formats.schemas import NAMES, VALUES

Case = tuple[Any, Callable[[], Any]]
TEXTS = ["", "a", "Zoë", 'say "hi"\n', "🌍 / \\", "\r\u2028", "x" * 30]
STYLES = [{"separators": (",", ":")}, {}, {"indent": 2}, {"indent": "\t"}]


def written(document: Any, rng: random.Random) -> str:
    return json.dumps(document, ensure_ascii=rng.random() < 0.5, **rng.choice(STYLES))


def generate(rng: random.Random, depth: int = 3) -> Case:
    if depth == 0 or rng.random() < 0.15:
        return _scalar(rng)
    kind = rng.choice([_object, _object, _object, _set, _map, _nullable, _either, _conditional, _negated])
    return kind(rng, lambda: generate(rng, depth - 1))


def _scalar(rng: random.Random) -> Case:
    values = rng.sample(VALUES, rng.randint(1, 5))
    return rng.choice(
        [
            ({"type": "string"}, lambda: rng.choice(TEXTS)),
            ({"type": "string", "format": "phone"}, lambda: rng.choice(TEXTS)),
            ({"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}, lambda: f"NO-{rng.randrange(10_000)}"),
            ({"type": "string", "format": "date"}, lambda: f"2024-02-{rng.randint(10, 29)}"),
            ({"type": "integer", "minimum": -5}, lambda: rng.randint(-5, 10**6)),
            ({"type": "number"}, lambda: rng.choice([1, 1e-7, 1e21]) * rng.uniform(-9, 9)),
            ({"type": "number", "multipleOf": 0.01}, lambda: rng.randint(-(10**5), 10**5) / 100),
            ({"multipleOf": 0.05, "minimum": 0, "maximum": 100}, lambda: rng.randint(0, 2000) * 5 / 100),
            ({"enum": values}, lambda: rng.choice(values)),
            ({"type": "boolean"}, lambda: rng.random() < 0.5),
        ]
    )


def _object(rng: random.Random, inner: Callable[[], Case]) -> Case:
    members = {name: inner() for name in rng.sample(NAMES, rng.randint(1, 5))}
    required = [name for name in members if rng.random() < 0.4]
    optional = [name for name in members if name not in required]
    schema = {"type": "object", "properties": {n: case[0] for n, case in members.items()}, "required": required[::-1]}
    schema |= rng.choice([{}, {"additionalProperties": False}, {"additionalProperties": True}])
    if len(optional) > 1 and rng.random() < 0.5:
        schema[rng.choice(["dependentRequired", "dependencies"])] = {optional[0]: [optional[1]]}

    def draw() -> Any:
        names, others = list(required), [name for name in optional if rng.random() < 0.6]
        if optional[:1] == others[:1] and any(keyword.startswith("dependen") for keyword in schema):
            others = list(dict.fromkeys([*others, optional[1]]))
        for name in others:
            names.insert(rng.randint(0, len(names)), name)
        if schema.get("additionalProperties", True) and rng.random() < 0.5:
            invited = "additionalProperties" in schema or not required
            names.insert(rng.randint(0 if invited else names.index(required[-1]) + 1, len(names)), "note")
        return {name: members[name][1]() if name in members else rng.choice(VALUES) for name in names}

    return schema, draw


def _set(rng: random.Random, inner: Callable[[], Case]) -> Case:
    schema, draw_item = inner()

    def draw() -> Any:
        items = [draw_item() for _ in range(rng.randint(1, 5))]
        return [item for index, item in enumerate(items) if item not in items[:index]]

    return {"type": "array", "items": schema, "uniqueItems": True, "minItems": rng.randrange(2)}, draw


def _map(rng: random.Random, inner: Callable[[], Case]) -> Case:
    (values, draw_value), least = inner(), rng.randrange(4)
    schema = {"type": "object", "patternProperties": {"^x": values, "y$": {"not": {"const": "no"}}}}
    names = ["x", "xy", "x-y", "xé"]
    return schema | {"minProperties": least}, lambda: {
        n: draw_value() for n in rng.sample(names, rng.randint(least, 4))
    }


def _nullable(rng: random.Random, inner: Callable[[], Case]) -> Case:
    schema, draw = inner()
    return schema | {"nullable": True}, lambda: draw() if rng.random() < 0.7 else None


def _either(rng: random.Random, inner: Callable[[], Case]) -> Case:
    members = {name: inner() for name in rng.sample(NAMES, 3)}
    schema = {"type": "object", "properties": {name: case[0] for name, case in members.items()}}
    branches = [{"required": [name]} for name in members]
    return schema | {"oneOf": branches}, lambda: {name: members[name][1]() for name in rng.sample(list(members), 1)}


def _conditional(rng: random.Random, inner: Callable[[], Case]) -> Case:
    cases = {"post": inner(), "mail": inner()}
    then, otherwise = ({"properties": {"to": case[0]}, "required": ["to"]} for case in cases.values())
    schema = {"type": "object", "properties": {"by": {"enum": list(cases)}}, "required": ["by"]}
    schema |= {"if": {"properties": {"by": {"const": "post"}}}, "then": then, "else": otherwise}

    def draw() -> Any:
        by = rng.choice(list(cases))
        return dict(rng.sample([("by", by), ("to", cases[by][1]())], 2))

    return schema, draw


def _negated(rng: random.Random, inner: Callable[[], Case]) -> Case:
    schema, draw = inner()
    return {
        "allOf": [schema],
        "not": rng.choice([{"enum": ["no", 0.125]}, {"type": "object", "required": ["no"]}]),
    }, draw

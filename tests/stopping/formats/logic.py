"""Random schemas that mix every logical keyword over a few names and values, so that their parts often collide."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from typing import Any

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, 3, 1.5, "", "a", "ab", "b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def value(rng: random.Random, depth: int = 2) -> Any:
    kind = rng.random() if depth else 1
    if kind < 0.4:
        return {name: value(rng, rng.randrange(depth)) for name in rng.sample([*NAMES, "x"], rng.randint(0, 3))}
    if kind < 0.65:
        return [value(rng, rng.randrange(depth)) for _ in range(rng.randint(0, 3))]
    return rng.choice(SCALARS)


def orders(document: Any) -> Iterator[Any]:
    """The document with its names in every order."""
    if isinstance(document, list):
        yield from map(list, itertools.product(*(list(orders(item)) for item in document)))
    elif isinstance(document, dict):
        for names in itertools.permutations(document):
            for values in itertools.product(*(list(orders(document[name])) for name in names)):
                yield dict(zip(names, values, strict=True))
    else:
        yield document


def schema(rng: random.Random, depth: int = 3) -> Any:
    def inner() -> Any:
        return schema(rng, depth - 1) if rng.random() < 0.93 else rng.random() < 0.5

    def some(most: int = 2) -> list[str]:
        return rng.sample(NAMES, rng.randint(1, most))

    leaves = [
        lambda: {"type": rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)])},
        lambda: {"enum": [value(rng, rng.randrange(2)) for _ in range(rng.randint(1, 4))]},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.randint(0, 3)},
        lambda: {"multipleOf": rng.choice([2, 3, 0.5])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties"]): rng.randint(0, 3)},
        lambda: {"pattern": rng.choice(["^a", "b$", "a"])},
        lambda: {"required": some()},
        lambda: {"required": some()},
        lambda: {"dependentRequired": {rng.choice(NAMES): some()}},
        lambda: {"uniqueItems": True},
    ]
    branches = [
        lambda: {"properties": {name: inner() for name in some(3)}},
        lambda: {"properties": {name: inner() for name in some(3)}, "type": "object"},
        lambda: {"additionalProperties": rng.choice([False, inner()])},
        lambda: {"patternProperties": {pattern: inner() for pattern in rng.sample(["^a", "b$", "x"], 2)}},
        lambda: {"propertyNames": rng.choice([{"maxLength": 1}, {"pattern": "^a"}, {"enum": some(3)}])},
        lambda: {"dependentSchemas": {rng.choice(NAMES): inner()}},
        lambda: {"items": inner(), "type": "array"},
        lambda: {"prefixItems": [inner() for _ in range(rng.randint(1, 2))]},
        lambda: {"contains": inner()},
        lambda: {"not": inner()},
        lambda: {"if": inner()} | {keyword: inner() for keyword in rng.sample(["then", "else"], rng.randint(1, 2))},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf"]): [inner() for _ in range(rng.randint(2, 3))]},
    ]
    parts = [rng.choice(branches if depth > 1 and rng.random() < 0.7 else leaves)() for _ in range(rng.randint(1, 3))]
    return {keyword: rule for part in parts for keyword, rule in part.items()}

"""Prove that no value satisfies several schemas at once, which is what lets a `oneOf` be served as an `anyOf`.

The proof is about every JSON value, not only those that the server would write. When in doubt, it fails.
"""

from __future__ import annotations

from typing import Any

from stopping.formats import keywords
from stopping.formats.keywords import Conjunction, Plain
from stopping.formats.schema import SchemaReader

_DEPTH = 4


def exclusive(reader: SchemaReader, schemas: Conjunction, depth: int = _DEPTH) -> bool:
    return depth > 0 and all(_impossible(reader, plain, depth) for plain in reader.alternatives(schemas))


def _impossible(reader: SchemaReader, plain: Plain, depth: int) -> bool:
    values = keywords.listed(plain)
    if values is not None:
        return all(_out_of_bounds(plain, value) for value in values)
    return all(_none_of_type(reader, plain, name, depth) for name in sorted(keywords.types(plain)))


def _out_of_bounds(plain: Plain, value: Any) -> bool:
    if isinstance(value, str):
        least, most = keywords.counts(plain, "Length")
        return len(value) < least or (most is not None and len(value) > most)
    return type(value) in (int, float) and not keywords.bounds(plain).within(value)


def _none_of_type(reader: SchemaReader, plain: Plain, name: str, depth: int) -> bool:
    if name in ("boolean", "null"):
        return False
    if name in ("integer", "number"):
        bounds = keywords.bounds(plain)
        if not (bounds.lower and bounds.upper):
            return False
        return bounds.lower[0] >= bounds.upper[0] and not bounds.within(bounds.lower[0])
    least, most = keywords.counts(plain, {"string": "Length", "array": "Items", "object": "Properties"}[name])
    if most is not None and least > most:
        return True
    if name == "array":
        places = range(min(least, keywords.prefix_length(plain) + 1))
        return any(exclusive(reader, keywords.item(plain, place), depth - 1) for place in places)
    if name == "string":
        return False
    unpatterned = tuple(schema for schema in plain if "patternProperties" not in schema)
    members = [keywords.member(unpatterned, needed, lambda _: False) for needed in keywords.required(plain)]
    # A tag settles it at once, so look at every property shallowly before going deep into any.
    return any(
        exclusive(reader, schemas, reach) for reach in sorted({min(1, depth - 1), depth - 1}) for schemas in members
    )

"""Formats and tools from a dict or a Pydantic model, since the proto carries a JSON Schema as text.

A schema is sent as it is, with its keys in their order. Pydantic's objects are recognised by their methods, so that the
client does not depend on Pydantic.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias

from stopline.v1 import generation_pb2 as pb


class _PydanticModel(Protocol):
    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class _TypeAdapter(Protocol):
    def json_schema(self) -> dict[str, Any]: ...


Schema: TypeAlias = Mapping[str, Any] | type[_PydanticModel] | _TypeAdapter | str


def json_format(schema: Schema, *, no_landing: bool = False) -> pb.Format:
    """A `Start.format` that holds the output to `schema`: a dict, a Pydantic model class, a `TypeAdapter` or JSON text.

    Raises `TypeError` for any other object, and `ValueError` for a schema that cannot be written as JSON.
    """
    return pb.Format(json_schema=_as_text("schema", schema), no_landing=no_landing)


def tool(name: str, parameters: Schema | None = None, *, description: str = "", strict: bool = False) -> pb.Tool:
    """One of `Start.tools.definitions`. `parameters` is the schema of its arguments, as for `json_format`.

    The server holds a call's arguments to the schema only with `strict`, or where the request enforces every tool's.
    """
    if not isinstance(name, str):
        raise TypeError(f'name is {_describe(name)}: give the tool\'s name first, as in tool("search", Search)')
    text = None if parameters is None else _as_text("parameters", parameters)
    return pb.Tool(name=name, description=description, parameters=text, strict=strict)


def _as_text(argument: str, schema: Any) -> str:
    if isinstance(schema, str):
        return schema
    document = _as_document(argument, schema)
    try:
        return json.dumps(document, ensure_ascii=False, allow_nan=False, default=_as_dict)
    except ValueError as error:
        way_out = "use only dicts, lists, strings, finite numbers, booleans and None, in a model's defaults too"
        raise ValueError(f"{argument} cannot be written as JSON ({error}): {way_out}") from None


def _as_document(argument: str, schema: Any) -> object:
    is_class = isinstance(schema, type)
    if isinstance(schema, Mapping):
        return schema
    if hasattr(schema, "model_json_schema"):
        if is_class:
            return schema.model_json_schema()
        way_out = f"pass the class {type(schema).__name__} itself"
    elif not is_class and hasattr(schema, "json_schema") and callable(schema.json_schema):
        return schema.json_schema()
    elif is_class and hasattr(schema, "schema_json"):
        way_out = f"for a model of Pydantic 1, pass {schema.__name__}.schema()"
    else:
        way_out = "pass a dict, a Pydantic model class, or for any other type pydantic.TypeAdapter(the_type)"
    raise TypeError(f"{argument} is {_describe(schema)}: {way_out}")


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"it holds {_describe(value)}")
    return dict(value)


def _describe(value: object) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return f"the type {value}" if hasattr(value, "__origin__") else f"an instance of {type(value).__name__}"

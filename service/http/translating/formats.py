"""A request's format, in any of its spellings: ours, a protocol's own, and vLLM's old and new fields."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from service.http.errors import refuse
from service.http.fields import ANY, Fields, checked, checked_list, json_text, shown
from service.http.options import read_landing
from service.http.translating.translation import Translation
from stopping.formats.limits import MAX_PATTERN_CHARACTERS, MAX_SOURCE_CHARACTERS

_ANY_OBJECT = '{"type": "object"}'
# No more would fit in a grammar.
_MOST_LABELS = MAX_SOURCE_CHARACTERS // 4
_FREE_SPACE = "the model chooses the white space in its JSON"
# The keywords that hold subschemas: by name, or else singly or in a list. `not` and `if` are left out, since forbidding
# extra keys there would change a condition, and not what may be written.
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_OTHER_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class GivenFormat(NamedTuple):
    # The caller's field.
    name: str
    # The field of `Format` that it becomes, and its value there.
    kind: str
    source: str


def read_format(body: Fields, into: Translation, own: GivenFormat | None, lands: bool) -> None:
    """Read the format and `land`, whose default is `lands`. Call this after reading the options and the stops.

    `own` is the format from the protocol's own field, such as `response_format`.
    """
    format, structured = into.rules.format, body.take_object("structured_outputs")
    found = [GivenFormat(f"format.{kind}", kind, getattr(format, kind))] if (kind := format.WhichOneof("kind")) else []
    found += [own] if own else []
    found += [*_read_vllm_formats(body, "guided_", into), *_read_vllm_formats(structured, "", into)]
    if structured.take("json_object", bool):
        found.append(GivenFormat(structured.name("json_object"), "json_schema", _ANY_OBJECT))
    closes = structured.take("disable_additional_properties", bool)
    _warn_of_idle_options(body, structured, into)
    # The last two are in vLLM's own class, and come along when a caller makes a dict of it.
    structured.refuse_the_rest({"disable_fallback": ANY, "_backend": (), "_backend_was_auto": (False,)})
    # A caller that serves several versions of vLLM sends the same format under both its names.
    for other in found[1:]:
        if other[1:] != found[0][1:]:
            raise refuse(other.name, f"cannot be combined with {found[0].name}: drop one")
    if closes and not (found and found[0].kind == "json_schema"):
        into.warnings.append("structured_outputs.disable_additional_properties does nothing without a JSON Schema")
    if found:
        name, kind, source = found[0]
        setattr(format, kind, _closed(name, source) if closes and kind == "json_schema" else source)
        if not name.startswith("format."):
            into.names |= {"format": name, f"format.{kind}": name}
        _drop_stops(into, name)
    into.land = read_landing(body, into.rules, by_default=lands)
    if into.land is not None:
        into.names["format.no_landing"] = "land"


def read_typed_format(parent: Fields, key: str, within: str | None = None) -> GivenFormat | None:
    """An object whose `type` is text, json_object or json_schema. Its `schema` is beside that, or under `within`."""
    if key not in parent:
        return None
    name, given, source = parent.name(key), parent.take_object(key), None
    match given.need("type", str):
        case "text":
            pass
        case "json_object":
            source = _ANY_OBJECT
        case "json_schema":
            described = given.take_object(within) if within else given
            source = json_text(name, described.need("schema", dict))
            described.refuse_the_rest(dict.fromkeys(("name", "description", "strict"), ANY))
            if not within:
                given.take_the_rest()
        case other:
            raise refuse(given.name("type"), f"is {shown(other)}: use text, json_object or json_schema")
    given.refuse_the_rest(instead={"schema": "the type json_schema" + (f", with {within}.schema" if within else "")})
    return None if source is None else GivenFormat(name, "json_schema", source)


def _read_vllm_formats(given: Fields, prefix: str, into: Translation) -> Iterator[GivenFormat]:
    """`guided_json` and the like at the top level, or `json` and the like in `structured_outputs`."""
    if (schema := given.take_any(f"{prefix}json")) is not None:
        name = given.name(f"{prefix}json")
        if not isinstance(schema, str | dict):
            raise refuse(name, f"is {shown(schema)} but must be a JSON Schema, as an object or a string")
        source = checked(name, schema, str) if isinstance(schema, str) else json_text(name, schema)
        yield GivenFormat(name, "json_schema", source)
    for kind in ("regex", "grammar"):
        if (text := given.take(prefix + kind, str)) is not None:
            yield GivenFormat(given.name(prefix + kind), kind, text)
    if (listed := given.take_any(f"{prefix}choice")) is not None:
        name = given.name(f"{prefix}choice")
        if len(checked(name, listed, list)) > _MOST_LABELS:
            raise refuse(name, f"has {len(listed)} texts but the limit is {_MOST_LABELS}: give fewer")
        into.labels = tuple(dict.fromkeys(checked_list(name, listed, str)))
        yield _one_of(name, into.labels)


def _one_of(name: str, labels: tuple[str, ...]) -> GivenFormat:
    """A format that allows exactly one of `labels`."""
    if not any(labels):
        raise refuse(name, "has no text to choose from: give at least one string that is not empty")
    if (size := sum(map(len, labels))) > MAX_SOURCE_CHARACTERS:
        raise refuse(name, f"has {size} characters but the limit is {MAX_SOURCE_CHARACTERS}: give fewer texts")
    if size <= MAX_PATTERN_CHARACTERS and len(regex := "|".join(map(re.escape, labels))) <= MAX_PATTERN_CHARACTERS:
        return GivenFormat(name, "regex", regex)
    # A grammar cannot land, but it may be far longer. Its strings are JSON's, except that DEL must be escaped too.
    texts = " | ".join(json.dumps(label, ensure_ascii=False) for label in labels if label).replace("\x7f", "\\u007f")
    return GivenFormat(name, "grammar", f"start: LABEL{'?' if '' in labels else ''}\nLABEL: {texts}")


def _warn_of_idle_options(body: Fields, structured: Fields, into: Translation) -> None:
    """Warn of vLLM's options that have no effect here. The output is valid without them, so they are not refused."""
    structured.drop("disable_any_whitespace", False)
    body.drop("guided_decoding_backend", "auto")
    for given, key, kind, cause in (
        (body, "guided_decoding_backend", str, "this server has only one"),
        (body, "guided_whitespace_pattern", str, _FREE_SPACE),
        (structured, "whitespace_pattern", str, _FREE_SPACE),
        (structured, "disable_any_whitespace", bool, _FREE_SPACE),
    ):
        if given.take(key, kind) is not None:
            into.warnings.append(f"{given.name(key)} does nothing, since {cause}")


def _closed(name: str, source: str) -> str:
    """The schema with `additionalProperties` false in each object that lists properties and does not set it."""
    # A schema that is too long or not JSON is returned unchanged, and refused later with a proper message.
    if len(source) > MAX_SOURCE_CHARACTERS:
        return source
    try:
        root = json.loads(source)
    except (ValueError, RecursionError):
        return source
    schemas: list[Any] = [root]
    while schemas:
        schema = schemas.pop()
        if isinstance(schema, list):
            schemas += schema
        elif isinstance(schema, dict):
            schemas += [schema.get(key) for key in _OTHER_SCHEMAS]
            schemas += [list(named.values()) for key in _NAMED_SCHEMAS if isinstance(named := schema.get(key), dict)]
            if "properties" in schema or "patternProperties" in schema:
                schema.setdefault("additionalProperties", False)
    return json_text(name, root)


def _drop_stops(into: Translation, format_name: str) -> None:
    """Frameworks send their usual stops with every request. Under a format, one could only cut the output open."""
    for field in ("stop_strings", "stop_patterns"):
        if getattr(into.rules.stopping, field):
            into.rules.stopping.ClearField(field)
            name = into.name_of(f"stopping.{field}")
            into.warnings.append(f"{name} does nothing beside {format_name}, whose output it could cut open")

"""Finds every field whose size a caller chooses, from the proto and by watching the HTTP request readers.

No list is kept by hand, so a new field is swept as soon as a request in `specimens.py` reaches it.
"""

import ast
import re
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import service.http
from service.http.fields import ANY, Fields
from service.http.protocol import AnswerRoute
from service.http.router import PROTOCOLS
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb

FIXED_SIZE = (bool, int, float)
_READS = ("take", "need", "take_any", "take_object", "take_count", "take_into")
_INPUTS = set(pb.Start.DESCRIPTOR.oneofs_by_name["input"].fields)


class Field(NamedTuple):
    route: str
    # Such as messages[0].content.
    path: str
    # str, bytes, list, dict, or object for any value.
    kind: type
    specimen: dict

    @property
    def name(self):
        return re.sub(r"\[\d+\]", "[]", self.path)


def keys_of(path):
    return [int(key) if key.isdigit() else key for key in re.findall(r"\w+", path)]


def value_at(body, path):
    try:
        for key in keys_of(path):
            body = body[key]
    except (LookupError, TypeError):
        return None
    return body


def with_value(body, path, value):
    """A copy that shares all else."""

    def put(node, keys):
        if not keys:
            return value
        copy = list(node) if isinstance(node, list) else dict(node or {})
        copy[keys[0]] = put(copy[keys[0]] if isinstance(copy, list) else copy.get(keys[0]), keys[1:])
        return copy

    return put(body, keys_of(path))


def find_fields(specimens, loaded):
    """The fields, and a line for each thing that the server accepts and no specimen reaches."""
    routes = {route.path: route for make in PROTOCOLS for route in make(Settings()).routes if route.method == "POST"}
    methods = pb.DESCRIPTOR.services_by_name["GenerationService"].methods
    expected = {*routes, *(method.name for method in methods if method.input_type.fields)}
    gaps = [f"the route {name} has no specimen" for name in expected - set(specimens)]
    fields, keys = {}, set()
    for name, bodies in specimens.items():
        found = _read_by(routes[name], bodies, loaded) if name in routes else _in_proto(name, bodies)
        for field in found:
            keys.add(keys_of(field.path)[-1])
            if field.specimen is None:
                gaps.append(f"no specimen of {name} reaches {field.path}")
            elif field.kind not in FIXED_SIZE:
                # What is taken as any value may be a string in one specimen, and a list in another.
                fields.setdefault((name, field.name, isinstance(value_at(field.specimen, field.path), list)), field)
    gaps += [f"no specimen makes a reader take {key}" for key in sorted(_keys_in_source() - keys)]
    return list(fields.values()), gaps


def _in_proto(route, bodies):
    def walk(message, prefix):
        for field in message.fields:
            path, inner = prefix + field.name, field.message_type
            is_map = inner and inner.GetOptions().map_entry
            if field.is_repeated:
                yield path, dict if is_map else list
            elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
                yield path, str if field.type == field.TYPE_STRING else bytes
            if inner and not is_map:
                yield from walk(inner, f"{path}[]." if field.is_repeated else f"{path}.")

    found = list(walk(pb.Start.DESCRIPTOR, ""))
    if route == "Generate":
        found += [("steers", list), *walk(pb.Steer.DESCRIPTOR, "steers[].")]
    for name, kind in found:
        paths = [name.replace("[]", f"[{index}]", 1).replace("[]", "[0]") for index in range(3)]
        places = [(path, body) for body in bodies for path in paths]
        # Use a specimen that has the field, or else its parent. A top-level option can go into any specimen.
        has = [(path, body) for path, body in places if value_at(body, path) is not None]
        has += [(path, body) for path, body in places if "." in path and value_at(body, path.rpartition(".")[0])]
        is_option = "[]" not in name and pb.Start.DESCRIPTOR.fields_by_name.get(keys_of(name)[0]) not in _INPUTS
        path, body = has[0] if has else (name, bodies[0] if is_option else None)
        yield Field(route, path, kind, body)


def _read_by(route, bodies, loaded):
    """The fields that the route's reader takes from these bodies, found by patching `Fields`."""
    found = []

    def watch(method, kinds):
        original = getattr(Fields, method)

        def watched(self, *given, **named):
            found.extend(Field(route.path, self.name(key), kind, body) for key, kind in kinds(*given, **named))
            return original(self, *given, **named)

        return mock.patch.object(Fields, method, watched)

    def ignored(harmless=None, instead=None):
        return [(key, object) for key, allowed in (harmless or {}).items() if allowed is ANY]

    with ExitStack() as patches:
        patches.enter_context(watch("take", lambda key, kind: [(key, kind)]))
        patches.enter_context(watch("take_any", lambda key: [(key, object)]))
        patches.enter_context(watch("take_object", lambda key: [(key, dict)]))
        patches.enter_context(watch("take_into", _kinds_into))
        patches.enter_context(watch("refuse_the_rest", ignored))
        for body in bodies:
            (route.answer if isinstance(route, AnswerRoute) else route.read)(Fields(body), loaded)
    # Prefer a specimen that has the field, since the rest of that request is known to be valid with it.
    return sorted(found, key=lambda field: value_at(field.specimen, field.path) is None)


def _kinds_into(key, message, path):
    def kinds(name, field):
        yield name, list if field.is_repeated else str if field.type == field.TYPE_STRING else int
        for inner in field.message_type.fields if field.message_type else ():
            yield from kinds(f"{name}.{inner.name}", inner)

    descriptor = message.DESCRIPTOR
    for name in path.split("."):
        field = descriptor.fields_by_name[name]
        descriptor = field.message_type
    return kinds(key, field)


def _keys_in_source():
    """The keys that the readers' source names literally, to catch a branch that no specimen reaches."""
    files = Path(service.http.__file__).parent.rglob("*.py")
    calls = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Call)]
    reads = [call.args[0] for call in calls if getattr(call.func, "attr", "") in _READS and call.args]
    return {key.value for key in reads if isinstance(key, ast.Constant)}

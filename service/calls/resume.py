"""Writes and reads resume tokens. docs/api.md describes the format.

A token is untrusted. It is unpacked into an ordinary `Start`, which is then validated like any other.

An older server refuses a token that has a field it does not know. So a field that the first release lacked is written
only when it differs from its default. During a rolling upgrade, tokens then work in both directions unless the call
uses such a field.
"""

from __future__ import annotations

import hashlib
from dataclasses import fields
from typing import Any, get_args, get_origin, get_type_hints

import msgpack
from google.protobuf.message import DecodeError

from service.calls.tools import digest_descriptions
from service.model.sampling import drop_unused_options, restore_unused_options
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Snapshot
from stopping.errors import invalid
from stopping.tools.definitions import MAX_TOOLS

VERSION = 1
MAX_TOKEN_BYTES = 4 << 20

# A field added to the state needs a default, which is what a stored token without it gets.
_STATE = get_type_hints(Snapshot)
# The first release's fields of Snapshot, which are always written.
_FIRST_STATE = {"tokens", "stop_strings", "answer_sent", "trace_sent", "forced", "reasoning_cut", "reasoning_barred"}
_FIRST_STATE |= {"wrapping_up", "lost_choice", "cut_pointer"}
# The fields of `Stopping` that each call sets for itself, and that a token therefore does not carry.
_OWN_STOPPING = ("max_tokens", "max_time_ms", "land_on_time")
_DAMAGED = " is damaged: send the bytes of Finish.resume_token unchanged"


def write_resume_token(carried: bytes, snapshot: Snapshot, fingerprint: str) -> bytes:
    """`carried` is the serialized `Start` from `Request.carried`, and `fingerprint` is the model's."""
    start = pb.Start.FromString(carried)
    for name in (*_OWN_STOPPING, "stop_strings"):
        start.stopping.ClearField(name)
    start.resumable = False
    if start.HasField("logprobs"):
        start.logprobs.prompt = False
    drop_unused_options(start.sampling)
    state = {
        field.name: value
        for field in fields(snapshot)
        if (value := getattr(snapshot, field.name)) != field.default or field.name in _FIRST_STATE
    }
    body = msgpack.packb({"model": fingerprint, "start": start.SerializeToString(), "state": state})
    token: bytes = msgpack.packb({"version": VERSION, "body": body, "checksum": _checksum(body)})
    return token


def read_resume_token(call: pb.Start, fingerprint: str) -> tuple[pb.Start, Snapshot]:
    """The token's `Start`, merged with the new call's own fields, and the state to continue from.

    Raises `InvalidRequest`.
    """
    if (size := len(call.resume_token)) > MAX_TOKEN_BYTES:
        raise invalid("resume_token", f" has {size} bytes but the limit is {MAX_TOKEN_BYTES}")
    try:
        start, snapshot = _open(call.resume_token, fingerprint)
    except InvalidRequest:
        raise
    except (msgpack.UnpackException, DecodeError, ValueError, TypeError, LookupError):
        raise invalid("resume_token", _DAMAGED) from None
    start.stopping.stop_strings[:] = snapshot.stop_strings
    restore_unused_options(start.sampling)
    own = pb.Start()
    own.CopyFrom(call)
    own.ClearField("resume_token")
    # A list with too many tools is refused anyway, so do not spend time hashing it.
    if len(own.tools.definitions) <= MAX_TOOLS:
        digest_descriptions(own.tools)
    _refuse_changes(own, start)
    for name in _OWN_STOPPING:
        start.stopping.ClearField(name)
    start.resumable = call.resumable
    # The call's lists only repeat the token's, and a protobuf merge would append them, so clear them first. Unknown
    # fields are merged, for validation to refuse.
    if own.HasField("tools"):
        own.tools.ClearField("definitions")
        own.tools.ClearField("only")
    for name in ("stop_strings", "stop_token_ids", "stop_patterns"):
        own.stopping.ClearField(name)
    start.MergeFrom(own)
    return start, snapshot


def _open(token: bytes, fingerprint: str) -> tuple[pb.Start, Snapshot]:
    envelope = msgpack.unpackb(token)
    if type(version := envelope["version"]) is not int:
        raise invalid("resume_token", _DAMAGED)
    if version != VERSION:
        raise invalid("resume_token", f" has format version {version} but this server reads version {VERSION}")
    if envelope["checksum"] != _checksum(envelope["body"]):
        raise invalid("resume_token", _DAMAGED)
    body = msgpack.unpackb(envelope["body"], use_list=False)
    if body["model"] != fingerprint:
        other = "another model, or with another adapter, quantization or --kv-cache-dtype"
        raise invalid("resume_token", f" was made by {other}: send it to a replica of that one")
    state, start = body["state"], pb.Start.FromString(body["start"])
    snapshot = Snapshot(**state)
    if start.WhichOneof("input") != "tokens" or not all(_is_a(value, _STATE[name]) for name, value in state.items()):
        raise invalid("resume_token", _DAMAGED)
    return start, snapshot


def _is_a(value: object, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        item_kind = get_args(kind)[0]
        return isinstance(value, tuple) and all(type(item) is item_kind for item in value)
    return isinstance(value, kind)


def _refuse_changes(call: pb.Start, carried: pb.Start) -> None:
    """A caller may repeat its first request's rules, but not alter them.

    A resumed call sets its own `logprobs` and `trace_eos`, since they do not change the answer.
    """
    for part in ("sampling", "stopping", "reasoning", "format", "tools"):
        given, kept = getattr(call, part), getattr(carried, part)
        if call.HasField(part) and not carried.HasField(part):
            raise invalid(part, " cannot be added to a resumed generation: leave it out")
        for field, value in given.ListFields():
            own = part == "stopping" and field.name in _OWN_STOPPING
            before = getattr(kept, field.name)
            if field.name == "stop_strings":
                # Steering only ever adds them, at the end.
                before = before[: len(value)]
            # An unset number also reads as 0, so comparing values would miss an added budget of 0.
            added = field.has_presence and not kept.HasField(field.name)
            if not own and (added or value != before):
                raise invalid(f"{part}.{field.name}", " differs from what resume_token carries: leave it out")


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).digest()[:8]

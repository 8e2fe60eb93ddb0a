"""The parts of a reply that several protocols share: `started`, `finish`, errors, and the order of text and calls."""

from __future__ import annotations

import base64
from collections.abc import Iterator

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from service.errors import CallError, Status
from service.http.errors import Unfinished
from service.http.protocol import AcceptedChoice, Json
from stopline.v1 import generation_pb2 as pb

_ERROR_TYPES = {
    Status.UNAUTHENTICATED: "authentication_error",
    Status.RESOURCE_EXHAUSTED: "rate_limit_error",
    Status.INTERNAL: "server_error",
    Status.UNAVAILABLE: "server_error",
}


def in_order(delta: pb.Delta, text_before: int = 0) -> Iterator[str | pb.ToolCall]:
    """A delta's calls, and the text around them. `text_before` is the length of the earlier deltas' text."""
    at = 0
    for call in delta.tool_calls:
        if text := delta.text[at : max(call.text_offset - text_before, 0)]:
            at += len(text)
            yield text
        yield call
    if text := delta.text[at:]:
        yield text


def ended_in_calls(finish: pb.Finish) -> bool:
    return finish.tool_calls > 0 and not finish.truncated


def started_json(choice: AcceptedChoice) -> Json:
    """The extra field `started`."""
    return _exactly(choice.started) | {"seed": choice.started.seed, "warnings": choice.warnings}


def finish_json(finish: pb.Finish) -> Json:
    """The extra field `finish`."""
    exact = _exactly(finish)
    if not finish.tool_calls:
        del exact["tool_calls"]
    return exact


def openai_error(error: CallError) -> Json:
    """What OpenAI's protocols have under `error`."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"message": str(error), "type": kind, "param": error.field, "code": error.code} | resume_json(error)


def resume_json(error: CallError) -> Json:
    """The field `resume_token`, for an error that has one."""
    token = error.resume_token if isinstance(error, Unfinished) else b""
    return {"resume_token": base64.b64encode(token).decode()} if token else {}


def _exactly(message: Message) -> Json:
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)

"""Strict mode: finds the cut replies that must become errors, since clients that ignore `finish_reason` use them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from service.calls.call import Call
from service.errors import Status
from service.http.errors import Unfinished
from service.http.protocol import HttpRequest
from service.telemetry.finishes import reason_name
from stopline.v1 import generation_pb2 as pb

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class SentOutput:
    """What a stream has sent of one choice, kept for an error that holds the whole reply."""

    def __init__(self) -> None:
        self._lists = pb.Delta()
        self._text: list[str] = []
        self._reasoning_text: list[str] = []

    def add(self, delta: pb.Delta) -> None:
        self._lists.MergeFrom(delta)
        self._text.append(delta.text)
        self._reasoning_text.append(delta.reasoning_text)

    def joined(self) -> pb.Delta:
        self._lists.text, self._lists.reasoning_text = "".join(self._text), "".join(self._reasoning_text)
        return self._lists


def is_shut_down(call: Call) -> bool:
    return call.finish is not None and call.finish.reason == pb.FINISH_REASON_SHUTDOWN


def find_unfinished(request: HttpRequest, calls: Sequence[Call], outputs: Sequence[pb.Delta]) -> Unfinished | None:
    """The error that should replace the reply, if any. Every call must have finished."""
    for call in calls:
        if call.finish is not None and is_shut_down(call):
            way_out = "send the request again, or go on from the text so far with resume_token"
            cause = f"the server shut down before the answer was complete: {way_out}"
            return Unfinished(Status.UNAVAILABLE, cause, call.finish.resume_token)
    for start, call, output in zip(request.starts, calls, outputs, strict=True):
        finish = call.finish
        if finish is None or not finish.truncated or finish.landed or _expects_a_cut(start):
            continue
        if not _is_calling(call, finish) and _could_pass(request, call, output.text):
            cause = f"the output was truncated by {reason_name(finish)} after {finish.usage.completion_tokens} tokens"
            return Unfinished(Status.OUT_OF_RANGE, f"{cause}, and could be taken for a whole answer: give it more room")
    return None


def _expects_a_cut(start: pb.Start) -> bool:
    declines = start.stopping.HasField("fail_on_truncation") and not start.stopping.fail_on_truncation
    return start.resumable or declines


def _is_calling(call: Call, finish: pb.Finish) -> bool:
    """Whether the output is tool calls instead of a document. Those are safe, since a partial call is never sent."""
    tools = call.request.rules.tools
    began = finish.tool_calls > 0 or finish.HasField("cut_call")
    return began or (tools is not None and tools.choice == "required")


def _could_pass(request: HttpRequest, call: Call, text: str) -> bool:
    """Whether a client could take this truncated text for a valid answer."""
    format = call.request.rules.format
    if format and format.kind == "json_schema":
        # Streaming clients repair partial JSON at every chunk, and some keep the last repair as the result. Without
        # streaming, only a number is still valid JSON when it is cut: 13 for 1300.
        return request.stream or bool(_NUMBER.fullmatch(text.strip()))
    # One choice may be a prefix of another, as "no" is of "none".
    return text in request.labels

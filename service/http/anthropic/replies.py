"""Writes a call's output as an Anthropic message, or as its stream of events."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence

from service.errors import CallError
from service.http.anthropic.errors import error_json
from service.http.anthropic.thinking import signature
from service.http.protocol import AcceptedChoice, Json, event
from service.http.translating.blocks import Blocks, Kind, Piece, is_unfinished
from service.http.translating.outputs import ended_in_calls, finish_json, started_json
from stopline.v1 import generation_pb2 as pb

_NOT_STOPPED = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
_STOPS = (pb.FINISH_REASON_STOP_STRING, pb.FINISH_REASON_STOP_PATTERN)


class MessageWriter:
    def __init__(self, model: str, shows_trace: bool, choice: AcceptedChoice) -> None:
        self._head = {"id": f"msg_{choice.started.request_id}", "type": "message", "role": "assistant", "model": model}
        self._choice, self._shows_trace, self._blocks = choice, shows_trace, Blocks()
        self._begun = False
        # The blocks that are done.
        self._content: list[Json] = []
        self._open: Kind | None = None
        self._texts: list[str] = []
        self._eos_probabilities: list[float] = []

    def whole(self, deltas: Sequence[pb.Delta], finishes: Sequence[pb.Finish]) -> Json:
        # Making the events builds the content.
        list(self._events(deltas[0], finishes[0]))
        return self._message(finishes[0].usage) | _stop(finishes[0]) | self._extras(finishes[0])

    def chunk(self, index: int, delta: pb.Delta, finish: pb.Finish | None) -> bytes:
        opening = b""
        if not self._begun:
            # How much of the prompt was in the cache is known only at the end.
            usage = pb.Usage(prompt_tokens=self._choice.started.prompt_tokens)
            self._begun, opening = True, _named({"type": "message_start", "message": self._message(usage)})
        return opening + b"".join(map(_named, self._events(delta, finish)))

    def last_chunks(self) -> bytes:
        return _named({"type": "message_stop"})

    def keep_alive(self) -> bytes:
        return _named({"type": "ping"})

    def error_event(self, error: CallError) -> bytes:
        return _named(error_json(error))

    def _message(self, usage: pb.Usage) -> Json:
        started = started_json(self._choice)
        return {**self._head, "content": self._content, **_NOT_STOPPED, "usage": _usage(usage), "started": started}

    def _extras(self, finish: pb.Finish) -> Json:
        traced = {"eos_probabilities": self._eos_probabilities} if self._eos_probabilities else {}
        return {"finish": finish_json(finish)} | traced

    def _events(self, delta: pb.Delta, finish: pb.Finish | None) -> Iterator[Json]:
        self._eos_probabilities += delta.eos_probabilities
        for part in self._blocks.read(delta, finish):
            yield from self._add(part) if isinstance(part, Piece) else self._call(part)
        if finish is not None:
            yield from self._close()
            ending = {"delta": _NOT_STOPPED | _stop(finish), "usage": _usage(finish.usage)}
            yield {"type": "message_delta", **ending, **self._extras(finish)}

    def _add(self, piece: Piece) -> Iterator[Json]:
        if piece.kind != self._open:
            yield from self._close()
            self._open, self._texts = piece.kind, []
            yield self._block_event("start", content_block=_text("") if piece.kind == "text" else _thinking("", ""))
        self._texts.append(piece.text)
        if piece.kind == "text":
            yield self._block_event("delta", delta={"type": "text_delta", "text": piece.text})
        elif self._shows_trace:
            yield self._block_event("delta", delta={"type": "thinking_delta", "thinking": piece.text})

    def _close(self) -> Iterator[Json]:
        kind, self._open = self._open, None
        if kind == "text":
            yield from self._done(_text("".join(self._texts)))
        elif kind == "trace":
            trace = "".join(self._texts)
            block = _thinking(trace, signature("")) if self._shows_trace else _thinking("", signature(trace))
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block["signature"]})
            yield from self._done(block)

    def _call(self, call: pb.ToolCall) -> Iterator[Json]:
        yield from self._close()
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}, "caller": {"type": "direct"}}
        yield self._block_event("start", content_block=block)
        yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": call.arguments})
        yield from self._done(block | {"input": json.loads(call.arguments, parse_int=_number, parse_float=_number)})

    def _done(self, block: Json) -> Iterator[Json]:
        yield self._block_event("stop")
        self._content.append(block)

    def _block_event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._content), **fields}


def _named(fields: Json) -> bytes:
    return event(fields, fields["type"])


def _text(text: str) -> Json:
    return {"type": "text", "text": text, "citations": None}


def _thinking(text: str, signed: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signed}


def _number(spelling: str) -> int | float | str:
    """Parse a JSON number. One too large for a float stays a string, since Infinity is not valid JSON."""
    if math.isinf(float(spelling)):
        return spelling
    number: int | float = json.loads(spelling)
    return number


def _stop(finish: pb.Finish) -> Json:
    if finish.reason == pb.FINISH_REASON_CONTEXT:
        return {"stop_reason": "model_context_window_exceeded"}
    if is_unfinished(finish):
        # This is the only other stop reason that clients recognise as a cut.
        return {"stop_reason": "max_tokens"}
    if ended_in_calls(finish):
        return {"stop_reason": "tool_use"}
    if finish.reason in _STOPS:
        return {"stop_reason": "stop_sequence", "stop_sequence": finish.matched_text}
    return {"stop_reason": "end_turn"}


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_prompt_tokens,
        "cache_read_input_tokens": usage.cached_prompt_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        **dict.fromkeys(("cache_creation", "server_tool_use", "service_tier", "inference_geo")),
    }

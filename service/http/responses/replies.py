"""Writes a call's output as a Responses object, or as its stream of events."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence

from service.errors import CallError
from service.http.errors import Unfinished
from service.http.protocol import AcceptedChoice, Json, event
from service.http.responses.output import Output
from service.http.translating.blocks import is_unfinished
from service.http.translating.outputs import finish_json, openai_error, started_json
from stopline.v1 import generation_pb2 as pb

_ALWAYS = {
    "object": "response",
    **dict.fromkeys(("previous_response_id", "max_tool_calls")),
    **dict.fromkeys(("store", "background"), False),
    "truncation": "disabled",
    "service_tier": "default",
    "top_logprobs": 0,
}
_UNTIL_THE_END = {"status": "in_progress", **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage"))}
_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


class ResponseWriter:
    def __init__(self, echo: Json, namespaced: Mapping[str, Json], choice: AcceptedChoice) -> None:
        request_id, sampling = choice.started.request_id, choice.request.sampling
        self._head = {
            "id": f"resp_{request_id}",
            "created_at": int(time.time()),
            **_ALWAYS,
            **_UNTIL_THE_END,
            **echo,
            # The proto's floats have 32 bits, and 0.7 should come back as 0.7.
            **{key: float(f"{getattr(sampling, key):.7g}") for key in _SAMPLING},
            "started": started_json(choice),
        }
        self._output, self._numbers = Output(request_id, namespaced), itertools.count()
        self._begun = False
        self._eos_probabilities: list[float] = []
        self._finish: pb.Finish | None = None

    def whole(self, deltas: Sequence[pb.Delta], finishes: Sequence[pb.Finish]) -> Json:
        self._add(deltas[0], finishes[0])
        return self._response()

    def chunk(self, index: int, delta: pb.Delta, finish: pb.Finish | None) -> bytes:
        opening = b"" if self._begun else self._snapshot("created") + self._snapshot("in_progress")
        self._begun = True
        events = self._add(delta, finish)
        return opening + b"".join(self._event(f"response.{fields.pop('type')}", fields) for fields in events)

    def last_chunks(self) -> bytes:
        response = self._response()
        return self._event(f"response.{response['status']}", {"response": response})

    def keep_alive(self) -> bytes:
        # Codex times the gap between events, and a comment is not one.
        return self._snapshot("in_progress")

    def error_event(self, error: CallError) -> bytes:
        """Send the error in each form that a client reads.

        OpenAI's SDK raises on a nested `error`, while its types have the same fields at the top level. Codex reads only
        `response.*` events.
        """
        problem = error_json(error)
        fields = {key: problem[key] for key in ("code", "message", "param")} | {"error": problem}
        if self._finish is not None and is_unfinished(self._finish):
            return self.last_chunks() + self._event("error", fields)
        failed = {"status": "failed", "error": {"code": "server_error", "message": problem["message"]}}
        return self._event("error", fields) + self._event("response.failed", {"response": self._response() | failed})

    def _add(self, delta: pb.Delta, finish: pb.Finish | None) -> list[Json]:
        self._eos_probabilities += delta.eos_probabilities
        if finish is not None:
            self._finish = finish
        return list(self._output.add(delta, finish))

    def _snapshot(self, name: str) -> bytes:
        return self._event(f"response.{name}", {"response": self._head | {"output": self._output.items}})

    def _event(self, name: str, fields: Json) -> bytes:
        return event({"type": name, "sequence_number": next(self._numbers)} | fields, name)

    def _response(self) -> Json:
        response, finish = self._head | {"output": self._output.items}, self._finish
        if self._eos_probabilities:
            response["eos_probabilities"] = self._eos_probabilities
        if finish is None:
            return response
        response |= {"usage": _usage(finish.usage), "finish": finish_json(finish)}
        if is_unfinished(finish):
            # This is the only reason that clients recognise as a cut.
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}


def error_json(error: CallError) -> Json:
    kept = {key: error.reply[key] for key in ("output", "usage", "finish")} if isinstance(error, Unfinished) else {}
    return openai_error(error) | kept


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_prompt_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }

"""From flags and a prompt to a result's fields: one call to the server."""

from __future__ import annotations

import argparse
import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from service.commands.batch.results import JobFailed
from service.commands.prompts import Prompt, set_input
from service.commands.start_flags import rules_from
from service.commands.tool_flags import tools_from
from service.telemetry.finishes import finish_fields
from service.telemetry.logs import timestamp
from stopline import Client, Error, Stream
from stopline.v1 import generation_pb2 as pb

# Any other status would meet the next row too.
_FAULTS_OF_ONE_ROW = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")
_SETTINGS = ("sampling", "stopping", "reasoning", "format", "tools")
_LONGEST_SETTING = 80


@dataclass(frozen=True)
class RefusedRow:
    """The server failed this row's call. With `blames_settings`, it named a field that the flags set for every row."""

    cause: str
    blames_settings: bool


class RowRunner:
    def __init__(self, client: Client, flags: argparse.Namespace) -> None:
        self._client, self._flags, self._start = client, flags, _shared_start(flags)
        try:
            self._server = client.describe(timeout=30)
        except Error as error:
            raise JobFailed(f"the server failed: {error}") from None
        if not self._server.has_chat_template and (flags.system is not None or flags.thinking is not None):
            raise JobFailed(f"{self._server.model} has no chat template: leave out --system and --thinking")
        self._open: set[Stream] = set()

    def settings(self) -> dict[str, Any]:
        """All that decides an answer, but for its prompt. Every result carries this, so long values are digests."""
        flags, server = self._flags, self._server
        asked = MessageToDict(self._start, preserving_proto_field_name=True)
        asked["stopping"].pop("fail_on_truncation")
        asked.pop("priority", None)
        values = dict(_flat(asked)) | {
            "stopping.max_tokens": self._budget(),
            "fingerprint": server.fingerprint,
            "end_tokens": sorted(token.token_id for token in server.end_tokens),
            "raw": flags.raw or None,
            "system": flags.system,
            "thinking": flags.thinking,
            "tools.syntax": flags.tools and (flags.tool_syntax or server.tool_syntax),
        }
        defaults = MessageToDict(server.default_sampling, preserving_proto_field_name=True)
        values = {f"sampling.{name}": value for name, value in defaults.items()} | values
        return {name: _short(value) for name, value in sorted(values.items()) if value is not None}

    def answer(self, row: int, prompt: Prompt) -> dict[str, Any] | RefusedRow:
        """Blocks, and may be called from many threads. Raises `JobFailed` if no other row could do better."""
        start = pb.Start()
        start.CopyFrom(self._start)
        set_input(start, prompt, self._flags, self._server.has_chat_template)
        if self._flags.thinking is not None:
            start.chat.enable_thinking = self._flags.thinking
        if start.sampling.HasField("seed"):
            # A prompt that is listed ten times is meant to give ten samples.
            start.sampling.seed = (start.sampling.seed + row - 1) % 2**64
        while True:
            try:
                return self._call(start)
            except Error as error:
                if error.retry_after is not None:
                    time.sleep(error.retry_after)
                elif error.code.name in _FAULTS_OF_ONE_ROW:
                    # A server of release 0.1.0 sends no field, but opens its message with it.
                    return RefusedRow(str(error), (error._field or error.details).startswith(_SETTINGS))
                else:
                    raise JobFailed(f"the server failed: {error}") from None

    def cancel(self) -> None:
        for stream in self._open.copy():
            stream.cancel()

    def _budget(self) -> int:
        cap = self._server.limits.max_tokens
        return min(self._start.stopping.max_tokens, cap) if self._start.stopping.HasField("max_tokens") else cap

    def _call(self, start: pb.Start) -> dict[str, Any]:
        began, pieces, probabilities = time.monotonic(), list[str](), list[float]()
        with self._client.generate(start) as stream:
            self._open.add(stream)
            try:
                for delta in stream:
                    if start.trace_eos:
                        probabilities += (float(f"{value:.4g}") for value in delta.eos_probabilities)
                        pieces += [""] * len(delta.token_ids)
                        if pieces:
                            pieces[-1] += delta.reasoning_text + delta.text
            finally:
                self._open.discard(stream)
        started, finish = stream.started, stream.finish
        # These endings say nothing of the prompt. Left unwritten, the row runs again.
        if not started or not finish or finish.reason in (pb.FINISH_REASON_SHUTDOWN, pb.FINISH_REASON_CANCELLED):
            raise JobFailed("the server shut down")
        if started.fingerprint != self._server.fingerprint:
            raise JobFailed(f"the server no longer serves the {self._server.model} that this run began with")
        return {
            "text": stream.text,
            "reasoning_text": stream.reasoning_text,
            **_ending(finish),
            **(_calls(stream.tool_calls, finish) if start.HasField("tools") else {}),
            "max_tokens": self._budget(),
            "token_limit": started.token_limit,
            "seed": started.seed,
            "warnings": list(started.warnings),
            "time": timestamp(time.time()),
            "seconds": round(time.monotonic() - began, 4),
            "model": self._server.model,
            **({"pieces": pieces, "eos_probabilities": probabilities} if start.trace_eos else {}),
        }


def _shared_start(flags: argparse.Namespace) -> pb.Start:
    start = rules_from(flags, tools_from(flags))
    start.trace_eos = flags.trace_eos
    # A truncated answer is a result like any other. The flag decides the exit status instead.
    start.stopping.fail_on_truncation = False
    return start


def _ending(finish: pb.Finish) -> dict[str, Any]:
    return {
        **finish_fields(finish),
        "matched_text": finish.matched_text,
        "matched_token_id": finish.matched_token_id if finish.HasField("matched_token_id") else None,
        "cut_pointer": finish.cut_pointer if finish.HasField("cut_pointer") else None,
    }


def _calls(calls: list[pb.ToolCall], finish: pb.Finish) -> dict[str, Any]:
    cut = finish.cut_call
    return {
        "tool_calls": [
            {"id": call.id, "name": call.name, "arguments": call.arguments, "text_offset": call.text_offset}
            for call in calls
        ],
        "cut_call": {"name": cut.name, "text": cut.text} if finish.HasField("cut_call") else None,
    }


def _flat(start: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for group, fields in start.items():
        if isinstance(fields, dict) and fields:
            yield from ((f"{group}.{name}", value) for name, value in fields.items())
        elif fields != {} or group == "reasoning":
            # An empty `reasoning` switches it on.
            yield group, True


def _short(value: Any) -> Any:
    text = json.dumps(value, sort_keys=True)
    return value if len(text) <= _LONGEST_SETTING else f"sha256:{hashlib.sha256(text.encode()).hexdigest()[:16]}"

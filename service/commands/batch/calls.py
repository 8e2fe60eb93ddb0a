"""Running one row: its call to the server, and the fields of its result."""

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
from service.commands.prompts import Prompt
from service.commands.prompts.starts import RowStarts
from service.telemetry.finishes import finish_fields
from service.telemetry.logs import timestamp
from stopline import Client, Error, Stream
from stopline.v1 import generation_pb2 as pb

# Any other status would fail every later row too, and so ends the run.
_FAULTS_OF_ONE_ROW = ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "INTERNAL")
_SETTINGS = ("sampling", "stopping", "reasoning", "format", "tools")
_LONGEST_SETTING = 80


@dataclass(frozen=True)
class RefusedRow:
    """The server failed this row's call. With `blames_settings`, the field at fault is one that the flags set."""

    cause: str
    blames_settings: bool


class RowRunner:
    def __init__(self, client: Client, flags: argparse.Namespace) -> None:
        self._client, self._flags = client, flags
        try:
            self._server = client.describe(timeout=30)
        except Error as error:
            raise JobFailed(f"the server failed: {error}") from None
        if not self._server.has_chat_template and (flags.system is not None or flags.thinking is not None):
            raise JobFailed(f"{self._server.model} has no chat template: leave out --system and --thinking")
        self._starts = RowStarts(client, self._server, flags)
        self._shared = self._settings_of(self._starts.from_flags())
        self._open: set[Stream] = set()

    def settings(self) -> dict[str, Any]:
        """Everything that decides an answer, apart from its row. Each result stores this, so long values are hashed."""
        flags, server = self._flags, self._server
        values = self._shared | {
            "fingerprint": server.fingerprint,
            "end_tokens": sorted(token.token_id for token in server.end_tokens),
            "raw": flags.raw or None,
            "system": flags.system,
            "thinking": flags.thinking,
            "row_settings": flags.row_settings or None,
        }
        if flags.row_settings:
            # The rows may declare the tools or the format that these flags are about.
            options = ("tool_choice", "parallel_calls", "enforce_tools")
            values |= {name: getattr(flags, name) for name in options if flags.tools is None}
            values |= {"tools.syntax": flags.tool_syntax or server.tool_syntax, "no_landing": flags.no_landing or None}
        defaults = MessageToDict(server.default_sampling, preserving_proto_field_name=True)
        values = {f"sampling.{name}": value for name, value in defaults.items()} | values
        return {name: _short(value) for name, value in sorted(values.items()) if value is not None}

    def answer(self, row: int, prompt: Prompt) -> dict[str, Any] | RefusedRow:
        """Blocks, and may be called from many threads. Raises `JobFailed` for a fault that every row would meet."""
        # A prompt that is listed ten times is meant to give ten samples.
        seed = None if self._flags.seed is None else self._flags.seed + row - 1
        has_settings = self._flags.row_settings and bool(prompt.settings)
        while True:
            try:
                start, warnings = self._starts.for_row(prompt, seed)
                start.trace_eos |= self._flags.trace_eos
                # A truncated answer is a result like any other. --fail-on-truncation decides the exit status instead.
                start.stopping.fail_on_truncation = False
                result = self._call(start, warnings)
                return result | {"row_settings": self._differences(start)} if self._flags.row_settings else result
            except ValueError as error:
                return RefusedRow(str(error), blames_settings=False)
            except Error as error:
                if error.retry_after is not None:
                    time.sleep(error.retry_after)
                elif error.code.name in _FAULTS_OF_ONE_ROW:
                    # A server of release 0.1.0 sends no field, but opens its message with it.
                    names_a_setting = (error._field or error.details).startswith(_SETTINGS)
                    return RefusedRow(str(error), names_a_setting and not has_settings)
                else:
                    raise JobFailed(f"the server failed: {error}") from None

    def cancel(self) -> None:
        for stream in self._open.copy():
            stream.cancel()

    def _settings_of(self, start: pb.Start) -> dict[str, Any]:
        """The fields of `start` that shape its answer, apart from its prompt, by their paths."""
        asked = MessageToDict(start, preserving_proto_field_name=True)
        asked.get("stopping", {}).pop("fail_on_truncation", None)
        asked.get("chat", {}).pop("messages", None)
        for name in ("prompt", "tokens", "priority", "cache_salt"):
            asked.pop(name, None)
        return dict(_flat(asked)) | {
            "stopping.max_tokens": self._budget(start),
            "trace_eos": start.trace_eos or self._flags.trace_eos or None,
            "tools.syntax": (start.tools.syntax or self._server.tool_syntax) if start.HasField("tools") else None,
        }

    def _differences(self, start: pb.Start) -> dict[str, Any]:
        """Where a row's request differs from what the flags say. None is a setting that the row switched off."""
        shared, own = self._shared | {"chat.enable_thinking": self._flags.thinking}, self._settings_of(start)
        # Every result has its seed in a field of its own.
        names = sorted((shared | own).keys() - {"sampling.seed"})
        return {name: _short(own.get(name)) for name in names if own.get(name) != shared.get(name)}

    def _budget(self, start: pb.Start) -> int:
        cap = self._server.limits.max_tokens
        return min(start.stopping.max_tokens, cap) if start.stopping.HasField("max_tokens") else cap

    def _call(self, start: pb.Start, warnings: list[str]) -> dict[str, Any]:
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
        # These endings are the server's doing, not the model's. With no result written, the row runs again next time.
        if not started or not finish or finish.reason in (pb.FINISH_REASON_SHUTDOWN, pb.FINISH_REASON_CANCELLED):
            raise JobFailed("the server shut down")
        if started.fingerprint != self._server.fingerprint:
            raise JobFailed(f"the server no longer serves the {self._server.model} that this run began with")
        return {
            "text": stream.text,
            "reasoning_text": stream.reasoning_text,
            **_ending(finish),
            **(_calls(stream.tool_calls, finish) if start.HasField("tools") else {}),
            "max_tokens": self._budget(start),
            "token_limit": started.token_limit,
            "seed": started.seed,
            "warnings": [*warnings, *started.warnings],
            "time": timestamp(time.time()),
            "seconds": round(time.monotonic() - began, 4),
            "model": self._server.model,
            **({"pieces": pieces, "eos_probabilities": probabilities} if start.trace_eos else {}),
        }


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

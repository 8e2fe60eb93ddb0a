"""What is written down when a call ends: metrics, a log line, a line of the request log, and a span."""

from __future__ import annotations

import json
import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from service.errors import CannotStart
from service.settings import Settings
from service.telemetry.ended import EndedCall
from service.telemetry.finishes import finish_fields
from service.telemetry.logs import timestamp
from service.telemetry.metrics import DROPPED, Metrics

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from service.telemetry.tracing import Tracing

log = logging.getLogger("stopline")

REQUEST_LOG_VERSION = 1


class Records:
    """Records each call that has ended. Raises `CannotStart` if the request log cannot be opened."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.metrics, self._model, self._with_prompts = metrics, settings.model, settings.log_prompts
        self._request_log = _RequestLog(settings.request_log) if settings.request_log else None
        self._tracing: Tracing | None = None
        self._last_prompt: tuple[tuple[int, ...], str] = (), ""
        if settings.otlp_endpoint:
            from service.telemetry import tracing

            self._tracing = tracing.Tracing(settings.otlp_endpoint, settings.model)

    def write(self, call: EndedCall, tokenizer: Tokenizer | None) -> None:
        """Never raises, because a failure to record one call must not bring down the others."""
        try:
            self._write(call, tokenizer)
        except Exception:
            log.exception("a call could not be recorded", extra={"fields": {"request_id": call.id}})

    def _write(self, call: EndedCall, tokenizer: Tokenizer | None) -> None:
        fields = _fields(call)
        if self._with_prompts and tokenizer and call.accepted:
            # The n choices of one request tend to end together, so their shared prompt is decoded once.
            if call.accepted.prompt is not self._last_prompt[0]:
                self._last_prompt = (
                    call.accepted.prompt,
                    tokenizer.decode(call.accepted.prompt, skip_special_tokens=False),
                )
            fields["prompt"] = self._last_prompt[1]
        if call.finish is None:
            self.metrics.failed.labels(fields["status"].lower()).inc()
            # Under overload, a line for each refusal would add to the load, so those are logged only for debugging.
            level = logging.DEBUG if call.error and call.error.retry_after else logging.INFO
            # The cause may quote the caller's text, so it is logged only along with prompts.
            cause = {"cause": str(call.error)} if self._with_prompts and call.error else {}
            log.log(level, "request failed", extra={"fields": fields | cause})
        else:
            self.metrics.count_finish(call.caller, fields["reason"].lower(), call.finish.landed)
            if call.finish.reasoning_open:
                self.metrics.unanswered.inc()
            if call.finish.HasField("cut_call"):
                self.metrics.cut_calls.inc()
            log.info("request finished", extra={"fields": fields})
            self._append(fields)
        if self._tracing:
            self._tracing.write(call, fields)

    def close(self) -> None:
        """May block while spans are sent."""
        if self._tracing:
            self._tracing.close()

    def _append(self, fields: dict[str, Any]) -> None:
        if self._request_log:
            # `stopline report` takes `time` less `seconds` for the arrival, so both must be read as the call ends.
            line = {"version": REQUEST_LOG_VERSION, "time": timestamp(time.time()), "model": self._model} | fields
            self._request_log.append(json.dumps(line).encode() + b"\n")


class _RequestLog:
    """The file of --request-log. It is reopened after a log rotation, and a line is written whole or not at all."""

    def __init__(self, path: Path) -> None:
        self._path, self._lost = path, 0
        try:
            self._file = path.open("ab", buffering=0)
        except OSError as error:
            raise CannotStart(f"--request-log: cannot write {path}: {error.strerror}") from None

    def append(self, line: bytes) -> None:
        try:
            self._write(line)
        except OSError as error:
            if not self._lost:
                log.error("--request-log: losing lines until %s can be written: %s", self._path, error.strerror)
            self._lost += 1
        else:
            if self._lost:
                log.warning("--request-log: writing again, after %d lost lines", self._lost)
            self._lost = 0

    def _write(self, line: bytes) -> None:
        if not (self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))):
            rotated, self._file = self._file, self._path.open("ab", buffering=0)
            rotated.close()
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            # Half a line would spoil the next one too.
            if written:
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - written)
            raise


def _fields(call: EndedCall) -> dict[str, Any]:
    status = call.error.status.name if call.error else DROPPED if call.finish is None else "OK"
    fields: dict[str, Any] = {"request_id": call.id, "caller": call.caller, "status": status}
    fields["seconds"] = round(call.seconds, 4)
    if call.finish is None or call.accepted is None:
        return fields
    fields |= {
        "first_token_seconds": None if call.first_token_seconds is None else round(call.first_token_seconds, 4),
        "max_tokens": call.accepted.max_tokens,
        "token_limit": call.accepted.token_limit,
        **finish_fields(call.finish),
    }
    if call.accepted.tools:
        # Only counts are logged, because tools' names and calls' arguments are the caller's data.
        fields["tools"], fields["tool_calls"] = call.accepted.tools, call.finish.tool_calls
        fields["call_cut"] = call.finish.HasField("cut_call")
    return fields

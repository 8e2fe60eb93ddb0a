"""What is written down when a call ends: metrics, a log line, a line of the request log, and a span."""

from __future__ import annotations

import json
import logging
import logging.handlers
import time
from typing import TYPE_CHECKING, Any

from service.call import Call
from service.errors import CannotStart
from service.logs import timestamp
from service.metrics import DROPPED, Metrics
from service.served import Served
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from service.tracing import Tracing

log = logging.getLogger("stopline")

REQUEST_LOG_VERSION = 1


class Records:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics, self._model, self._with_prompts = metrics, settings.model, settings.log_prompts
        self._request_log: logging.Handler | None = None
        self._tracing: Tracing | None = None
        if path := settings.request_log:
            try:
                # It opens the file anew when logrotate has moved it.
                self._request_log = logging.handlers.WatchedFileHandler(path, encoding="utf-8")
            except OSError as error:
                raise CannotStart(f"--request-log: cannot write {path}: {error.strerror}") from None
        if settings.otlp_endpoint:
            from service import tracing

            self._tracing = tracing.Tracing(settings.otlp_endpoint, settings.model)

    def write(self, call: Call, served: Served | None) -> None:
        fields = _fields(call)
        if self._with_prompts and served and call.started is not None:
            fields["prompt"] = served.tokenizer.decode(call.request.prompt, skip_special_tokens=False)
        if call.finish is None:
            self._metrics.failed.labels(fields["status"].lower()).inc()
            # Under overload, a line for each refusal would be more load. The cause may quote the caller's text.
            level = logging.DEBUG if call.error and call.error.retry_after else logging.INFO
            cause = {"cause": str(call.error)} if self._with_prompts and call.error else {}
            log.log(level, "request failed", extra={"fields": fields | cause})
        else:
            self._metrics.count_finish(call.caller.name, fields["reason"].lower(), call.finish.landed)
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
            line = {"version": REQUEST_LOG_VERSION, "time": timestamp(time.time()), "model": self._model} | fields
            try:
                self._request_log.handle(logging.makeLogRecord({"msg": json.dumps(line)}))
            except OSError as error:
                log.error("--request-log: a line was lost: %s", error.strerror)


def _fields(call: Call) -> dict[str, Any]:
    status = call.error.status.name if call.error else DROPPED if call.finish is None else "OK"
    fields: dict[str, Any] = {"request_id": call.id, "caller": call.caller.name, "status": status}
    fields["seconds"] = round(time.monotonic() - call.arrived, 4)
    if call.finish is None or call.started is None:
        return fields
    finish, usage = call.finish, call.finish.usage
    return fields | {
        "first_token_seconds": None if call.first_token_at is None else round(call.first_token_at - call.arrived, 4),
        "max_tokens": call.request.rules.max_tokens,
        "token_limit": call.started.token_limit,
        **{field.name: getattr(usage, field.name) for field in usage.DESCRIPTOR.fields},
        "reason": pb.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_"),
        **{name: getattr(finish, name) for name in ("truncated", "landed", "reasoning_cut", "reasoning_open")},
    }

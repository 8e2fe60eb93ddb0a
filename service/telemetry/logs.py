"""The server's log, on standard error: lines for people, or JSON."""

from __future__ import annotations

import json
import logging
import os
import re
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def first_fault(fault: BaseException) -> BaseException:
    """The first exception inside any nesting of exception groups."""
    while isinstance(fault, BaseExceptionGroup):
        fault = fault.exceptions[0]
    return fault


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(record.created), "level": record.levelname, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Quoted as JSON, a caller's text cannot forge a log line or send escape codes to a terminal.
        fields = (f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items() if value)
        message = record.message
        if record.name == "stopline":
            # Escape the message too, since it may quote names from a model's files.
            message = _CONTROL.sub(lambda found: repr(found[0])[1:-1], message)
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {message}{''.join(fields)}"


def _is_more_than_a_departure(record: logging.LogRecord) -> bool:
    """Drop the traceback that grpcio logs if a caller leaves just as its status is sent. Its class is private."""
    return not (record.exc_info and type(record.exc_info[1]).__name__ == "ExecuteBatchError")


def configure_logging(form: str, level: str) -> None:
    """Set up the log. A record may carry structured fields, as `extra={"fields": {...}}`."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_more_than_a_departure)
    logging.captureWarnings(True)
    if form == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("stopline").setLevel(level.upper())

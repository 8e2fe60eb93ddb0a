"""Errors in Anthropic's format, which is the same for a reply and for a stream's event."""

from __future__ import annotations

from service.errors import CallError
from service.http.errors import Unfinished, error_status
from service.http.protocol import Json
from service.http.translating.outputs import resume_json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_json(error: CallError) -> Json:
    # The protocol has no code for this error. Clients look for these words to decide to shorten a conversation.
    lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _TYPES.get(error_status(error), "invalid_request_error")
    problem = {"type": kind, "message": f"{lead}{error}", "param": error.field, "code": error.code} | resume_json(error)
    if isinstance(error, Unfinished):
        problem |= {key: error.reply[key] for key in ("content", "usage", "finish")}
    return {"type": "error", "error": problem, "request_id": None}

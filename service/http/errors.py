"""Errors in OpenAI's shape."""

from __future__ import annotations

import math
from typing import Any

from service.errors import CallError, Status

_TYPES = {
    Status.UNAUTHENTICATED: "authentication_error",
    Status.RESOURCE_EXHAUSTED: "rate_limit_error",
    Status.INTERNAL: "server_error",
    Status.UNAVAILABLE: "server_error",
}


class Refusal(CallError):
    """An invalid request, with what HTTP can say about it beyond a gRPC status."""

    def __init__(
        self, message: str, http_status: int = 400, code: str = "invalid_argument", param: str | None = None
    ) -> None:
        super().__init__(Status.INVALID_ARGUMENT, message)
        self.http_status, self.code, self.param = http_status, code, param


def refuse(param: str, fault: str) -> Refusal:
    return Refusal(f"{param} {fault}", param=param)


def error_status(error: CallError) -> int:
    return error.http_status if isinstance(error, Refusal) else error.status.value


def error_body(error: CallError) -> dict[str, Any]:
    code, param = (error.code, error.param) if isinstance(error, Refusal) else (error.status.name.lower(), None)
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def error_headers(error: CallError) -> dict[str, str]:
    if error.retry_after:
        return {"retry-after": str(math.ceil(error.retry_after)), "retry-after-ms": f"{error.retry_after * 1000:.0f}"}
    return {"www-authenticate": "Bearer"} if error.status is Status.UNAUTHENTICATED else {}

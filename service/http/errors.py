"""HTTP's own errors, and the status and headers for any `CallError`, in every protocol."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from service.errors import CallError, Status
from stopping.errors import rename_fields


class Refusal(CallError):
    """A request that is invalid as HTTP or JSON, before there is a `Start`. `field` is named as the caller wrote it."""

    def __init__(self, message: str, http_status: int = 400, code: str | None = None, field: str | None = None) -> None:
        super().__init__(Status.INVALID_ARGUMENT, message, field=field, code=code)
        self.http_status = http_status


class Unfinished(CallError):
    """In strict mode, the error that replaces a cut reply that could pass as complete. `reply` holds that reply.

    `resume_token` belongs to the first choice that a shutdown cut.
    """

    def __init__(self, status: Status, message: str, resume_token: bytes = b"") -> None:
        super().__init__(status, message)
        self.resume_token = resume_token
        self.reply: dict[str, Any] = {}


def refuse(field: str, fault: str) -> Refusal:
    return Refusal(f"{field} {fault}", field=field)


def renamed(error: CallError, name_of: Callable[[str], str]) -> CallError:
    """A copy of `error` in which each `Start` field has the name that the HTTP caller used."""
    message, field = rename_fields(error.message, name_of), error.field and name_of(error.field)
    return CallError(error.status, message, error.retry_after, field=field, code=error.code)


def error_status(error: CallError) -> int:
    return error.http_status if isinstance(error, Refusal) else error.status.value


def error_headers(error: CallError) -> dict[str, str]:
    if error.retry_after:
        return {"retry-after": str(math.ceil(error.retry_after)), "retry-after-ms": f"{error.retry_after * 1000:.0f}"}
    return {"www-authenticate": "Bearer"} if error.status is Status.UNAUTHENTICATED else {}

"""The server's two errors: `CannotStart` for the operator, and `CallError` for a caller."""

from __future__ import annotations

import enum
import logging
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stopping import InvalidRequest

# gRPC turns a status whose details pass 8 KiB into another status, and a character can take 12 bytes on the wire.
MOST_DETAIL_CHARACTERS = 600


class CannotStart(Exception):
    """The server or a command cannot run as configured. The message is one line, for the operator."""


class Status(enum.Enum):
    """The gRPC statuses that the server gives, with the HTTP status for each."""

    INVALID_ARGUMENT = 400
    UNAUTHENTICATED = 401
    DEADLINE_EXCEEDED = 408
    OUT_OF_RANGE = 422
    RESOURCE_EXHAUSTED = 429
    INTERNAL = 500
    UNAVAILABLE = 503


class CallError(Exception):
    """Ends a call. The message is safe to show to the caller, and each protocol formats the error in its own way.

    `field` is the field at fault, if there is one. `code` is for programs, and by default is the status in lower case.
    """

    def __init__(
        self,
        status: Status,
        message: str,
        retry_after: float | None = None,
        *,
        field: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message[:MOST_DETAIL_CHARACTERS])
        self.status, self.retry_after, self.field, self.code = status, retry_after, field, code or status.name.lower()
        # At full length. It may be a `Phrase`, so that HTTP can rename the fields in it.
        self.message = message

    @classmethod
    def from_invalid(cls, error: InvalidRequest) -> CallError:
        return cls(Status.INVALID_ARGUMENT, error.phrase or str(error), field=error.field, code=error.code)


def log_fault(request_id: str | None = None) -> CallError:
    """Log the exception that is being handled, and return an error for the caller that reveals none of it."""
    logging.getLogger("stopline").exception("a fault in the server", extra={"fields": {"request_id": request_id}})
    where = f" under request {request_id}" if request_id else ""
    return CallError(Status.INTERNAL, f"the server failed; its log has the cause{where}")

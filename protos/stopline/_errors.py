"""The client's one exception."""

from __future__ import annotations

from typing import Any

import grpc

# What a broken connection can look like, besides UNAVAILABLE.
_BROKEN = (grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN)


class Error(Exception):
    """A call ended with a status other than OK. `retry_after` is the seconds that a full server asks you to wait."""

    # The path of the field at fault, if the server named one. It is for our own commands, and not public.
    _field = ""

    def __init__(self, code: grpc.StatusCode, details: str, retry_after: float | None = None) -> None:
        super().__init__(code, details, retry_after)
        self.code, self.details, self.retry_after = code, details, retry_after

    def __str__(self) -> str:
        return f"{self.code.name}: {self.details}"


def from_grpc(error: Any) -> Error:
    trailers = {name: value for name, value in error.trailing_metadata() or ()}  # noqa: C416
    code, hint = error.code(), str(trailers.get("grpc-retry-pushback-ms", ""))
    if code in _BROKEN and "stopline-status" not in trailers:
        code = grpc.StatusCode.UNAVAILABLE
    ours = Error(code, error.details() or "", int(hint) / 1000 if hint.isdecimal() else None)
    ours._field = str(trailers.get("stopline-field", ""))
    return ours

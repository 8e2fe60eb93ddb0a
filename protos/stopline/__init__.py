"""What a caller of a stopline server needs: a client here, and the generated gRPC stubs in `stopline.v1`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stopline._async_client import AsyncClient, AsyncStream
    from stopline._client import Client, Stream
    from stopline._errors import Error
    from stopline._reasons import FinishReason
    from stopline._schemas import json_format, tool
    from stopline.v1.generation_pb2 import Start

__version__ = "0.2.0"
__all__ = ["AsyncClient", "AsyncStream", "Client", "Error", "FinishReason", "Start", "Stream", "json_format", "tool"]

_HOMES = {
    "AsyncClient": "_async_client",
    "AsyncStream": "_async_client",
    "Client": "_client",
    "Error": "_errors",
    "FinishReason": "_reasons",
    "Start": "v1.generation_pb2",
    "Stream": "_client",
    "json_format": "_schemas",
    "tool": "_schemas",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Names are imported on first use, so that `stopline --version` does not load gRPC."""
        if name not in _HOMES:
            raise AttributeError(f"module 'stopline' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stopline.{_HOMES[name]}"), name)

"""A hook by which the server can cancel long work. The library has no threads, so its caller supplies the check."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# Called before each token of a snapshot's replay. An exception from it propagates out of `Generation(...)`.
CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)

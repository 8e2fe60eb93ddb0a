"""Where long work can be stopped. The library has no threads of its own, so whoever runs it says how."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# Called between the tokens of a snapshot's replay. What it raises ends the replay, and leaves no generation.
CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)

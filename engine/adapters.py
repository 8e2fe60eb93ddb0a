"""A LoRA adapter, merged into a checkpoint's tensors as they are read."""

from __future__ import annotations

from pathlib import Path

from engine.backend import CannotServe, Report
from engine.checkpoint import Checkpoint


def with_adapter(checkpoint: Checkpoint, folder: Path, report: Report) -> Checkpoint:
    """Raises `CannotServe`."""
    raise CannotServe(f"{folder} is an adapter, which cannot be merged")


def adapter_digest(folder: Path) -> str:
    raise CannotServe(f"{folder} is an adapter, which cannot be merged")

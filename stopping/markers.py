"""The markers that reasoning models put around a trace."""

from __future__ import annotations

KNOWN_MARKERS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
)


def find_markers(template: str) -> tuple[str, str] | None:
    """Some chat templates spell only the close marker, to cut old traces out of the history."""
    return next((pair for pair in KNOWN_MARKERS if pair[0] in template or pair[1] in template), None)

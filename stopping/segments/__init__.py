"""The parts of an output, such as the reasoning trace and the answer. Start at `machine`, which moves between them.

The other modules each read one segment's text, and report its end with the types below. They change no phase.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Event(enum.Enum):
    TRACE_OPENED = enum.auto()
    TRACE_CLOSED = enum.auto()
    TRACE_RULED_OUT = enum.auto()


class Boundary(NamedTuple):
    """The end of a segment. A marker can end in mid-token, and then the `rest` of that token belongs to the next."""

    event: Event
    rest: str = ""
    # Whether `rest` is from a special token.
    hidden: bool = False

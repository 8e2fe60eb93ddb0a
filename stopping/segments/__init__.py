"""The parts of an output, such as the reasoning trace and the answer. Start at `machine`, which moves between them.

`lead`, `trace`, `answer` and `section` each read one segment's text, and report its end with the types below. They
change no phase. `families` is the table of what models write, which `markers` and `headers` turn into tokens. With
tools, `watches` find where a section of calls begins, and `calls` keeps what comes of them.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Event(enum.Enum):
    TRACE_OPENED = enum.auto()
    TRACE_CLOSED = enum.auto()
    ANSWER_OPENED = enum.auto()
    ANSWER_CLOSED = enum.auto()
    HEADER_RULED_OUT = enum.auto()
    CALLS_OPENED = enum.auto()
    CALLS_CLOSED = enum.auto()


class Piece(NamedTuple):
    """Some of one token's text."""

    text: str
    # Whether the token is special.
    hidden: bool = False
    # Whether it was said within `min_tokens`, which matters for text that is passed on late.
    early: bool = False


class Boundary(NamedTuple):
    """The end of a segment. The `rest` belongs to the next: the end of a token, or text that was held in vain."""

    event: Event
    rest: tuple[Piece, ...] = ()

"""Split an output into segments: the reasoning trace, the answer and tool calls. Start reading at `machine`.

- `lead`, `trace`, `answer` and `section` each read one kind of segment, and report its end as a `Boundary`. Only
  `machine` changes the phase, and `maker` builds the segments for it.
- `families` lists each model family's markers, `probes` finds them in a chat template, and `markers` and `headers` turn
  them into tokens.
- `gap` skips white space before a document, and `held` keeps text that could be a marker.
- With tools, `watches` find where calls begin, `call_text` parses their text, and `calls` collects the results.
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
    """All or part of one token's text."""

    text: str
    # Whether the token is special.
    hidden: bool = False
    # Whether it was generated within `min_tokens`. Held text reaches the stops later, and must still not match.
    early: bool = False


class Boundary(NamedTuple):
    """The end of a segment. `rest` goes to the next one: the remainder of a token, or held text that was no marker."""

    event: Event
    rest: tuple[Piece, ...] = ()

"""Splits an output into ordered blocks of trace, text and tool calls, for Responses and Messages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from service.http.translating.outputs import ended_in_calls, in_order
from stopline.v1 import generation_pb2 as pb

Kind = Literal["trace", "text"]


class Piece(NamedTuple):
    """Text that continues the previous block if that is of the same kind, and otherwise opens a new block."""

    kind: Kind
    text: str


class Blocks:
    """Turns deltas into pieces and calls. White space alone opens no block: clients take any text for an answer."""

    def __init__(self) -> None:
        self._open: Kind | None = None
        self._held: dict[Kind, list[str]] = {"trace": [], "text": []}
        self._text_read = 0

    def read(self, delta: pb.Delta, finish: pb.Finish | None) -> Iterator[Piece | pb.ToolCall]:
        yield from self._add("trace", delta.reasoning_text)
        for part in in_order(delta, self._text_read):
            if isinstance(part, str):
                yield from self._add("text", part)
            else:
                self._open, self._held["text"] = None, []
                yield part
        self._text_read += len(delta.text)
        if finish is not None and self._held["text"] and not (finish.tool_calls or finish.HasField("cut_call")):
            yield Piece("text", "".join(self._held["text"]))

    def _add(self, kind: Kind, text: str) -> Iterator[Piece]:
        if not text:
            return
        self._held[kind].append(text)
        if kind == self._open or not text.isspace():
            piece = Piece(kind, "".join(self._held[kind]))
            self._open, self._held[kind] = kind, []
            yield piece


def is_unfinished(finish: pb.Finish) -> bool:
    """Whether the output was truncated, or the model ended inside its trace and so gave no answer."""
    return finish.truncated or (finish.reasoning_open and not ended_in_calls(finish))

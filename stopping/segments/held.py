"""Text that is held because it could be a marker. It is kept as pieces, so that it can be passed on unchanged."""

from __future__ import annotations

import re

from stopping.output import Output
from stopping.segments import Piece

# Some tokenizers do not mark tokens of this form as special, but they are never prose.
MARKUP = re.compile(r"<\|[^\s<>]+>")


class Held:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.pieces: list[Piece] = []

    @property
    def visible(self) -> str:
        return "".join(piece.text for piece in self.pieces if not piece.hidden)

    @property
    def is_markup(self) -> bool:
        """Whether the text begins with a token that can only be part of a marker."""
        first = next((piece for piece in self.pieces if piece.text.strip()), None)
        return first is not None and (first.hidden or bool(MARKUP.match(first.text)))

    def add(self, text: str, hidden: bool, early: bool = False) -> None:
        self.pieces.append(Piece(text, hidden, early or len(self._output.tokens) <= self._output.min_tokens))

    def take(self, count: int | None = None) -> tuple[Piece, ...]:
        """Remove and return the first `count` characters, or all. Special tokens count by their spelling."""
        pieces, taken = self.pieces, []
        if count is None:
            self.pieces = []
            return tuple(pieces)
        rest = []
        for piece in pieces:
            if count <= 0:
                break
            taken.append(piece._replace(text=piece.text[:count]))
            rest = [piece._replace(text=piece.text[count:])] if len(piece.text) > count else []
            count -= len(piece.text)
        pieces[: len(taken)] = rest
        return tuple(taken)

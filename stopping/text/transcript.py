"""One stream of text, the answer or the trace, and how much of it the caller has been given.

Offsets count visible characters. A special token is a hidden piece: it has a spelling and a place, but no width.
"""

from __future__ import annotations

from bisect import bisect_right
from operator import itemgetter

_TEXT, _START = itemgetter(0), itemgetter(2)


class Transcript:
    __slots__ = ("_unsent", "_visible", "length", "pieces", "sent", "unmatched")

    def __init__(self) -> None:
        # (text, hidden, offset of its start)
        self.pieces: list[tuple[str, bool, int]] = []
        # Only the visible pieces, for searching by offset. Any number of hidden pieces may lie between two of them.
        self._visible: list[tuple[str, bool, int]] = []
        # The indices of the pieces that are no part of any match.
        self.unmatched: set[int] = set()
        self.length = 0
        self.sent = 0
        self._unsent: list[str] = []

    def add(self, text: str, hidden: bool = False, early: bool = False) -> None:
        """Append text. The arguments are the fields of a segment's `Piece`, and `early` is unused."""
        if text:
            self.pieces.append(piece := (text, hidden, self.length))
            if not hidden:
                self._visible.append(piece)
                self.length += len(text)
                self._unsent.append(text)

    def add_unmatched(self, text: str) -> None:
        """Add text that no match may begin in, end in or span."""
        if text:
            self.unmatched.add(len(self.pieces))
            self.add(text)

    def add_break(self) -> None:
        """Let no match span this place."""
        self.unmatched.add(len(self.pieces))
        self.pieces.append(("", False, self.length))

    def start_line(self) -> None:
        """Add a line break, unless the text is empty or already ends in white space."""
        if self.since(self.length - 1).strip():
            self.add_unmatched("\n")

    def cut(self, end: int) -> None:
        """Take back the text from `end` on, none of which has been released."""
        for pieces in (self.pieces, self._visible):
            while pieces and pieces[-1][2] >= end:
                pieces.pop()
            if pieces and not pieces[-1][1]:
                text, _, start = pieces[-1]
                pieces[-1] = (text[: end - start], False, start)
        self._unsent, self.length = ["".join(self._unsent)[: end - self.sent]], end

    def release(self, end: int) -> str:
        """The text up to `end` that has not been released before."""
        count = end - self.sent
        if count <= 0:
            return ""
        text = "".join(self._unsent)
        self.sent = end
        if end == self.length:
            self._unsent.clear()
            return text
        self._unsent = [text[count:]]
        return text[:count]

    def since(self, start: int) -> str:
        """The visible text from `start` on."""
        pieces = self._visible[max(0, bisect_right(self._visible, start, key=_START) - 1) :]
        return "".join(map(_TEXT, pieces))[max(0, start - pieces[0][2]) :] if pieces else ""

    def offset_of(self, piece: int) -> int:
        """Where a piece starts, or will."""
        return self.pieces[piece][2] if piece < len(self.pieces) else self.length

    def look_back(self, pieces: int, characters: int, spelled: bool) -> tuple[int, int, int]:
        """Go back some characters from the end of the first `pieces` pieces, hidden ones counting only if `spelled`.

        Returns the offset there, then the piece and the place within it, which tell apart places of equal offset.
        """
        while True:
            pieces -= 1
            text, hidden, start = self.pieces[pieces]
            if spelled or not hidden:
                if characters <= len(text):
                    within = len(text) - characters
                    return start if hidden else start + within, pieces, within
                characters -= len(text)

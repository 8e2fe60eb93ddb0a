"""The lead: the output's first text, held for as long as it could be white space and then the open marker."""

from __future__ import annotations

from typing import NamedTuple

from stopping.events import Constraint
from stopping.output import Output
from stopping.rules import Guide, Verdict
from stopping.rules.format import Formatted, allowing
from stopping.segments import Boundary, Event
from stopping.segments.markers import Markers


class _Piece(NamedTuple):
    text: str
    hidden: bool
    within_min_tokens: bool


class Lead(Guide):
    """The lead may turn out to be the answer, so the answer's `format` guides it, with the open marker also allowed."""

    def __init__(self, output: Output, markers: Markers, format: Formatted | None) -> None:
        self._output, self._markers, self._format = output, markers, format
        self._guide = format or Guide()
        # The ways to say the open marker that a format must let through. They hold for the first token only.
        self.openings = markers.openings() if format else {}
        # The pieces so far, and their text less leading white space.
        self._held: list[_Piece] = []
        self._text = ""

    @property
    def held_text(self) -> str:
        return "".join(piece.text for piece in self._held if not piece.hidden)

    def add(self, text: str, hidden: bool) -> Boundary | None:
        output, marker, said = self._output, self._markers.open, (self._text + text).lstrip()
        piece, self.openings = _Piece(text, hidden, len(output.tokens) <= output.min_tokens), {}
        if hidden and not (self._markers.open_is_special and (said.startswith(marker) or marker.startswith(said))):
            # A special token that is no part of the marker decides nothing, but keeps its place among the pieces.
            if self._held:
                self._held.append(piece)
            else:
                output.answer.add(text, hidden)
            return None
        if said.startswith(marker):
            self._held = []
            return Boundary(Event.TRACE_OPENED, said[len(marker) :], hidden)
        self._held.append(piece)
        self._text = said
        if not marker.startswith(said) or (len(output.tokens) == 1 and self._begins_document(output.tokens[0])):
            return self.give_up()
        return None

    def give_up(self) -> Boundary:
        """Stop waiting for the marker, and put what was held in the answer."""
        output = self._output
        for piece in self._held:
            output.answer.add(piece.text, piece.hidden)
            if piece.within_min_tokens:
                output.unstoppable_pieces = len(output.answer.pieces)
        self._held = []
        return Boundary(Event.TRACE_RULED_OUT)

    def check(self) -> Verdict | None:
        """A format that the empty text satisfies is not met while a marker is half said."""
        return None if self._output.tokens else self._guide.check()

    def force(self) -> tuple[int, ...]:
        return self._guide.force()

    def constrain(self, constraint: Constraint) -> Constraint:
        return allowing(self._guide.constrain(constraint), self.openings)

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        """A token that only the marker could begin with brings the rest of the marker after it."""
        opening = self.openings.get(token)
        if opening and (len(opening) == 1 or not self._begins_document(token)):
            return opening
        return self._guide.vet(token)

    def amend(self, verdict: Verdict) -> Verdict:
        """An output that ends in half a marker has not landed, even if the empty text satisfies its format."""
        return verdict if self._output.tokens else self._guide.amend(verdict)

    def _begins_document(self, token: int) -> bool:
        return self._format is not None and self._format.allows(token)

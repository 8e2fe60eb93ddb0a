"""Pass one segment's text through the tool call `Reader`, holding any text that is or could be part of a call."""

from __future__ import annotations

from typing import NamedTuple

from stopping.events import CutCall
from stopping.output import Output
from stopping.segments import Piece
from stopping.segments.held import Held
from stopping.tools.patterns import Mark
from stopping.tools.program import END, FIRST_SPECIAL
from stopping.tools.reader import Mode, Reader, State


class Reading(NamedTuple):
    # Text that has turned out to be no part of a call.
    freed: tuple[Piece, ...] = ()
    # The marks that the reader reached, any call that it closed, and the unread rest of the piece.
    marks: tuple[Mark, ...] = ()
    call: tuple[str, str] | None = None
    rest: tuple[Piece, ...] = ()
    # Whether the reader rejected `rest`, because no call can continue with it.
    refused: bool = False


class CallText:
    def __init__(self, reader: Reader, state: State, output: Output) -> None:
        self._reader, self.state = reader, state
        self._held, self._length = Held(output), 0
        self._first_symbols = reader.program.first_symbols

    @property
    def is_bound(self) -> bool:
        return self.state.mode is Mode.BOUND

    @property
    def is_begun(self) -> bool:
        """Whether the text is a call, or could be the start of one and is more than white space."""
        return self.is_bound or any(piece.text.strip() and self.is_markup(piece) for piece in self._held.pieces)

    @property
    def is_in_call(self) -> bool:
        """Whether a call has got as far as its name."""
        return self.is_bound and any(thread.name or thread.arguments for thread in self.state.threads)

    @property
    def visible(self) -> str:
        return self._held.visible

    def read(self, text: str, hidden: bool, early: bool = False) -> Reading:
        """Read up to the first mark that a segment has to act on."""
        reader, state, was_bound, used = self._reader, self.state, self.is_bound, 0
        if not (state.threads or hidden) and self._first_symbols.isdisjoint(text.encode()):
            return Reading((Piece(text, hidden, early),))
        marks: tuple[Mark, ...] = ()
        for part in [text] if hidden else text:
            special = reader.vocabulary.special_by_spelling.get(part) if hidden else None
            following = reader.advance(state, part.encode() if special is None else (FIRST_SPECIAL + special,))
            if following is None:
                return Reading(rest=(Piece(text[used:], hidden, early),), refused=True)
            state, used = following, used + len(part)
            if marks := tuple(mark for mark in state.marks if mark is not Mark.DECIDED):
                break
        self.state, self._length = state, self._length + used
        self._held.add(text[:used], hidden, early)
        freed = () if was_bound else self.take(self._length - state.held)
        if was_bound and {Mark.CLOSED, Mark.OVER}.intersection(marks):
            self.take()
        rest = (Piece(text[used:], hidden, early),) if text[used:] else ()
        return Reading(freed, marks, state.call if marks else None, rest)

    def read_end(self) -> tuple[str, str] | None:
        """Read the end of the model's turn. Returns the name and arguments of a call that this closes, if any."""
        if not self.is_bound or (ended := self._reader.step(self.state, END)) is None:
            return None
        self.state = ended
        self.take()
        return ended.call

    def bind(self) -> None:
        """Commit to the held text being a call: it can no longer turn out to be prose."""
        self.state = State(Mode.BOUND, self.state.threads)

    def take(self, count: int | None = None) -> tuple[Piece, ...]:
        """Remove and return the first `count` held characters, or all of them."""
        self._length = 0 if count is None else self._length - count
        return self._held.take(count)

    def cut_call(self) -> CutCall | None:
        """The held text as a `CutCall`, if it could still have become a call."""
        text, threads = "".join(piece.text for piece in self._held.pieces), self.state.threads
        if not (self.is_begun and text.strip(", \t\r\n") and any(thread.node.may_call for thread in threads)):
            return None
        name = next((thread.name for thread in threads if thread.name and thread.arguments), b"")
        return CutCall(name=name.decode() if name in self._reader.tools else "", text=text.lstrip(", \t\r\n"))

    def is_markup(self, piece: Piece) -> bool:
        reader = self._reader
        return not piece.hidden or reader.vocabulary.special_by_spelling.get(piece.text) in reader.program.specials

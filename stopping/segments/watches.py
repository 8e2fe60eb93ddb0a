"""Watches find the start of a tool call in the other segments. There is one class for each kind of segment.

A watch reads text before the segment's `add` does, vets a token before the segment does, and edits the mask after it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stopping.events import Constraint, Reason
from stopping.output import Output
from stopping.rules import Verdict
from stopping.rules.format import Formatted
from stopping.segments import Boundary, Event, Piece
from stopping.segments.calls import Calls
from stopping.segments.trace import Trace
from stopping.tools.patterns import Mark
from stopping.tools.reader import Mode, State

# Takes the fields of a `Piece`.
Add = Callable[..., Boundary | None]


class Watch:
    """The watch for prose. Text is passed to the segment only once it is known not to be part of a call."""

    def __init__(self, output: Output, calls: Calls, add: Add, mode: Mode = Mode.ANYWHERE) -> None:
        self._output, self._calls, self._add, self._text = output, calls, add, calls.watch(mode)

    @property
    def held_text(self) -> str:
        """The held text that would be released if the output ended here. White space after a call is dropped."""
        calls = self._calls
        is_after_call = calls.count and calls.offset == self._output.answer.length
        return "" if is_after_call or (calls.allowed and self._text.is_begun) else self._text.visible

    @property
    def holds_answer(self) -> bool:
        """Whether the text that the segment already has could still turn out to be a call."""
        return False

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        freed, marks, _, rest, _ = self._text.read(text, hidden, early)
        for index, piece in enumerate(freed):
            if boundary := self._add(*piece):
                return boundary._replace(rest=(*boundary.rest, *freed[index + 1 :], *self._text.take(), *rest))
        return Boundary(Event.CALLS_OPENED, rest) if Mark.OPENED in marks else None

    def finish(self, truncated: bool) -> None:
        """No more tokens will come."""
        if self.held_text or (self._text.is_begun and not (truncated and self._calls.allowed)):
            for piece in self._text.take():
                self._add(*piece)

    def constrain(self, constraint: Constraint) -> Constraint:
        return self._calls.narrow(constraint)

    def vet(self, token: int) -> Verdict | tuple[int, ...] | None:
        """Reject a token that breaks a call, since prose has no mask to prevent that. None defers to the segment."""
        calls = self._calls
        is_harmless = token in self._output.final_tokens or not (
            self._text.state.threads or calls.may_begin_call(token)
        )
        if is_harmless or calls.after(calls.here(), token):
            return None
        calls.refuse(token)
        return ()


class AfterCalls(Watch):
    """The watch after a call, when calls are the whole answer. Anything but another call ends the output.

    A mask is not used, because it could push a model that wanted to write prose into making another call.
    """

    def __init__(self, output: Output, calls: Calls) -> None:
        super().__init__(output, calls, lambda *_: None, Mode.AT_START)

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        if hidden and not self._text.is_markup(Piece(text, hidden)):
            # A stop string may spell it.
            self._output.answer.add(text, hidden)
        return super().add(text, hidden, early)

    def vet(self, token: int) -> Verdict | tuple[int, ...] | None:
        state = self._calls.after(self._calls.here(), token)
        if token not in self._output.final_tokens and state and state.mode is Mode.AT_START and not state.threads:
            return Verdict(Reason.TOOL_CALL)
        return super().vet(token)


class Beside(Watch):
    """The watch for a lead or a document, which a call could only replace. Both read the same text until then."""

    def __init__(self, output: Output, calls: Calls, add: Add, format: Formatted | None) -> None:
        super().__init__(output, calls, add, Mode.AT_START)
        self._format = format
        # With no format, all this may yet be read again as prose, where a call can begin anywhere.
        self._prose = calls.as_prose()

    @property
    def held_text(self) -> str:
        return ""

    @property
    def holds_answer(self) -> bool:
        return self._format is not None and bool(self._text.state.threads)

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        if not (hidden or self._format):
            self._prose = self._calls.as_prose(self._prose, text.encode())
        reading = self._text.read(text, hidden, early) if self._text.state.threads else None
        if reading and Mark.OPENED in reading.marks:
            return Boundary(Event.CALLS_OPENED, reading.rest)
        return self._add(text, hidden, early)

    def finish(self, truncated: bool) -> None:
        if truncated and self.holds_answer and self._text.is_begun:
            self._output.answer.cut(self._output.answer.sent)

    def constrain(self, constraint: Constraint) -> Constraint:
        if constraint.mask is not None and self.holds_answer and (state := self._calls.here()) and state.threads:
            bits = np.frombuffer(constraint.mask, np.uint8) | self._calls.opening_mask(state)
            constraint = constraint._replace(mask=bits.tobytes())
        return super().constrain(constraint)

    def vet(self, token: int) -> Verdict | tuple[int, ...] | None:
        calls, format, is_alive = self._calls, self._format, bool(self._text.state.threads)
        if token in self._output.final_tokens:
            return None
        if not format and not calls.may_be_prose(self._prose, token):
            calls.refuse(token)
            return ()
        if is_alive and calls.allowed and calls.goes_on(token):
            # Once a document has begun, its format must go on keeping the room to close it.
            return None if format and self._output.answer.length and format.allows(token) else ()
        return super().vet(token) if is_alive else None


class Rehearsal(Watch):
    """The watch for a trace, in which a call is only text and is not constrained.

    Some models forget to close the trace before they call. So whole calls at the end of the trace are held, and become
    real calls if the model then ends its turn.
    """

    def __init__(self, output: Output, calls: Calls, trace: Trace) -> None:
        super().__init__(output, calls, trace.add)
        self._trace, self._listens = trace, calls.allowed and not calls.is_due
        self._whole: list[tuple[str, str]] = []
        # How many of the trace's last characters are such calls, or the start of one.
        self._width = 0
        self._give_up()

    @property
    def held_text(self) -> str:
        return ""

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        if (boundary := self._add(text, hidden, early)) is None and self._listens:
            self._width += 0 if hidden else len(text)
            pieces: tuple[Piece, ...] = (Piece(text, hidden),)
            while pieces:
                freed, _, call, pieces, refused = self._text.read(*pieces[0])
                if refused:
                    self._give_up()
                if refused or any(piece.text for piece in freed):
                    rest = sum(len(piece.text) for piece in pieces if not piece.hidden)
                    self._whole, self._width = [], len(self._text.visible) + rest
                self._whole += [call] if call else []
        self._trace.held = 0 if boundary else self._width
        return boundary

    def end_turn(self) -> None:
        text = self._text
        if call := text.read_end():
            self._whole.append(call)
        if self._whole and not text.is_begun:
            self._trace.close_before(self._width)
            for call in self._whole:
                self._calls.add(*call)

    def finish(self, truncated: bool) -> None:
        self._trace.held = 0

    def vet(self, token: int) -> tuple[int, ...] | None:
        calls = self._calls
        if self._trace.is_followed_by_rules or not calls.may_begin_call(token):
            return None
        if calls.may_follow_trace(self._trace.beyond_end(token), bound=False):
            return None
        calls.refuse(token)
        return ()

    def _give_up(self) -> None:
        self._text.take()
        self._text.state, self._whole, self._width = State(Mode.ANYWHERE), [], 0

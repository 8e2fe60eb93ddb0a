"""The segment that holds tool calls, from the point where the text must be a call. It never forces a token."""

from __future__ import annotations

from collections.abc import Sequence

from stopping.errors import excerpt, invalid
from stopping.events import Constraint
from stopping.output import Output
from stopping.rules import Guide
from stopping.segments import Boundary, Event, Piece
from stopping.segments.calls import Calls
from stopping.tools.patterns import Mark
from stopping.tools.reader import Mode


class Section(Guide):
    def __init__(self, output: Output, calls: Calls) -> None:
        self._output, self._calls, self._text = output, calls, calls.text

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        """Raises `InvalidRequest` for text that `vet` would have refused."""
        pieces: tuple[Piece, ...] = (Piece(text, hidden, early),)
        while pieces and not self._calls.is_over:
            _, marks, call, pieces, refused = self._text.read(*pieces[0])
            if refused:
                raise invalid("tools", f": no call can go on with {excerpt(text)} here")
            if call:
                self._calls.add(*call)
            if Mark.TRACE_OPENED in marks:
                return Boundary(Event.TRACE_OPENED, pieces)
            if Mark.OVER in marks and not self._calls.is_over:
                return Boundary(Event.CALLS_CLOSED, pieces)
        return None

    def takes(self, token: int) -> bool:
        """Whether `token` is valid call text. If so, even an end or stop token ends nothing until the call closes."""
        return self._calls.after(self._calls.here(), token) is not None

    def constrain(self, constraint: Constraint) -> Constraint:
        state = self._calls.here() or self._text.state
        # Within min_tokens, a stop token that is part of the call stops nothing.
        banned = self._calls.still_banned(self._calls.here(), constraint.banned) if constraint.banned else ()
        return self._calls.narrow(constraint._replace(mask=self._calls.mask(state).tobytes(), banned=banned))

    def vet(self, token: int) -> tuple[int, ...]:
        calls = self._calls
        if not (self.takes(token) or (token in self._output.final_tokens and calls.may_end(calls.here()))):
            calls.refuse(token)
        return ()

    def look_ahead(self, guess: Sequence[int]) -> tuple[tuple[int, ...], list[bytes]]:
        """As much of `guess` as stays within a call, and the mask after each of those tokens."""
        calls, masks = self._calls, list[bytes]()
        state = calls.here()
        for token in guess:
            state = None if token in self._output.final_tokens else calls.after(state, token)
            # The draft stops before the call's close, or the engine could compute a token after the final call.
            if state is None or state.mode is not Mode.BOUND or not any(t.name for t in state.threads):
                break
            masks.append(calls.mask(state).tobytes())
        return tuple(guess[: len(masks)]), masks

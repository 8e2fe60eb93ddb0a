"""The reasoning trace: its text up to the close marker, and feeding that marker when the trace's budget is spent."""

from __future__ import annotations

from bisect import bisect_left
from itertools import islice

from stopping.events import Constraint
from stopping.output import Output
from stopping.rules import Guide
from stopping.rules.format import Formatted
from stopping.segments import Boundary, Event
from stopping.segments.markers import Markers
from stopping.text.detokenizer import Detokenizer
from stopping.text.matcher import Matcher
from stopping.text.transcript import Transcript


class Trace(Guide):
    """`following` is the format of the segment after the trace, which the way the trace ends must not break."""

    def __init__(
        self,
        output: Output,
        markers: Markers,
        detokenizer: Detokenizer,
        following: Formatted | None,
        budget: int | None,
    ) -> None:
        self._output, self.markers, self._vocabulary = output, markers, markers.vocabulary
        self._detokenizer, self._following, self._budget = detokenizer, following, budget
        self.transcript = Transcript()
        # Tokens that the close marker must leave. None: it is never forced for their sake.
        self.reserve: int | None = None
        # Whether the close marker was fed in place of the model's choice.
        self.cut = False
        self._matcher = Matcher(self.transcript, self._vocabulary, [markers.close])
        # The length of the trace before each of its tokens, and before the close marker once that has come.
        self._token_starts: list[int] = []
        self._end: int | None = None

    @property
    def token_count(self) -> int:
        """Half of a marker that the server is feeding is left out, as the whole of it will be."""
        if self._end is None and self.cut:
            return bisect_left(self._token_starts, self._matcher.held_from())
        return len(self._token_starts)

    def add(self, text: str, hidden: bool) -> Boundary | None:
        transcript = self.transcript
        if hidden and text in self.markers.close:
            # Half a character before the marker stays in the trace.
            transcript.add(self._detokenizer.flush())
        self._token_starts.append(transcript.length)
        transcript.add(text, hidden)
        if (match := self._matcher.scan(True)) is None:
            return None
        self._end = match.start
        del self._token_starts[bisect_left(self._token_starts, match.start) :]
        return Boundary(Event.TRACE_CLOSED, transcript.since(match.end))

    def release(self, final: bool) -> str:
        """The new text that cannot be part of the close marker. `final` says that no more tokens will come."""
        transcript = self.transcript
        if self._end is not None:
            return transcript.release(self._end)
        # Half of a marker that the server was feeding is not the model's text.
        return transcript.release(transcript.length if final and not self.cut else self._matcher.held_from())

    def force(self) -> tuple[int, ...]:
        output = self._output
        spent = self._budget is not None and len(self._token_starts) >= self._budget
        near = self.reserve is not None and output.left <= len(self.markers.close_tokens) + self.reserve
        last_moment = near and len(self.closing_tokens()) <= output.left
        if not (spent or last_moment or output.wrapping_up or output.answer_is_due):
            return ()
        self.cut = True
        return self.closing_tokens()

    def constrain(self, constraint: Constraint) -> Constraint:
        return constraint._replace(banned=tuple(self._output.final_tokens)) if self._following else constraint

    def vet(self, token: int) -> tuple[int, ...]:
        """A token that runs past the close marker was not chosen under the format's mask, so its rest is tried here."""
        if self._following and (rest := self._beyond_close(token)):
            part = self._vocabulary.plain_by_piece.get(rest)
            if part is None or self._vocabulary.texts[part] is None or not self._following.fits(part):
                return self.closing_tokens()
        return ()

    def closing_tokens(self) -> tuple[int, ...]:
        """The close marker, less those of its tokens that the model has just said itself."""
        tokens, marker = self._output.tokens, self.markers.close_tokens
        most = min(len(marker) - 1, len(self._token_starts))
        closing = marker[next((n for n in range(most, 0, -1) if tuple(tokens[-n:]) == marker[:n]), 0) :]
        # A marker that overlaps itself, as "##" does after "#", would end early and leave its rest in the answer.
        if spill := self._beyond_close(*closing):
            data = b"".join(self._vocabulary.pieces[token] for token in closing)
            return self._vocabulary.spell(data[: -len(spill)], self._output.final_tokens) or closing
        return closing

    def _beyond_close(self, *tokens: int) -> bytes:
        """What `tokens` would put in the next segment if they came now and closed the trace.

        In bytes, because the marker may have begun in half a character or in a special token.
        """
        close, tail = self.markers.close.encode(), b""
        for token in islice(reversed(self._output.tokens), len(self._token_starts)):
            tail = self._seen_by_close(token) + tail
            if len(tail) >= len(close):
                break
        tail = tail[max(0, len(tail) - len(close) + 1) :]
        return (tail + b"".join(map(self._seen_by_close, tokens))).partition(close)[2]

    def _seen_by_close(self, token: int) -> bytes:
        seen = self.markers.close_is_special or token not in self._vocabulary.special
        return self._vocabulary.pieces[token] if seen else b""

"""The reasoning trace: read its text up to the close marker, and force that marker when the trace must end."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice

from stopping.events import Constraint
from stopping.output import Output
from stopping.request import Reasoning
from stopping.rules import Guide
from stopping.segments import Boundary, Event, Piece
from stopping.segments.held import MARKUP
from stopping.segments.markers import Markers
from stopping.text.detokenizer import Detokenizer
from stopping.text.matcher import Matcher
from stopping.text.transcript import Transcript


class Trace(Guide):
    """All of an output's trace, which some models write as several messages.

    One token may finish the close marker and continue past it. If a format or a call must follow the trace,
    `admits_after` says whether that extra text is valid.
    """

    def __init__(
        self,
        output: Output,
        markers: Markers,
        detokenizer: Detokenizer,
        reasoning: Reasoning,
        admits_after: Callable[[bytes], bool] | None,
    ) -> None:
        self._output, self._markers, self._vocabulary = output, markers, markers.vocabulary
        self._detokenizer, self._budget, self._admits_after = detokenizer, reasoning.max_tokens, admits_after
        self.transcript = Transcript()
        # Whether `answer_reserve` guarantees an answer, and whether a trace has opened with no answer after it yet.
        self.owes_answer = bool(reasoning.answer_reserve)
        self.is_awaiting_answer = False
        # How many tokens must be left after the close marker. With None, the marker is never forced to keep room.
        self.reserve: int | None = None
        # Whether the close marker was forced.
        self.cut = False
        # Whether a tool call may come in place of the answer.
        self.may_call = False
        # How many of its last characters must not be released yet, since they could be calls.
        self.held = 0
        # End tokens that are part of the close marker, and so end only the trace.
        self.own_end_tokens = output.end_tokens.intersection(markers.end_tokens)
        self._matcher = Matcher(self.transcript, self._vocabulary, [markers.end])
        # The trace's length in characters before each token of the open message.
        self._token_starts: list[int] = []
        self._is_open, self._earlier_tokens, self._messages = False, 0, 0

    @property
    def token_count(self) -> int:
        """The trace's tokens so far. Those of a partly forced close marker are left out, as a whole marker's are."""
        if self._is_open and self.cut:
            return self._earlier_tokens + bisect_left(self._token_starts, self._matcher.held_from())
        return self._earlier_tokens + len(self._token_starts)

    @property
    def is_followed_by_rules(self) -> bool:
        return self._admits_after is not None

    def open(self) -> None:
        """Begin a message, on a new line if it is not the first."""
        self._is_open = self.is_awaiting_answer = True
        self._messages += 1
        self.transcript.start_line()
        self._matcher.restart(len(self.transcript.pieces))

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        transcript = self.transcript
        if hidden and text in self._markers.end:
            # Half a character before the marker stays in the trace.
            transcript.add(self._detokenizer.flush())
        self._token_starts.append(transcript.length)
        transcript.add(text, hidden)
        if (match := self._matcher.scan(True)) is None:
            return None
        rest = Piece(transcript.since(match.end))
        self._close_at(match.start)
        return Boundary(Event.TRACE_CLOSED, (rest,))

    def close_before(self, characters: int) -> None:
        """The last characters have turned out to be calls, so the trace ended before them."""
        self._close_at(self.transcript.length - characters)
        self.is_awaiting_answer = False

    def release(self, final: bool) -> str:
        """The new text that cannot be part of the close marker. `final` says that no more tokens will come."""
        transcript = self.transcript
        if not self._is_open:
            return transcript.release(transcript.length)
        end = min(self._matcher.held_from(), transcript.length - self.held)
        # At the end, a partial marker is released as text, unless it was being forced or can only be markup.
        if final and not (self.cut or self._ends_in_markup()):
            end = transcript.length
        return transcript.release(end)

    def takes(self, token: int) -> bool:
        """Whether this end token, which is not yet in the output, is the next of the close marker."""
        return token in self.own_end_tokens and self.closing_tokens()[0] == token

    def free_run(self) -> int:
        """How many tokens there can be before the budget or the reserve closes the trace."""
        left = run = self._output.left
        if self.reserve is not None and left >= len(self._markers.close_tokens):
            run = left - len(self._markers.close_tokens) - self.reserve
        return run if self._budget is None else min(run, int(self._budget) - self.token_count)

    def force(self) -> tuple[int, ...]:
        output = self._output
        spent = self._budget is not None and self._earlier_tokens + len(self._token_starts) >= self._budget
        near = self.reserve is not None and output.left <= len(self._markers.close_tokens) + self.reserve
        last_moment = near and len(self.closing_tokens()) <= output.left
        if not (spent or last_moment or output.wrapping_up or output.answer_is_due):
            return ()
        self.cut = True
        return self.closing_tokens()

    def constrain(self, constraint: Constraint) -> Constraint:
        output, own = self._output, self.own_end_tokens
        if self._admits_after:
            # With a reserve, end tokens stay allowed and `vet` closes the trace in their place. That is closer to the
            # model's intent than its second choice would be.
            barred = output.final_tokens - output.end_tokens if self.owes_answer else output.final_tokens
            constraint = constraint._replace(banned=tuple(barred.union(constraint.banned)))
        if own:
            banned = tuple(token for token in constraint.banned if token not in own)
            constraint = constraint._replace(banned=banned, bias=tuple(b for b in constraint.bias if b[0] not in own))
        return constraint

    def vet(self, token: int) -> tuple[int, ...]:
        """Force the close marker in place of an end token, or of a token that runs past it into invalid text.

        A token in the trace is not sampled under the format's mask, so any text after the marker is checked here.
        """
        if token in self._output.end_tokens and not self.takes(token):
            if not (self.owes_answer or self._admits_after):
                return ()
            self.cut = True
            return self.closing_tokens()
        if self._admits_after and (rest := self.beyond_end(token)) and not self._admits_after(rest):
            return self.closing_tokens()
        return ()

    def admits_after(self, said: bytes) -> bool:
        return self._admits_after is None or self._admits_after(said)

    def closing_tokens(self) -> tuple[int, ...]:
        """The tokens that close the trace, without any start of the marker that the model has just written."""
        tokens, marker = self._output.tokens, self._markers.end_tokens
        most = min(len(marker) - 1, len(self._token_starts))
        closing = marker[next((n for n in range(most, 0, -1) if tuple(tokens[-n:]) == marker[:n]), 0) :]
        # A marker that overlaps itself, as "##" does after "#", would end early and leave its rest in the answer.
        if spill := self.beyond_end(*closing):
            data = b"".join(self._vocabulary.pieces[token] for token in closing)
            closing = self._vocabulary.spell(data[: -len(spill)], self._output.final_tokens) or closing
        # Forcing the answer's header would rule out a tool call. So if calls are allowed, it is forced only when the
        # output must end, or when the model has gone straight back to its trace.
        is_stubborn = self._messages > 1 and not self._token_starts
        is_free = self.may_call and not (is_stubborn or self._output.wrapping_up or self._output.answer_is_due)
        return closing if is_free else closing + self._markers.header_tokens

    def _close_at(self, end: int) -> None:
        self.transcript.cut(end)
        self._earlier_tokens += bisect_left(self._token_starts, end)
        self._token_starts, self._is_open = [], False

    def _ends_in_markup(self) -> bool:
        marker = self._markers.end_tokens
        is_markup = marker[0] in self._vocabulary.special or MARKUP.fullmatch(self._vocabulary.texts[marker[0]] or "")
        return bool(self._markers.family.end and is_markup)

    def beyond_end(self, *tokens: int) -> bytes:
        """What `tokens` would put in the next segment if they came now and ended the trace.

        In bytes, because the marker may have begun in half a character or in a special token.
        """
        end, tail = self._markers.end.encode(), b""
        for token in islice(reversed(self._output.tokens), len(self._token_starts)):
            tail = self._seen_by_end(token) + tail
            if len(tail) >= len(end):
                break
        tail = tail[max(0, len(tail) - len(end) + 1) :]
        return (tail + b"".join(map(self._seen_by_end, tokens))).partition(end)[2]

    def _seen_by_end(self, token: int) -> bytes:
        seen = self._markers.end_is_special or token not in self._vocabulary.special
        return self._vocabulary.pieces[token] if seen else b""

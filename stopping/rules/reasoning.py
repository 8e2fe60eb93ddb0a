"""Keeping the trace apart from the answer, and closing it when its budget is spent.

    UNDECIDED --open marker--> THINKING --close marker--> ANSWERING
        `------------------anything else---------------------^

A prompt that ends in a marker starts past it. White space before the open marker is dropped with it.
"""

from __future__ import annotations

import enum
from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from stopping.errors import excerpt, invalid
from stopping.output import Output
from stopping.request import Reasoning
from stopping.rules import Guide
from stopping.text.detokenizer import Detokenizer, detokenizer_after
from stopping.text.matcher import Matcher
from stopping.text.vocabulary import Vocabulary

# Prompt tokens searched for a marker, besides one for each of its bytes.
TAIL = 64


class Phase(enum.Enum):
    UNDECIDED = enum.auto()
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class _Piece(NamedTuple):
    text: str
    hidden: bool
    within_min_tokens: bool


class Thinking(Guide):
    def __init__(
        self,
        output: Output,
        vocabulary: Vocabulary,
        detokenizer: Detokenizer,
        reasoning: Reasoning,
        prompt: Sequence[int],
        reserves: bool,
    ) -> None:
        self._output, self._vocabulary, self._detokenizer = output, vocabulary, detokenizer
        self.open, self.close = reasoning.open.lstrip(), reasoning.close
        self._budget = reasoning.max_tokens
        # Tokens that the close marker must leave. None: it is never forced for their sake.
        self.reserve = (reasoning.answer_reserve or None) if reserves else None
        self.close_tokens = spell_marker(vocabulary, self.close, output.final_tokens) or ()
        if not self.close_tokens:
            raise invalid("reasoning.close", f" is {excerpt(self.close)}, which this model's tokens cannot spell")
        self._matcher = Matcher(output.trace, vocabulary, [self.close])
        self._open_is_spelled = bool(vocabulary.special_spelling.search(self.open))
        self._close_is_spelled = bool(vocabulary.special_spelling.search(self.close))
        # While undecided: the pieces so far, and their text less leading white space.
        self._waiting: list[_Piece] = []
        self._lead = ""
        # The length of the trace before each of its tokens.
        self._token_starts: list[int] = []
        self._trace_end: int | None = None
        self.phase = self._phase_after(prompt)

    @property
    def token_count(self) -> int:
        """Half of a marker that the server is feeding is left out, as the whole of it will be."""
        if self.phase is Phase.THINKING and self._output.reasoning_cut:
            return bisect_left(self._token_starts, self._matcher.held_from())
        return len(self._token_starts)

    @property
    def waiting_text(self) -> str:
        return "".join(piece.text for piece in self._waiting if not piece.hidden)

    def route(self, text: str, hidden: bool) -> None:
        """Put one token's text in the trace or the answer."""
        if self.phase is Phase.ANSWERING:
            self._output.answer.add(text, hidden)
        elif self.phase is Phase.THINKING:
            self._think(text, hidden)
        else:
            self._decide(text, hidden)

    def add_last(self, text: str) -> None:
        """Add text that comes after the end, and so completes no marker."""
        (self._output.trace if self.phase is Phase.THINKING else self._output.answer).add(text)

    def decline(self) -> None:
        """Settle that the reasoning will not open."""
        if self.phase is Phase.UNDECIDED:
            self.phase = Phase.ANSWERING
            output = self._output
            for piece in self._waiting:
                output.answer.add(piece.text, piece.hidden)
                if piece.within_min_tokens:
                    output.unstoppable_pieces = len(output.answer.pieces)
            self._waiting = []

    def release(self, final: bool) -> str:
        trace = self._output.trace
        if self._trace_end is not None:
            return trace.release(self._trace_end)
        # Half of a marker that the server was feeding is not the model's text.
        return trace.release(trace.length if final and not self._output.reasoning_cut else self._matcher.held_from())

    def force(self) -> tuple[int, ...]:
        if self.phase is not Phase.THINKING:
            return ()
        output = self._output
        spent = self._budget is not None and len(self._token_starts) >= self._budget
        near = self.reserve is not None and output.left <= len(self.close_tokens) + self.reserve
        last_moment = near and len(self.closing_tokens()) <= output.left
        if not (spent or last_moment or output.wrapping_up):
            return ()
        output.reasoning_cut = True
        return self.closing_tokens()

    def closing_tokens(self) -> tuple[int, ...]:
        """The close marker, less those of its tokens that the model has just said itself."""
        tokens, marker = self._output.tokens, self.close_tokens
        most = min(len(marker) - 1, len(self._token_starts))
        closing = marker[next((n for n in range(most, 0, -1) if tuple(tokens[-n:]) == marker[:n]), 0) :]
        # A marker that overlaps itself, as "##" does after "#", would end early and leave its rest in the answer.
        if spill := self.beyond_close(*closing):
            data = b"".join(self._vocabulary.pieces[token] for token in closing)
            return self._vocabulary.spell(data[: -len(spill)], self._output.final_tokens) or closing
        return closing

    def beyond_close(self, *tokens: int) -> bytes:
        """What `tokens` would put in the answer if they came now and closed the reasoning.

        In bytes, because the marker may have begun in half a character or in a special token.
        """
        close, tail = self.close.encode(), b""
        for token in islice(reversed(self._output.tokens), len(self._token_starts)):
            tail = self._seen_by_close(token) + tail
            if len(tail) >= len(close):
                break
        tail = tail[max(0, len(tail) - len(close) + 1) :]
        return (tail + b"".join(map(self._seen_by_close, tokens))).partition(close)[2]

    def _seen_by_close(self, token: int) -> bytes:
        return (
            self._vocabulary.pieces[token] if self._close_is_spelled or token not in self._vocabulary.special else b""
        )

    def _decide(self, text: str, hidden: bool) -> None:
        lead = (self._lead + text).lstrip()
        piece = _Piece(text, hidden, len(self._output.tokens) <= self._output.min_tokens)
        if hidden and not (self._open_is_spelled and (lead.startswith(self.open) or self.open.startswith(lead))):
            if self._waiting:
                self._waiting.append(piece)
            else:
                self._output.answer.add(text, hidden)
        elif lead.startswith(self.open):
            self.phase, self._waiting = Phase.THINKING, []
            if rest := lead[len(self.open) :]:
                self._think(rest, hidden)
        else:
            self._waiting.append(piece)
            self._lead = lead
            if not self.open.startswith(lead):
                self.decline()

    def _think(self, text: str, hidden: bool) -> None:
        trace = self._output.trace
        if hidden and text in self.close:
            trace.add(self._detokenizer.flush())
        self._token_starts.append(trace.length)
        trace.add(text, hidden)
        if match := self._matcher.scan(True):
            self.phase, self._trace_end = Phase.ANSWERING, match.start
            del self._token_starts[bisect_left(self._token_starts, match.start) :]
            self._output.answer.add(trace.since(match.end))

    def _phase_after(self, prompt: Sequence[int]) -> Phase:
        vocabulary = self._vocabulary
        tail = prompt[-(TAIL + len((self.open + self.close).encode())) :]
        reader = detokenizer_after(vocabulary, ())
        text = "".join(
            vocabulary.pieces[t].decode() if t in vocabulary.special else reader.push(t) for t in tail
        ).rstrip()
        ends = [
            (len(marker.strip()), phase)
            for marker, phase in ((self.open, Phase.THINKING), (self.close, Phase.ANSWERING))
            if text.endswith(marker.strip())
        ]
        return max(ends, key=lambda end: end[0])[1] if ends else Phase.UNDECIDED


def spell_marker(vocabulary: Vocabulary, marker: str, without: frozenset[int]) -> tuple[int, ...] | None:
    """Tokens for exactly `marker`. A tokenizer's own encoding will not do: it may put a space in front."""
    tokens: list[int] = []
    spelling = vocabulary.special_spelling
    for plain, special in zip(spelling.split(marker), [*spelling.findall(marker), None], strict=True):
        spelled = vocabulary.spell(plain.encode(), without)
        # A stop token in the marker is the caller's wish to end there, and the marker must still be the real one.
        if (whole := vocabulary.plain_by_piece.get(plain.encode())) is not None:
            spelled = (whole,)
        if spelled is None:
            return None
        tokens += spelled if special is None else [*spelled, vocabulary.special_by_spelling[special]]
    return tuple(tokens)

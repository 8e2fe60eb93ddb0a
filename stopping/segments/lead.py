"""The *lead*: text before a trace or an answer, held while it could still be white space followed by a header.

Every output with reasoning markers begins with a lead. In a family that writes messages, a lead also follows each one.
"""

from __future__ import annotations

from stopping.events import Constraint
from stopping.output import Output
from stopping.rules import Guide, Verdict
from stopping.rules.format import allowing
from stopping.segments import Boundary, Event, Piece
from stopping.segments.gap import Gap
from stopping.segments.headers import Headers, Reading
from stopping.segments.held import Held
from stopping.segments.markers import Markers
from stopping.segments.trace import Trace
from stopping.text.detokenizer import Detokenizer


class Lead(Guide):
    """Reads a lead until a header is complete or ruled out.

    The lead may turn out to be the start of the answer. So until a header has begun, any format constrains it, through
    `gap`. `due` means that the model always writes a header here, so ambiguous text is taken as a header.
    """

    def __init__(
        self,
        output: Output,
        markers: Markers,
        detokenizer: Detokenizer,
        headers: Headers,
        due: bool,
        trace: Trace,
        gap: Gap | None,
    ) -> None:
        self._output, self._markers, self._detokenizer = output, markers, detokenizer
        self.headers, self._due, self._trace, self._gap = headers, due, trace, gap
        self._held = Held(output)
        # The text so far: the white space that a format is skipping, and the text after any leading white space.
        self.space, self._text = b"", ""
        # The bytes of an incomplete character after that text. Only a format needs them.
        self._pending = b""

    @property
    def said(self) -> bytes:
        """The bytes of the possible header so far."""
        return self._text.encode() + self._pending

    @property
    def held_text(self) -> str:
        return "" if self._is_scrap(cut=True) else self._held.visible

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        gap, is_first = self._gap, not self.said
        said = (self._text + text).lstrip(" \t\n\r\v\f" if gap else None)
        if hidden and not (self.headers.is_special and self.headers.read(said.encode())):
            # A special token that is no part of a header decides nothing, but keeps its place among the pieces.
            if self._held.pieces:
                self._held.add(text, hidden, early)
            else:
                self._output.answer.add(text, hidden)
            return None
        self._held.add(text, hidden, early)
        if gap and is_first:
            self.space += text.removesuffix(said).encode()
        self._text, self._pending = said, self._detokenizer.pending if gap else b""
        reading = self.headers.read(self.said)
        if reading and not reading.missing:
            return self._open(reading, hidden)
        if reading and gap and is_first:
            stays = self._begins(self.space + self.said, hidden) if self.said else self._waits(self._output.left)
            reading = reading if stays else None
        return None if reading else self.give_up()

    def give_up(self) -> Boundary:
        """Rule out a header. The held text goes to the answer, except for the family's `turn` marker."""
        turn = self.headers.turn
        if turn and self._text.startswith(turn):
            spelled = "".join(piece.text for piece in self._held.pieces)
            self._held.take(spelled.find(turn) + len(turn))
        return Boundary(Event.HEADER_RULED_OUT, self._held.take())

    def finish(self, cut: bool) -> Boundary | None:
        """No more tokens will come. `cut` says that the model did not end the output itself."""
        return None if self._is_scrap(cut) else self.give_up()

    def tokens_to_answer(self, said: bytes) -> int | None:
        """The fewest tokens between `said` and the answer, or None if it leads to no header."""
        reading, tokens = self.headers.read(said), self.headers.finishing_tokens(said)
        if reading is None or tokens is None:
            return None
        return len(tokens) + (0 if reading.answers else len(self._markers.close_tokens))

    def tokens_in_progress(self) -> int | None:
        """`tokens_to_answer` for a header that the model has begun or that is being forced, if there is one."""
        forced = self._output.forced
        said = (self.said + b"".join(self._markers.vocabulary.pieces[token] for token in forced)).lstrip()
        return len(forced) + needed if said and (needed := self.tokens_to_answer(said)) is not None else None

    def has_room(self) -> bool:
        """Whether a header could still come and leave the format its room."""
        needed = self.tokens_to_answer(b"")
        return self._gap is not None and needed is not None and self._gap.has_room(self._output.left - needed)

    def is_crowded_out(self) -> bool:
        """Whether white space has used up the room for a header. A replay has no budget, so it cannot know this."""
        return bool(self.space) and not (self.said or self._output.wrapping_up or self._waits(self._output.left))

    def admits(self, said: bytes, hidden: bool = False) -> bool:
        """Whether the next token may bring the lead to `said`, given the format and the room that it needs."""
        gap, left, text = self._gap, self._output.left - 1, said.lstrip()
        if gap is None:
            return True
        if not text and self._waits(left, said):
            return True
        reading = self.headers.read(text) if text else None
        if reading is None or not (self.said or self._begins(said, hidden)):
            return not self.said and gap.admits(said, left) and not (self.headers and gap.passes(said, left))
        if not reading.missing and reading.answers:
            return gap.admits(reading.rest, left)
        if not reading.missing and self._markers.end.encode() in reading.rest:
            return self._trace.admits_after(reading.rest.partition(self._markers.end.encode())[2])
        needed = self.tokens_to_answer(text)
        return needed is not None and gap.has_room(left - needed)

    def check(self) -> Verdict | None:
        """The format's verdict. A format that accepts the empty text is not complete in the middle of a header."""
        return self._gap.format.check() if self._gap and self._may_be_answer() else None

    def force(self) -> tuple[int, ...]:
        if not (self._gap and self._output.wrapping_up):
            return ()
        return self._header_to_feed(self._due) or self._gap.format.force()

    def constrain(self, constraint: Constraint) -> Constraint:
        output, gap, vocabulary = self._output, self._gap, self._markers.vocabulary
        if gap is None:
            return constraint
        if self.said:
            return constraint._replace(banned=tuple(output.final_tokens))
        constraint = gap.constrain(constraint, self.space, output.left - 1 - (self.tokens_to_answer(b"") or 0))
        if not self._may_be_answer():
            constraint = constraint._replace(banned=tuple(output.final_tokens))
        firsts = (token for token in self.headers.first_tokens() if token not in output.final_tokens)
        space, special = self.space, vocabulary.special
        return allowing(constraint, [t for t in firsts if self.admits(space + vocabulary.pieces[t], t in special)])

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        vocabulary, gap = self._markers.vocabulary, self._gap
        if gap is None:
            return self._vet_for_reserve(token)
        if token in self._output.final_tokens:
            return ()
        said, hidden = self.space + self.said + vocabulary.pieces[token], token in vocabulary.special
        is_header = bool(self.said or (said.strip() and self._begins(said, hidden)))
        if self.admits(said, hidden):
            # If the token can only begin a header, force the rest of that header after it.
            rest = self.headers.finishing_tokens(said.lstrip()) if is_header and not self._due else None
            return (token, *rest) if rest else ()
        if header := self._header_to_feed(is_header or self._due):
            self._note_refusal(said.lstrip())
            return header
        return gap.vet(token, self.space, self._output.left - 1)

    def amend(self, verdict: Verdict) -> Verdict:
        """An output that ends in half a header has not landed, even if the empty text satisfies its format."""
        return self._gap.format.amend(verdict) if self._gap and self._may_be_answer() else verdict

    def _vet_for_reserve(self, token: int) -> tuple[int, ...]:
        """Under `answer_reserve`, force a header if the model would end with no answer, or open a trace too late."""
        output, trace, said = self._output, self._trace, self.said
        if not (self._due and trace.owes_answer):
            return ()
        if token in output.end_tokens:
            refused = trace.is_awaiting_answer
        else:
            after = (said + self._markers.vocabulary.pieces[token]).lstrip()
            reading, needed = self.headers.read(after), self.tokens_to_answer(after) or 0
            refused = bool(reading and not reading.answers and trace.reserve and output.left <= needed + trace.reserve)
        reading = self.headers.read(said)
        if refused and reading and (reading.answers or token in output.end_tokens):
            trace.cut = True
            return self.headers.finishing_tokens(said) or ()
        return ()

    def _header_to_feed(self, wanted: bool) -> tuple[int, ...] | None:
        """Tokens to force: the rest of a partial header, or a whole header if one is `wanted` and there is room."""
        return self.headers.finishing_tokens(self.said) if self.said or (wanted and self.has_room()) else None

    def _note_refusal(self, said: bytes) -> None:
        """Set `reasoning_cut` if the answer's header is being forced where the model began a trace's header."""
        reading, instead = self.headers.read(said), self.headers.read(self.said)
        if reading and instead and instead.answers > reading.answers:
            self._trace.cut = True

    def _open(self, reading: Reading, hidden: bool) -> Boundary:
        if self._gap:
            self._gap.passed += len(self.space)
        # Any half character at its end is still in the detokenizer.
        rest = Piece(reading.rest.decode(errors="ignore"), hidden)
        return Boundary(Event.ANSWER_OPENED if reading.answers else Event.TRACE_OPENED, (rest,))

    def _begins(self, said: bytes, hidden: bool) -> bool:
        """Whether the first text under a format is taken for a header, and not for the document."""
        if (reading := self.headers.read(said.lstrip())) is None:
            return False
        if not reading.missing or hidden:
            return True
        in_doubt = not self._due and self._gap is not None and self._gap.accepts(said)
        return self.headers.may_be_plain(said.lstrip()) and not in_doubt

    def _waits(self, left: int, space: bytes | None = None) -> bool:
        """Whether the white space may still be held, leaving room for both a header and the document."""
        space = self.space if space is None else space
        return self._gap is not None and self._gap.passes(space, left - (self.tokens_to_answer(b"") or 0))

    def _may_be_answer(self) -> bool:
        return not (self.said or self._trace.is_awaiting_answer)

    def _is_scrap(self, cut: bool) -> bool:
        """Whether the held text is certainly a partial header, which is never shown."""
        if self._gap:
            return bool(self.said) or self._trace.is_awaiting_answer
        family = self._markers.family
        is_owed = self._due and bool(family.turn or self._trace.is_awaiting_answer)
        return bool(family.headers and self._held.is_markup) or (is_owed and (cut or not self._text))

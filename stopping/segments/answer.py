"""The answer segment after reasoning markers: its leading white space, and the footer that may close it."""

from __future__ import annotations

from stopping.events import Constraint
from stopping.output import Output
from stopping.rules import Guide, Verdict
from stopping.rules.format import allowing
from stopping.segments import Boundary, Event
from stopping.segments.gap import Gap
from stopping.segments.held import MARKUP, Held
from stopping.segments.markers import Markers
from stopping.text.detokenizer import Detokenizer


class FreeAnswer(Guide):
    """An answer with no format. `after_marker` says that a trace or a header came before it."""

    def __init__(self, output: Output, footer: str, after_marker: bool) -> None:
        self._output, self._transcript, self._footer = output, output.answer, footer
        # Whether only white space has come since that marker.
        self._opening = after_marker
        self._held = Held(output)

    @property
    def held_text(self) -> str:
        return "" if self._held.is_markup else self._held.visible

    def add(self, text: str, hidden: bool, early: bool = False) -> Boundary | None:
        footer, held = self._footer, self._held
        if not footer or not (held.pieces or footer[0] in text):
            self._show(text, hidden, early)
            return None
        held.add(text, hidden, early)
        said = "".join(piece.text for piece in held.pieces)
        before, found, _ = said.partition(footer)
        safe = len(before) if found else next(n for n in range(len(said) + 1) if footer.startswith(said[n:]))
        for piece in held.take(safe):
            self._show(*piece)
        if not found:
            return None
        # A stop string may spell a special token, so the footer's special tokens stay in the transcript.
        for piece in held.take(len(footer)):
            if piece.hidden:
                self._show(*piece)
        return Boundary(Event.ANSWER_CLOSED, held.take())

    def finish(self) -> None:
        """At the output's end, release text held as a possible footer, unless it is certainly part of one."""
        if not self._held.is_markup:
            for piece in self._held.take():
                self._show(*piece)

    def _show(self, text: str, hidden: bool, early: bool) -> None:
        transcript = self._transcript
        if self._opening and not hidden:
            rest = text.lstrip()
            transcript.add_unmatched(text.removesuffix(rest))
            text, self._opening = rest, not rest
        transcript.add(text, hidden)
        if early:
            self._output.unstoppable_pieces = len(transcript.pieces)


class FormattedAnswer(Guide):
    """An answer under a format. With `has_gap`, white space before the document is skipped."""

    def __init__(
        self, output: Output, markers: Markers, detokenizer: Detokenizer, gap: Gap, footer: str, has_gap: bool
    ) -> None:
        self._output, self._vocabulary, self._detokenizer = output, markers.vocabulary, detokenizer
        self._gap, self._format = gap, gap.format
        # The white space before the document, or None once the document has begun.
        self._before: str | None = "" if has_gap else None
        first = (markers.spell(footer.encode()) or ())[:1]
        starts = (self._vocabulary.plain_by_piece.get(footer[:n].encode()) for n in range(1, len(footer) + 1))
        is_plain = not markers.is_special(footer)
        self._footer_starts = {*first, *(t for t in starts if t is not None and is_plain)} - output.final_tokens

    @property
    def space(self) -> bytes:
        """The white space that is held until the document's first text comes."""
        return (self._before or "").encode()

    def add(self, text: str, hidden: bool, early: bool = False) -> None:
        if self._before is None:
            self._output.answer.add(text, hidden)
        elif not hidden:
            self._before += text

    def push(self, token: int) -> None:
        """Give the format what `token` has added. Raises `InvalidRequest` if that is not allowed."""
        if self._before is None:
            self._format.push(token)
            return
        gap, said = self._gap, self.space + self._detokenizer.pending
        # White space never raises, even if it was sampled before a steer took away the room for it.
        if gap.passes(said, self._output.left) or (said.isspace() and not gap.accepts(said)):
            return
        self._output.answer.add(self._before[gap.enter(said, token) :])
        self._before = None

    def takes(self, token: int) -> bool:
        """Whether `push` would take `token`, whose text has been added."""
        if self._before is None:
            return self._format.allows(token)
        return token not in self._vocabulary.special and self._gap.accepts(self.space + self._detokenizer.pending)

    def look_ahead(self, most: int) -> tuple[tuple[int, ...], list[bytes]]:
        return self._format.look_ahead(most) if self._before is None else ((), [])

    def check(self) -> Verdict | None:
        return self._format.check()

    def force(self) -> tuple[int, ...]:
        return self._format.force()

    def constrain(self, constraint: Constraint) -> Constraint:
        if self._before is None:
            constraint = self._format.constrain(constraint)
        else:
            constraint = self._gap.constrain(constraint, self.space, self._output.left - 1)
        return allowing(constraint, self._footer_starts) if self._may_close() else constraint

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        """Replace the start of a footer with an end token. A model that writes footers would never choose one here."""
        if token in self._footer_starts and self._may_close() and self._is_no_text(token):
            return (min(self._output.end_tokens),)
        if self._before is None:
            return self._format.vet(token)
        return self._gap.vet(token, self.space, self._output.left - 1)

    def amend(self, verdict: Verdict) -> Verdict:
        return self._format.amend(verdict)

    def _is_no_text(self, token: int) -> bool:
        return not self._format.allows(token) or bool(MARKUP.fullmatch(self._vocabulary.texts[token] or ""))

    def _may_close(self) -> bool:
        output = self._output
        may_end = self._footer_starts and output.end_tokens and len(output.tokens) >= output.min_tokens
        return bool(may_end) and self._format.document.may_end

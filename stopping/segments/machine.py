"""The state machine that divides an output into segments. Only `Segments._cross` changes the phase, by `TRANSITIONS`.

    TRACE <--TRACE_OPENED-- LEAD --ANSWER_OPENED, or HEADER_RULED_OUT--> ANSWER
      `----TRACE_CLOSED-----^  ^-------------ANSWER_CLOSED-----------------'

1. An output begins in LEAD. A marker at the prompt's end is an event like any other, so the output starts past it.
2. Each token's text goes to the present segment, which reports a `Boundary` when it has ended. Markers are matched as
   text: one may span tokens, and one token may cross several boundaries.
3. A header is ruled out when none may come, when the lead can no longer become one, when its first text begins the
   answer's document, when a format leaves no room for one, and when the output ends. In most families none may come
   after the trace, and nothing closes the answer.
4. Only the present segment has a say in the next token. A format belongs to one segment, and is given only its text.
5. A format says how many tokens it needs to close. The machine makes the segments before it leave that many.
6. Stops read `Output.answer`, so they apply to no segment that has a transcript of its own.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stopping.errors import Field, invalid
from stopping.events import Constraint, Progress, Reason, Snapshot
from stopping.formats import CompiledFormat
from stopping.output import Output
from stopping.request import Model, Rules
from stopping.rules import Guide, Verdict
from stopping.rules.format import Formatted
from stopping.segments import Boundary, Event
from stopping.segments.answer import FormattedAnswer, FreeAnswer
from stopping.segments.lead import Lead
from stopping.segments.maker import SegmentMaker
from stopping.text.detokenizer import detokenizer_after
from stopping.text.transcript import Transcript

# Makes a `Progress` twice as fast as calling the class, which is a tenth of a token's whole cost.
_new_tuple = tuple.__new__


class Phase(enum.Enum):
    LEAD = enum.auto()
    TRACE = enum.auto()
    ANSWER = enum.auto()


TRANSITIONS = {
    (Phase.LEAD, Event.TRACE_OPENED): Phase.TRACE,
    (Phase.LEAD, Event.TRACE_CLOSED): Phase.LEAD,  # The prompt ends in the end of a trace.
    (Phase.LEAD, Event.ANSWER_OPENED): Phase.ANSWER,
    (Phase.LEAD, Event.HEADER_RULED_OUT): Phase.ANSWER,
    (Phase.TRACE, Event.TRACE_CLOSED): Phase.LEAD,
    (Phase.ANSWER, Event.ANSWER_CLOSED): Phase.LEAD,
}


@dataclass(slots=True)
class _Segment:
    """What the machine works with in one phase."""

    # Takes the fields of a `Piece`.
    add: Callable[..., Boundary | None]
    transcript: Transcript
    guide: Guide
    # Is told of each token that ends in the segment, and drafts the next.
    format: Formatted | FormattedAnswer | None = None


class Segments(Guide):
    """One output's segments. It adds each token to `output`, and as a `Guide` it speaks for the present segment.

    Before the first new token, `replay` the snapshot if there is one, and then call `keep_room`.
    Without `reads_layout`, a known pair of markers is read as any other pair is.
    Raises `InvalidRequest` for markers or a format that this model's tokens cannot serve.
    """

    def __init__(
        self,
        output: Output,
        model: Model,
        rules: Rules,
        prompt: Sequence[int],
        compiled: CompiledFormat | None,
        reads_layout: bool = True,
    ) -> None:
        self._output, self._vocabulary = output, model.vocabulary
        self._detokenizer = detokenizer = detokenizer_after(model.vocabulary, prompt)
        self._format = format = Formatted(output, model, compiled, not rules.resumable) if compiled else None
        # Whether any segment has a format, and whether any has a say in the next token.
        self.has_format, self.guides = bool(format), bool(format or rules.reasoning)
        self._maker = maker = rules.reasoning and SegmentMaker(
            output, model, rules, rules.reasoning, detokenizer, format, reads_layout
        )
        self._trace = maker.trace if maker else None
        # What the parts before a resume reported.
        self._cut_earlier, self._earlier_trace_tokens = False, 0
        self._ended_by_token = False
        # Whether the bias on the end tokens differs between the trace and the answer.
        self._bias_varies = bool(rules.eos_bias and maker and maker.trace.own_end_tokens)
        # A trace that closes for lack of time cannot spare the step that running ahead would lose.
        self._closes_on_time = bool(rules.land_on_time and maker and maker.trace.owes_answer)
        # The present phase. Others only read it.
        self.phase = Phase.LEAD if maker else Phase.ANSWER
        if not maker:
            self._present = _Segment(output.answer.add, output.answer, format or Guide(), format)
            return
        lead, event = maker.begin(prompt)
        self._present = _Segment(lead.add, output.answer, lead)
        if event:
            self._cross(Boundary(event))

    @property
    def steady(self) -> bool:
        """Whether the present constraint will hold in every segment that is to come."""
        return not (self.has_format or (self._bias_varies and self.phase is not Phase.ANSWER))

    def free_run(self) -> int:
        """How many tokens can follow under the present constraint, if nothing ends the segment first.

        Whoever runs ahead in a trace must be ready to take a token back, since it may close after any.
        """
        output = self._output
        if output.forced:
            return 1
        if self._trace and self.phase is Phase.TRACE and not (self._bias_varies or self._closes_on_time):
            return max(1, self._trace.free_run())
        return output.left if self.steady and self.phase is Phase.ANSWER else 1

    def keep_room(self) -> None:
        """Set aside the tokens that the format needs to close. Raises `InvalidRequest` if there are too few."""
        output, format, maker, guide = self._output, self._format, self._maker, self._present.guide
        if not format or (needed := format.room_to_close()) is None:
            return
        if maker and self.phase is not Phase.ANSWER:
            maker.keep_room(needed)
            if isinstance(guide, Lead) and not (output.tokens or output.forced or guide.has_room()):
                self._bar_headers()
        if (needed := self.room_to_close()) > output.left:
            raise invalid(
                format.field,
                f" needs {needed} tokens to close but the token limit is {output.left}: raise ",
                Field("stopping.max_tokens"),
                ", shorten the prompt, or switch landing off (format.no_landing)",
            )

    def room_to_close(self) -> int:
        """How many tokens close the format from here, with a trace or header that is open before it, or 0."""
        if not self._format or (needed := self._format.room_to_close()) is None:
            return 0
        if isinstance(guide := self._present.guide, Lead):
            return needed + (guide.tokens_in_progress() or 0)
        return needed + (len(self._trace.closing_tokens()) if self._trace and self.phase is Phase.TRACE else 0)

    def take(self, token: int) -> Verdict | None:
        """Add a token. An end or stop token gives a verdict, and one that a format bars raises `InvalidRequest`."""
        output, vocabulary = self._output, self._vocabulary
        if token in output.final_tokens and not (
            self._trace and self.phase is Phase.TRACE and self._trace.takes(token)
        ):
            output.tokens.append(token)
            self._ended_by_token = True
            return Verdict(Reason.EOS if token in output.end_tokens else Reason.STOP_TOKEN, matched_token_id=token)
        output.tokens.append(token)
        if token in vocabulary.special:
            boundary = self._present.add(vocabulary.pieces[token].decode(), True)
        else:
            boundary = self._present.add(self._detokenizer.push(token), False)
        if boundary:
            self._cross(boundary)
        if format := self._present.format:
            format.push(token)
        return None

    def stop_waiting(self) -> None:
        """Rule out a marker that has not come yet. Text that was held for it joins the answer."""
        lead = self._present.guide
        if isinstance(lead, Lead) and (boundary := lead.finish(cut=not self._ended_by_token)):
            self._cross(boundary)
        if isinstance(answer := self._present.guide, FreeAnswer):
            answer.finish()

    def flush(self, shown: int | None) -> None:
        """Add the text of a stop token that is `shown`, and give up on half a character. Neither completes a marker."""
        text = "" if shown is None or shown in self._vocabulary.special else self._detokenizer.push(shown)
        self._present.transcript.add(text + self._detokenizer.flush())

    def check(self) -> Verdict | None:
        return self._present.guide.check()

    def force(self) -> tuple[int, ...]:
        return self._present.guide.force()

    def constrain(self, constraint: Constraint) -> Constraint:
        return self._present.guide.constrain(constraint)

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        return self._present.guide.vet(token)

    def amend(self, verdict: Verdict) -> Verdict:
        return self._present.guide.amend(verdict)

    def look_ahead(self, most: int) -> tuple[tuple[int, ...], list[bytes]]:
        """Up to `most` tokens that the present segment's format leaves little choice about, and the mask after each."""
        return self._present.format.look_ahead(most) if self._present.format else ((), [])

    def release(self, tokens: tuple[int, ...], answer_end: int, final: bool = False) -> Progress:
        """Each segment's new safe text, the answer's up to `answer_end`. `final` says that no more tokens will come."""
        reasoning_text = self._trace.release(final) if self._trace else ""
        return _new_tuple(Progress, (tokens, self._output.answer.release(answer_end), reasoning_text, None))

    def held_text(self) -> str:
        """The answer's text that has not been released, with any that is held for a marker."""
        answer, guide = self._output.answer, self._present.guide
        return answer.since(answer.sent) + (guide.held_text if isinstance(guide, Lead | FreeAnswer) else "")

    def finish_fields(self) -> dict[str, Any]:
        """The fields of `Finish` that describe the segments."""
        trace = self._trace
        return {
            "reasoning_tokens": max(0, trace.token_count - self._earlier_trace_tokens) if trace else 0,
            "reasoning_cut": trace.cut if trace else self._cut_earlier,
            "reasoning_open": bool(trace and trace.is_awaiting_answer),
        }

    def snapshot_fields(self) -> dict[str, Any]:
        """The fields of `Snapshot` that `replay` needs besides the tokens."""
        maker, guide = self._maker, self._present.guide
        waiting = guide.space if isinstance(guide, Lead | FormattedAnswer) else b""
        return {
            "answer_sent": self._output.answer.sent,
            "trace_sent": maker.trace.transcript.sent if maker else 0,
            "reasoning_cut": maker.trace.cut if maker else self._cut_earlier,
            "reasoning_barred": bool(maker and maker.barred),
            "passed_over": maker.gap.passed + len(waiting) if maker and maker.gap else 0,
            "has_layout": bool(maker and maker.has_layout),
        }

    def replay(self, snapshot: Snapshot, catch_up: Callable[[], object]) -> None:
        """Take a snapshot's tokens, calling `catch_up` after each. Raises `InvalidRequest` if it contradicts them."""
        gap = self._maker.gap if self._maker else None
        if snapshot.reasoning_barred:
            self._bar_headers()
        if gap:
            gap.replayed = snapshot.passed_over
        for token in snapshot.tokens:
            if self.take(token):
                raise invalid("resume_token", ": its output has already ended")
            catch_up()
        if gap:
            gap.replayed = None
        trace = self._trace.transcript if self._trace else Transcript()
        for transcript, sent in ((self._output.answer, snapshot.answer_sent), (trace, snapshot.trace_sent)):
            if not 0 <= sent <= transcript.length:
                raise invalid("resume_token", ": its text does not match its tokens")
            transcript.release(sent)
        self._cut_earlier = snapshot.reasoning_cut
        if self._trace:
            self._trace.cut = snapshot.reasoning_cut
            self._earlier_trace_tokens = self._trace.token_count

    def _bar_headers(self) -> None:
        """The format leaves no room for a header, so the output is all document and an open marker is plain text."""
        if self._maker and isinstance(lead := self._present.guide, Lead):
            self._maker.barred = True
            self._cross(lead.give_up())

    def _cross(self, boundary: Boundary) -> None:
        """A phase that comes again gets a new segment."""
        assert self._maker, "an output with no markers has one segment"
        maker, answer = self._maker, self._output.answer
        self.phase = TRANSITIONS[self.phase, boundary.event]
        maker.note(boundary.event)
        if self.phase is Phase.TRACE:
            self._present = _Segment(maker.trace.add, maker.trace.transcript, maker.trace)
        elif self.phase is Phase.ANSWER:
            made = maker.answer()
            self._present = _Segment(made.add, answer, made, made if isinstance(made, FormattedAnswer) else None)
        elif (lead := maker.later_lead()).headers:
            self._present = _Segment(lead.add, answer, lead)
        else:
            self._cross(Boundary(Event.HEADER_RULED_OUT))
        for piece in boundary.rest:
            if piece.text and (further := self._present.add(*piece)):
                self._cross(further)

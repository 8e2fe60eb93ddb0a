"""The state machine that divides an output into segments. Only `Segments._cross` changes the phase, by `TRANSITIONS`.

    LEAD --TRACE_OPENED--> TRACE --TRACE_CLOSED--> ANSWER
      `------TRACE_RULED_OUT, or TRACE_CLOSED--------^

1. An output begins in LEAD. A marker at the prompt's end is an event like any other, so the output starts past it.
2. Each token's text goes to the present segment, which reports a `Boundary` when it has ended. Markers are matched as
   text: one may span tokens, and one token may cross several boundaries.
3. A trace is ruled out when there are no markers, when the lead can no longer become the open marker, when the first
   token begins the answer's document, when a format leaves no room for a trace, and when the output ends.
4. Only the present segment has a say in the next token. A format belongs to one segment, and is given only its tokens.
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
from stopping.segments.lead import Lead
from stopping.segments.markers import Markers
from stopping.segments.trace import Trace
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
    (Phase.LEAD, Event.TRACE_RULED_OUT): Phase.ANSWER,
    (Phase.LEAD, Event.TRACE_CLOSED): Phase.ANSWER,  # The prompt ends in the close marker.
    (Phase.TRACE, Event.TRACE_CLOSED): Phase.ANSWER,
}


@dataclass(slots=True)
class _Segment:
    """What the machine works with in one phase."""

    # Takes one token's text, and whether that is a special token's spelling.
    add: Callable[[str, bool], Boundary | None]
    transcript: Transcript
    guide: Guide
    format: Formatted | None = None
    # Whether it is certain that no token in the segment will be masked, forced or replaced.
    steady: bool = False


class Segments(Guide):
    """One output's segments. It adds each token to `output`, and as a `Guide` it speaks for the present segment.

    Before the first new token, `replay` the snapshot if there is one, and then call `keep_room`.
    Raises `InvalidRequest` for markers or a format that this model's tokens cannot serve.
    """

    def __init__(
        self, output: Output, model: Model, rules: Rules, prompt: Sequence[int], compiled: CompiledFormat | None
    ) -> None:
        reasoning, lands = rules.reasoning, not rules.resumable
        self._output, self._vocabulary = output, model.vocabulary
        self._detokenizer = detokenizer_after(model.vocabulary, prompt)
        markers = Markers(reasoning, model.vocabulary, output.final_tokens) if reasoning else None
        self._format = format = Formatted(output, model, compiled, lands) if compiled else None
        # Whether any segment has a format, and whether any has a say in the next token.
        self.has_format, self.guides = bool(format), bool(format or markers)
        self._lead: Lead | None = None
        self._trace: Trace | None = None
        # Whether a format left no room for a trace, so that an open marker is plain text.
        self._barred = False
        # What the parts before a resume reported.
        self._cut_earlier, self._earlier_trace_tokens = False, 0
        # The present segment, and whether it is steady. Others only read these.
        self.phase, self.steady = Phase.LEAD, False
        if reasoning and markers:
            self._lead = Lead(output, markers, format)
            self._trace = trace = Trace(output, markers, self._detokenizer, format, reasoning.max_tokens)
            trace.reserve = (reasoning.answer_reserve or None) if lands else None
            self._present = self._open_segment()
        if event := markers.at_end_of(prompt) if markers else Event.TRACE_RULED_OUT:
            self._cross(Boundary(event))

    def keep_room(self) -> None:
        """Set aside the tokens that the format needs to close. Raises `InvalidRequest` if there are too few."""
        output, format, lead, trace = self._output, self._format, self._lead, self._trace
        if not format or (needed := format.room_to_close()) is None:
            return
        if lead and trace and self.phase is not Phase.ANSWER:
            if not output.final_tokens.isdisjoint(trace.markers.close_tokens):
                raise invalid("reasoning.close", " ends the generation, so the format could never be met")
            trace.reserve = max(trace.reserve or 0, needed)
            spare = output.left - needed - len(trace.markers.close_tokens)
            lead.openings = {first: way for first, way in lead.openings.items() if len(way) <= spare}
            if self.phase is Phase.TRACE:
                needed += len(trace.closing_tokens())
            elif output.forced:  # The rest of an open marker.
                needed += len(output.forced) + len(trace.closing_tokens())
            elif not lead.openings:
                self._bar_trace()
        if needed > output.left:
            raise invalid(
                format.field,
                f" needs {needed} tokens to close but the token limit is {output.left}: raise ",
                Field("stopping.max_tokens"),
                ", shorten the prompt, or set format.no_landing",
            )

    def room_to_close(self) -> int:
        """How many tokens close the format from here, with a trace that is open before it. 0 if none would."""
        if not self._format or (needed := self._format.room_to_close()) is None:
            return 0
        return needed + (len(self._trace.closing_tokens()) if self._trace and self.phase is Phase.TRACE else 0)

    def take(self, token: int) -> Verdict | None:
        """Add a token. An end or stop token gives a verdict, and one that a format bars raises `InvalidRequest`."""
        output, vocabulary = self._output, self._vocabulary
        output.tokens.append(token)
        if token in output.final_tokens:
            return Verdict(Reason.EOS if token in output.end_tokens else Reason.STOP_TOKEN, matched_token_id=token)
        if token in vocabulary.special:
            boundary = self._present.add(vocabulary.pieces[token].decode(), True)
        else:
            boundary = self._present.add(self._detokenizer.push(token), False)
        if boundary:
            self._cross(boundary)
        if format := self._present.format:
            parts: tuple[int, ...] = (token,)
            # Of a token that began in the trace, the format is given only what follows the marker, spelled anew.
            if boundary and boundary.event is Event.TRACE_CLOSED:
                parts = vocabulary.spell(boundary.rest.encode()) or ()
            for part in parts:
                format.push(part)
        return None

    def stop_waiting(self) -> None:
        """Rule out a marker that has not come yet. Text that was held for it joins the answer."""
        if self._lead and self.phase is Phase.LEAD:
            self._cross(self._lead.give_up())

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
        answer = self._output.answer
        return answer.since(answer.sent) + (self._lead.held_text if self._lead else "")

    def finish_fields(self) -> dict[str, Any]:
        """The fields of `Finish` that describe the segments."""
        return {
            "reasoning_tokens": max(0, self._trace.token_count - self._earlier_trace_tokens) if self._trace else 0,
            "reasoning_cut": self._trace.cut if self._trace else self._cut_earlier,
            "reasoning_open": self.phase is Phase.TRACE,
        }

    def snapshot_fields(self) -> dict[str, Any]:
        """The fields of `Snapshot` that `replay` needs besides the tokens."""
        return {
            "answer_sent": self._output.answer.sent,
            "trace_sent": self._trace.transcript.sent if self._trace else 0,
            "reasoning_cut": self._trace.cut if self._trace else self._cut_earlier,
            "reasoning_barred": self._barred,
        }

    def replay(self, snapshot: Snapshot, catch_up: Callable[[], object]) -> None:
        """Take a snapshot's tokens, calling `catch_up` after each. Raises `InvalidRequest` if it contradicts them."""
        if snapshot.reasoning_barred and self._lead:
            self._bar_trace()
        for token in snapshot.tokens:
            if self.take(token):
                raise invalid("resume_token", ": its output has already ended")
            catch_up()
        trace = self._trace.transcript if self._trace else Transcript()
        for transcript, sent in ((self._output.answer, snapshot.answer_sent), (trace, snapshot.trace_sent)):
            if not 0 <= sent <= transcript.length:
                raise invalid("resume_token", ": its text does not match its tokens")
            transcript.release(sent)
        self._cut_earlier = snapshot.reasoning_cut
        if self._trace:
            self._trace.cut = snapshot.reasoning_cut
            self._earlier_trace_tokens = self._trace.token_count

    def _bar_trace(self) -> None:
        self._barred = True
        self.stop_waiting()

    def _open_segment(self) -> _Segment:
        """The segment for the phase that has just begun. A phase that comes again gets a new one, with any format."""
        answer = self._output.answer
        if self.phase is Phase.LEAD and self._lead:
            return _Segment(self._lead.add, answer, self._lead)
        if self.phase is Phase.TRACE and self._trace:
            return _Segment(self._trace.add, self._trace.transcript, self._trace)
        return _Segment(answer.add, answer, self._format or Guide(), self._format, steady=not self.guides)

    def _cross(self, boundary: Boundary) -> None:
        self.phase = TRANSITIONS[self.phase, boundary.event]
        self._present = self._open_segment()
        self.steady = self._present.steady
        if boundary.rest and (further := self._present.add(boundary.rest, boundary.hidden)):
            self._cross(further)

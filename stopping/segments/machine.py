"""The state machine that divides an output into segments. Only `Segments._cross` changes the phase, by `TRANSITIONS`.

    TRACE <--TRACE_OPENED-- LEAD --ANSWER_OPENED, or HEADER_RULED_OUT--> ANSWER
      `----TRACE_CLOSED-----^  ^-------------ANSWER_CLOSED-----------------'

    LEAD or ANSWER --CALLS_OPENED--> CALLS --CALLS_CLOSED--> LEAD          CALLS --TRACE_OPENED--> TRACE

1. An output begins in LEAD. A marker at the prompt's end is an event like any other, so the output starts past it.
2. Each token's text goes to the present segment, which reports a `Boundary` when it has ended. Markers are matched as
   text: one may span tokens, and one token may cross several boundaries.
3. LEAD holds text while it could be a header, such as the open marker. A header is ruled out when the family has none
   here, when the text cannot become one, when the text begins the answer's document, when a format leaves no room for
   one, and when the output ends. Most families have no header after the trace, and no footer to close the answer.
4. Only the present segment constrains the next token. A format belongs to one segment, and sees only its text.
5. A format says how many tokens it needs to close. The machine makes the segments before it leave that many.
6. Stops read `Output.answer`, so they do not apply to the trace or to calls, which have their own transcripts.
7. With tools, a `Watch` reads each segment's text first, to find the start of a call. While a call is required, CALLS
   takes the place of LEAD and ANSWER, though a trace can still come before the call.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from stopping.errors import Field, invalid
from stopping.events import Constraint, Progress, Reason, Snapshot, with_calls
from stopping.interruption import CHECKPOINT
from stopping.output import Output
from stopping.request import Compiled, Model, Rules
from stopping.rules import Guide, Verdict
from stopping.rules.format import Formatted
from stopping.segments import Boundary, Event
from stopping.segments.answer import FormattedAnswer, FreeAnswer
from stopping.segments.calls import Calls
from stopping.segments.families import Family, family_of
from stopping.segments.lead import Lead
from stopping.segments.maker import SegmentMaker
from stopping.segments.section import Section
from stopping.segments.trace import Trace
from stopping.segments.watches import AfterCalls, Beside, Rehearsal, Watch
from stopping.text.detokenizer import detokenizer_after
from stopping.text.transcript import Transcript
from stopping.tools.reader import Mode

# Builds a `Progress` twice as fast as calling the class does. That call is a tenth of a token's whole cost.
_new_tuple = tuple.__new__


class Phase(enum.Enum):
    LEAD = enum.auto()
    TRACE = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()


TRANSITIONS = {
    (Phase.LEAD, Event.TRACE_OPENED): Phase.TRACE,
    (Phase.LEAD, Event.TRACE_CLOSED): Phase.LEAD,  # The prompt ends in the end of a trace.
    (Phase.LEAD, Event.ANSWER_OPENED): Phase.ANSWER,
    (Phase.LEAD, Event.HEADER_RULED_OUT): Phase.ANSWER,
    (Phase.TRACE, Event.TRACE_CLOSED): Phase.LEAD,
    (Phase.ANSWER, Event.ANSWER_CLOSED): Phase.LEAD,
    (Phase.LEAD, Event.CALLS_OPENED): Phase.CALLS,
    (Phase.ANSWER, Event.CALLS_OPENED): Phase.CALLS,
    (Phase.CALLS, Event.CALLS_CLOSED): Phase.LEAD,
    (Phase.CALLS, Event.TRACE_OPENED): Phase.TRACE,
}


@dataclass(slots=True)
class _Segment:
    """The objects that handle text and constraints in one phase."""

    # Takes the fields of a `Piece`.
    add: Callable[..., Boundary | None]
    transcript: Transcript
    guide: Guide
    # The format that takes each token that ends in this segment, and supplies drafts.
    format: Formatted | FormattedAnswer | None = None
    watch: Watch | None = None


class Segments(Guide):
    """One output's segments. It adds each token to `output`, and as a `Guide` it delegates to the present segment.

    Before the first new token, `replay` the snapshot if there is one, and then call `keep_room`. Without
    `reads_layout`, known markers are read as a plain pair, with no headers or footer.

    Raises `InvalidRequest` if the model's tokens cannot spell the markers or support the format.
    """

    def __init__(
        self,
        output: Output,
        model: Model,
        rules: Rules,
        prompt: Sequence[int],
        compiled: Compiled,
        reads_layout: bool = True,
    ) -> None:
        self._output, self._vocabulary = output, model.vocabulary
        self._detokenizer = detokenizer = detokenizer_after(model.vocabulary, prompt)
        reasoning, tools, self._rules = rules.reasoning, rules.tools, rules
        family = (family_of if reads_layout else Family)(reasoning.open, reasoning.close) if reasoning else None
        calls = Calls(output, model, rules, tools, compiled.tools, prompt, detokenizer, family) if tools else None
        self.calls = calls
        wanted = None if calls and calls.is_due else compiled.format
        self._format = format = Formatted(output, model, wanted, not rules.resumable) if wanted else None
        # Whether any segment has a format, and whether any can constrain or force tokens.
        self.has_format, self.guides = bool(format), bool(format or reasoning or calls)
        self._maker = maker = None
        if reasoning and family:
            self._maker = maker = SegmentMaker(output, model, rules, reasoning, detokenizer, format, family, calls)
        self._trace = maker.trace if maker else None
        # What the parts before a resume reported.
        self._cut_earlier, self._earlier_trace_tokens = False, 0
        self._ended_by_token = self._ended_in_markup = False
        # Whether the bias on the end tokens differs between the trace and the answer.
        self._bias_varies = bool(rules.eos_bias and maker and maker.trace.own_end_tokens)
        # Running ahead loses a step when the trace closes. A trace that closes for lack of time cannot afford that.
        self._closes_on_time = bool(rules.land_on_time and maker and maker.trace.owes_answer)
        # The present phase, which is read-only outside this class.
        self.phase = Phase.LEAD if maker else Phase.ANSWER
        lead, event = maker.begin(prompt) if maker else (None, None)
        if event:
            self._cross(Boundary(event))
        else:
            self._enter(lead)

    @property
    def steady(self) -> bool:
        """Whether the present constraint will hold in every segment that is to come."""
        if self.calls and (self.calls.is_due or not self.calls.is_quiet):
            return False
        return not (self.has_format or (self._bias_varies and self.phase is not Phase.ANSWER))

    @property
    def is_masked(self) -> bool:
        """Whether a draft needs a mask for each of its tokens, from `look_ahead`."""
        return self.has_format or self.phase is Phase.CALLS

    def free_run(self) -> int:
        """How many tokens can follow under the present constraint, if nothing ends the segment first.

        A trace may close after any token, so an engine that runs ahead in one must be ready to discard a token.
        """
        output = self._output
        if output.forced or (self.calls and not self.calls.is_quiet):
            return 1
        if self._trace and self.phase is Phase.TRACE and not (self._bias_varies or self._closes_on_time):
            return max(1, self._trace.free_run())
        return output.left if self.steady and self.phase is Phase.ANSWER else 1

    def keep_room(self) -> None:
        """Set aside the tokens that a required call or the format needs.

        Raises `InvalidRequest` if there are too few for the format.
        """
        output, format, maker, guide = self._output, self._format, self._maker, self._present.guide
        if maker and self.calls and self.calls.is_due and not self._rules.resumable:
            maker.keep_room(self.calls.shortest)
        if not format or self._is_calling() or (needed := format.room_to_close()) is None:
            return
        if maker and self.phase is not Phase.ANSWER:
            maker.keep_room(needed)
            if isinstance(guide, Lead) and not (output.tokens or output.forced or guide.has_room()):
                self._bar_headers()
            elif isinstance(guide, Lead) and not output.forced and guide.is_crowded_out():
                self._cross(guide.give_up())
        if (needed := self.room_to_close()) > output.left:
            raise invalid(
                format.field,
                f" needs {needed} tokens to close but the token limit is {output.left}: raise ",
                Field("stopping.max_tokens"),
                ", shorten the prompt, or switch landing off (format.no_landing)",
            )

    def room_to_close(self) -> int:
        """How many tokens close the format from here, with a trace or header that is open before it, or 0."""
        if not self._format or self._is_calling() or (needed := self._format.room_to_close()) is None:
            return 0
        if isinstance(guide := self._present.guide, Lead):
            return needed + (guide.tokens_in_progress() or 0)
        return needed + (len(self._trace.closing_tokens()) if self._trace and self.phase is Phase.TRACE else 0)

    def take(self, token: int) -> Verdict | None:
        """Add a token. Returns a verdict for an end or stop token. Raises `InvalidRequest` if a format forbids it."""
        output, vocabulary, calls, guide = self._output, self._vocabulary, self.calls, self._present.guide
        is_final = token in output.final_tokens
        if is_final and not (isinstance(guide, Trace | Section) and guide.takes(token)):
            output.tokens.append(token)
            if isinstance(watch := self._present.watch, Rehearsal) and token in output.end_tokens:
                watch.end_turn()
            elif calls and isinstance(guide, Section) and (call := calls.text.read_end()):
                calls.add(*call)
            return self._end_by(token)
        output.tokens.append(token)
        if token in vocabulary.special:
            if calls and self._detokenizer.pending and calls.may_begin_call(token) and isinstance(guide, FreeAnswer):
                # Flush an incomplete character now, so that its bytes do not join the call.
                self._present.add(self._detokenizer.flush(), False)
            boundary = self._present.add(vocabulary.pieces[token].decode(), True)
        else:
            boundary = self._present.add(self._detokenizer.push(token), False)
        if boundary:
            self._cross(boundary)
        if calls:
            calls.note_token()
            is_closed = boundary or calls.is_over
            if is_final and isinstance(guide, Section) and is_closed and len(output.tokens) > output.min_tokens:
                self._ended_in_markup = True
                return self._end_by(token)
        if (format := self._present.format) and not isinstance(guide, Section):
            if calls and self._present.watch and calls.text.is_begun and not format.takes(token):
                calls.text.bind()
                self._cross(Boundary(Event.CALLS_OPENED))
            else:
                format.push(token)
        return None

    def stop_waiting(self, truncated: bool) -> None:
        """At the output's end, move text that was held as a possible marker into the answer.

        If the output is `truncated`, text that could have become a call stays held, and is reported as the cut call.
        """
        lead = self._present.guide
        if isinstance(lead, Lead) and (boundary := lead.finish(cut=not self._ended_by_token)):
            self._cross(boundary)
        if watch := self._present.watch:
            watch.finish(truncated)
        if isinstance(answer := self._present.guide, FreeAnswer):
            answer.finish()

    def flush(self, shown: int | None) -> None:
        """Add the text of the stop token `shown`, if any, and flush an incomplete character. No marker is matched."""
        if self._ended_in_markup or self.phase is Phase.CALLS:
            return
        text = "" if shown is None or shown in self._vocabulary.special else self._detokenizer.push(shown)
        self._present.transcript.add(text + self._detokenizer.flush())

    def check(self) -> Verdict | None:
        return self._present.guide.check()

    def force(self) -> tuple[int, ...]:
        return self._present.guide.force()

    def constrain(self, constraint: Constraint) -> Constraint:
        constraint, watch = self._present.guide.constrain(constraint), self._present.watch
        return watch.constrain(constraint) if watch else constraint

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        if (watch := self._present.watch) and (instead := watch.vet(token)) is not None:
            return instead
        return self._present.guide.vet(token)

    def amend(self, verdict: Verdict) -> Verdict:
        verdict = self._present.guide.amend(verdict)
        return self.calls.amend(verdict) if self.calls else verdict

    def free_part(self, guess: Sequence[int]) -> tuple[int, ...]:
        """The longest start of the draft `guess` for which the present constraint stays valid."""
        if not self.steady:
            return ()
        calls = self.calls
        return tuple(takewhile(lambda token: not calls.may_begin_call(token), guess) if calls else guess)

    def look_ahead(self, guess: Sequence[int], most: int) -> tuple[tuple[int, ...], list[bytes]]:
        """A draft of up to `most` tokens, with the mask after each. It is from `guess` in a call, or the format."""
        present = self._present
        if isinstance(present.guide, Section):
            return present.guide.look_ahead(guess[:most])
        if present.format and not (present.watch and present.watch.holds_answer):
            return present.format.look_ahead(most)
        return (), []

    def release(self, tokens: tuple[int, ...], answer_end: int, final: bool = False) -> Progress:
        """Each segment's new safe text, the answer's up to `answer_end`. `final` says that no more tokens will come."""
        reasoning_text = self._trace.release(final) if self._trace else ""
        answer, calls, watch = self._output.answer, self.calls, self._present.watch
        if not calls:
            return _new_tuple(Progress, (tokens, answer.release(answer_end), reasoning_text, None))
        if not final:
            # The text before a call goes out no later than the call.
            answer_end = answer.sent if watch and watch.holds_answer else max(answer_end, calls.offset)
        return with_calls(Progress(tokens, answer.release(answer_end), reasoning_text, None), calls.release())

    def held_text(self) -> str:
        """The answer's text that has not been released, with any that is held for a marker."""
        answer, guide = self._output.answer, self._present.guide
        if self.calls and self.calls.cut_call() and not isinstance(guide, FreeAnswer):
            return answer.since(answer.sent) if self.phase is Phase.CALLS else ""
        held = guide.held_text if isinstance(guide, Lead | FreeAnswer) else ""
        return answer.since(answer.sent) + held + (self._present.watch.held_text if self._present.watch else "")

    def finish_fields(self, truncated: bool) -> dict[str, Any]:
        """The fields of `Finish` that describe the segments."""
        trace, calls = self._trace, self.calls
        return {
            "tool_calls": calls.closed if calls else (),
            "cut_call": calls.cut_call() if calls and truncated and self.phase is not Phase.TRACE else None,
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
        checkpoint = CHECKPOINT.get()
        for token in snapshot.tokens:
            checkpoint()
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
        if self.calls:
            self.calls.forget_earlier_parts()
        self._cut_earlier = snapshot.reasoning_cut
        if self._trace:
            self._trace.cut = snapshot.reasoning_cut
            self._earlier_trace_tokens = self._trace.token_count

    def _bar_headers(self) -> None:
        """The format leaves no room for a header, so the output is all document and an open marker is plain text."""
        if self._maker and isinstance(lead := self._present.guide, Lead):
            self._maker.barred = True
            self._cross(lead.give_up())

    def _end_by(self, token: int) -> Verdict:
        self._ended_by_token = True
        return Verdict(Reason.EOS if token in self._output.end_tokens else Reason.STOP_TOKEN, matched_token_id=token)

    def _is_calling(self) -> bool:
        """Whether calls have taken the place of a document."""
        return self.phase is Phase.CALLS or bool(self.calls and self.calls.count)

    def _cross(self, boundary: Boundary) -> None:
        """Change phase at a boundary, and give the text after it to the new segment."""
        self.phase = TRANSITIONS[self.phase, boundary.event]
        if self._maker:
            self._maker.note(boundary.event)
        if self.phase is Phase.CALLS:
            self._open_calls()
        else:
            self._enter(self._maker.later_lead() if self._maker and self.phase is Phase.LEAD else None)
        if boundary.event is Event.CALLS_CLOSED and self._present.format and self._format:
            # The section held no call, so the document is still to come. It begins with the next token.
            self._format.restart()
            return
        for piece in boundary.rest:
            if piece.text and (further := self._present.add(*piece)):
                self._cross(further)

    def _enter(self, lead: Lead | None) -> None:
        """Set up the segment for the present phase. A phase that recurs gets a new segment."""
        output, maker, calls = self._output, self._maker, self.calls
        if maker and self.phase is Phase.TRACE:
            self._present = _Segment(maker.trace.add, maker.trace.transcript, maker.trace)
        elif calls and calls.is_due:
            room = 0 if self._rules.resumable else calls.shortest
            calls.watch(Mode.BOUND, may_trace=bool(maker and lead and maker.may_trace_before(room)))
            return self._cross(Boundary(Event.CALLS_OPENED))
        elif calls and calls.count and calls.are_the_answer:
            watch = AfterCalls(output, calls)
            self._present = _Segment(watch.add, output.answer, Guide(), watch=watch)
            return None
        elif lead and lead.headers:
            self._present = _Segment(lead.add, output.answer, lead)
        elif self.phase is Phase.LEAD:
            return self._cross(Boundary(Event.HEADER_RULED_OUT))
        elif maker or (calls and not self._format):
            made = maker.answer() if maker else FreeAnswer(output, "", after_marker=False)
            self._present = _Segment(made.add, output.answer, made, made if isinstance(made, FormattedAnswer) else None)
        else:
            self._present = _Segment(output.answer.add, output.answer, self._format or Guide(), self._format)
        return self._set_watch(calls) if calls else None

    def _set_watch(self, calls: Calls) -> None:
        output, present = self._output, self._present
        if isinstance(present.guide, Trace):
            present.watch = Rehearsal(output, calls, present.guide)
        elif isinstance(present.guide, FreeAnswer):
            present.watch = Watch(output, calls, present.add)
        elif calls.allowed or not self._format:
            present.watch = Beside(output, calls, present.add, self._format)
        if present.watch:
            present.add = present.watch.add

    def _open_calls(self) -> None:
        assert self.calls, "only a watch opens calls"
        answer = self._output.answer
        if self._format:
            # What looked like the start of a document was the start of a call.
            answer.cut(answer.sent)
        elif not self.calls.is_due and isinstance(self._present.guide, FreeAnswer):
            self._present.guide.finish()
        answer.add_break()
        self.calls.offset = answer.length
        section = Section(self._output, self.calls)
        self._present = _Segment(section.add, Transcript(), section)

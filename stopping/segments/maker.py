"""Build the segments of an output that has reasoning markers, from the model's family and the boundaries so far."""

from __future__ import annotations

from collections.abc import Sequence

from stopping.errors import invalid
from stopping.output import Output
from stopping.request import Model, Reasoning, Rules
from stopping.rules.format import Formatted
from stopping.segments import Event
from stopping.segments.answer import FormattedAnswer, FreeAnswer
from stopping.segments.calls import Calls
from stopping.segments.families import Family, Header
from stopping.segments.gap import Gap
from stopping.segments.headers import Headers
from stopping.segments.lead import Lead
from stopping.segments.markers import Markers
from stopping.segments.trace import Trace
from stopping.text.detokenizer import Detokenizer


class SegmentMaker:
    def __init__(
        self,
        output: Output,
        model: Model,
        rules: Rules,
        reasoning: Reasoning,
        detokenizer: Detokenizer,
        format: Formatted | None,
        family: Family,
        calls: Calls | None,
    ) -> None:
        self._output, self._detokenizer, self._already_open = output, detokenizer, reasoning.already_open
        self._family, self._calls = family, calls
        self.has_layout = family != Family(reasoning.open, reasoning.close)
        call_is_due = bool(calls and calls.is_due)
        self._markers = markers = Markers(family, model.vocabulary, output.final_tokens, not call_is_due)
        self.gap = Gap(output, model.vocabulary, format) if format else None
        admits_after = self._admits_after_trace if format or call_is_due else None
        self.trace = Trace(output, markers, detokenizer, reasoning, admits_after)
        self.trace.may_call = bool(calls and calls.allowed)
        self.trace.reserve = None if rules.resumable else reasoning.answer_reserve or None
        # Whether a format left no room for a header, so that an open marker is plain text.
        self.barred = False
        # Whether a marker has come, in the prompt's tail or the output, and whether an answer has.
        self.has_crossed = self._has_answered = False

    def begin(self, prompt: Sequence[int]) -> tuple[Lead, Event | None]:
        """The first lead, and the event for a marker that ends the prompt, if there is one."""
        family, tail = self._family, self._markers.tail_of(prompt)
        in_turn = tail.endswith(family.turn)
        due = in_turn and bool(family.first_headers)
        lead = self._lead((Header(family.open), *family.first_headers), "" if in_turn else family.turn, due)
        return lead, Event.TRACE_OPENED if self._already_open else self._markers.at_end_of(tail)

    def note(self, event: Event) -> None:
        """Record that the machine has crossed a boundary."""
        if event is Event.TRACE_OPENED:
            self.trace.open()
        elif event is Event.ANSWER_OPENED and self._has_answered:
            self._output.answer.start_line()
        elif event is Event.CALLS_OPENED:
            self.trace.is_awaiting_answer = False
        self._has_answered |= event is Event.CALLS_CLOSED
        self.has_crossed |= event is not Event.HEADER_RULED_OUT
        if self.gap:
            self.gap.after_trace = self.has_crossed

    def later_lead(self) -> Lead:
        """The lead after a trace or an answer. Only a family that writes messages may then repeat either."""
        family = self._family
        if family.turn:
            return self._lead((Header(family.open), *family.headers), family.turn, due=True)
        return self._lead(family.headers if family.end and not self._has_answered else (), "", due=True)

    def answer(self) -> FreeAnswer | FormattedAnswer:
        output, family, self._has_answered = self._output, self._family, True
        self.trace.is_awaiting_answer = False
        footer = family.footer if self.has_crossed or not family.only_after_trace else ""
        if self.gap:
            return FormattedAnswer(output, self._markers, self._detokenizer, self.gap, footer, not self.barred)
        return FreeAnswer(output, footer, self.has_crossed)

    def keep_room(self, needed: int) -> None:
        """Make the trace leave `needed` tokens. Raises `InvalidRequest` if its close marker would end the output."""
        ending = self._output.final_tokens - self.trace.own_end_tokens
        if not ending.isdisjoint(self._markers.close_tokens):
            raise invalid("reasoning.close", " ends the generation, so the format could never be met")
        self.trace.reserve = max(self.trace.reserve or 0, needed)

    def may_trace_before(self, needed: int) -> bool:
        """Whether a trace may open here, and would leave that many tokens for a call."""
        output, markers = self._output, self._markers
        if self.has_crossed and not self._family.turn:
            return False
        needed += len(markers.spell(self._family.open.encode()) or ()) + len(markers.close_tokens)
        return bool(output.earlier) or needed <= output.left

    def _lead(self, headers: Sequence[Header], turn: str, due: bool) -> Lead:
        if self.gap:
            headers = [header._replace(answers=False) if header.remarks else header for header in headers]
        readable = Headers(self._markers, headers, turn)
        return Lead(self._output, self._markers, self._detokenizer, readable, due, self.trace, self.gap)

    def _admits_after_trace(self, said: bytes) -> bool:
        calls = self._calls
        if calls and calls.is_due:
            return calls.may_follow_trace(said, bound=True)
        is_call = bool(calls and calls.allowed and said.strip() and calls.may_follow_trace(said, bound=True))
        return is_call or self.later_lead().admits(said)

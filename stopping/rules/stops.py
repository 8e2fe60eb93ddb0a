"""End the output at a stop string or pattern in the answer."""

from __future__ import annotations

from collections.abc import Callable

from stopping.events import Reason
from stopping.output import Output
from stopping.rules import Rule, Verdict
from stopping.text.matcher import Matcher


class Stops(Rule):
    def __init__(self, output: Output, matcher: Matcher, include_stop: bool) -> None:
        self._output, self._matcher, self._include_stop = output, matcher, include_stop
        # Where the text that must be held back begins.
        self.held_from: Callable[[], int] = (lambda: output.answer.length) if include_stop else matcher.held_from

    def check(self) -> Verdict | None:
        match = self._matcher.scan(self._output.may_stop, self._output.unstoppable_pieces)
        if match is None:
            return None
        reason = Reason.STOP_PATTERN if match.by_pattern else Reason.STOP_STRING
        return Verdict(reason, match.end if self._include_stop else match.start, matched_text=match.text)

"""Landing before time runs out. The caller has the clock, and says how many more tokens the time allows.

No estimate of time can be trusted, so no ending depends on one. The model goes on until the time is up, and an answer
that ends by then is untouched. Only then is the output brought to a clean end, by means that need no model:

- A document is closed by its plan, as when the caller wraps up.
- Prose goes back to its last sentence end, or failing that to its last whole word. Text that has been sent cannot be
  taken back, so what follows that place is held.

Estimates only decide when to start holding sentences, and when a trace must close to leave time for an answer.
"""

from __future__ import annotations

import re

from stopping.events import Reason
from stopping.output import Output
from stopping.request import Rules
from stopping.rules import Rule, Verdict
from stopping.rules.sentence import new_sentence_ends

# How many tokens prose may go back without `land_within`. Few sentences are half as long.
DEFAULT_WINDOW = 64
# Anything longer is a script without spaces, or data.
LONGEST_WORD = 32

_OPEN_WORD = re.compile(rf"\s+\S{{0,{LONGEST_WORD}}}(?<![.!?,;:])\Z")


class OnTime(Rule):
    def __init__(self, output: Output, rules: Rules) -> None:
        self._output, self._is_prose = output, rules.format is None
        self._window = rules.land_within or DEFAULT_WINDOW
        self._reserve = (rules.reasoning and rules.reasoning.answer_reserve) or 0
        # Whether the window has been reached. While nobody has said, it may have been, so sentences are held.
        self._is_near: bool | None = None
        self._read = 0
        # The offset of the latest sentence end, and the number of tokens that it took to show.
        self._sentence: tuple[int, int] | None = None

    def heeds(self, tokens: int, streamed: bool) -> bool:
        """Whether `allow` would change anything. That time is ample matters only to someone who is reading along."""
        output = self._output
        if tokens == 0:
            return not output.out_of_time
        if tokens <= self._reserve and not output.answer_is_due:
            return True
        if not self._is_prose or self._is_near:
            return False
        return tokens <= self._window or (streamed and self._is_near is None)

    def allow(self, tokens: int) -> None:
        """Time that was short stays short, or the held sentence would be let go whenever the estimate wavered."""
        output = self._output
        self._is_near = self._is_near or tokens <= self._window
        output.answer_is_due |= 0 < tokens <= self._reserve
        if tokens == 0:
            output.out_of_time = True
            output.wrapping_up |= not self._is_prose

    def check(self) -> Verdict | None:
        output = self._output
        if not self._is_prose:
            return None
        read, self._read = self._read, output.answer.length
        if len(output.tokens) > output.min_tokens:
            for end in new_sentence_ends(output.answer, read):
                self._sentence = end, len(output.tokens)
        if not output.out_of_time:
            return None
        if (sentence := self._sentence_end()) is not None:
            return Verdict(Reason.TIME, sentence, landed=True)
        return Verdict(Reason.TIME, self._word_end())

    def held_from(self) -> int:
        """Where the text begins that would be dropped if time ran out now."""
        end = None
        if self._is_prose:
            end = None if self._is_near is False else self._sentence_end()
            end = self._word_end() if end is None else end
        return self._output.answer.length if end is None else end

    def _sentence_end(self) -> int | None:
        if self._sentence is None:
            return None
        output, (end, shown_at) = self._output, self._sentence
        return end if end >= output.answer.sent and len(output.tokens) - shown_at < self._window else None

    def _word_end(self) -> int | None:
        answer = self._output.answer
        start = max(answer.sent, answer.length - 2 * LONGEST_WORD)
        found = _OPEN_WORD.search(answer.since(start))
        return start + found.start() if found else None

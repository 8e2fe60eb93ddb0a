"""`land_on_time`: end cleanly at a time limit. The caller owns the clock, and estimates how many tokens fit in it.

Estimates are unreliable, so the ending does not depend on them. The model runs until time is up, and an answer that
ends by then is unchanged. Only then is the output brought to a clean end, in ways that need no model step:

- A document is closed by its plan, as for `wrap_up`.
- Prose is cut back to its last sentence end, or else to its last whole word. Sent text cannot be taken back, so the
  text after that point is held.

Estimates only decide when to start holding sentences, and when a trace must close to leave time for an answer.
"""

from __future__ import annotations

import re

from stopping.events import Reason
from stopping.output import Output
from stopping.request import Rules
from stopping.rules import Rule, Verdict
from stopping.rules.sentence import new_sentence_ends

# How many tokens prose may be cut back if `land_within` is unset. Few sentences are even half as long.
DEFAULT_WINDOW = 64
# A longer run without white space is data, or a script that has no spaces, and is not cut back.
LONGEST_WORD = 32

_OPEN_WORD = re.compile(rf"\s+\S{{0,{LONGEST_WORD}}}(?<![.!?,;:])\Z")


class OnTime(Rule):
    def __init__(self, output: Output, rules: Rules) -> None:
        self._output, self._is_prose = output, rules.format is None
        self._window = rules.land_within or DEFAULT_WINDOW
        self._reserve = (rules.reasoning and rules.reasoning.answer_reserve) or 0
        # Whether time is left for at most `_window` tokens. None before the first estimate, and sentences are held then
        # too.
        self._is_near: bool | None = None
        self._read = 0
        # The offset of the latest sentence end, and the output's length in tokens when it was found.
        self._sentence: tuple[int, int] | None = None

    def heeds(self, tokens: int, streamed: bool) -> bool:
        """Whether `allow(tokens)` would change anything. An estimate of ample time matters only if `streamed`."""
        output = self._output
        if tokens == 0:
            return not output.out_of_time
        if tokens <= self._reserve and not output.answer_is_due:
            return True
        if not self._is_prose or self._is_near:
            return False
        return tokens <= self._window or (streamed and self._is_near is None)

    def allow(self, tokens: int) -> None:
        """Take an estimate. Once time is short it stays short, or a noisy estimate would release held text."""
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

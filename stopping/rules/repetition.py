"""A loop: the last tokens are one block, several times over."""

from __future__ import annotations

from stopping.events import Reason
from stopping.output import Output
from stopping.request import Repetition
from stopping.rules import Rule, Verdict


class Loop(Rule):
    def __init__(self, output: Output, repetition: Repetition) -> None:
        self._output, self._tokens, self._repeats = output, output.tokens, repetition.repeats
        # runs[p] is how many tokens in a row have equalled the token p places before them.
        self._runs = [0] * (int(repetition.max_period) + 1)
        self._read = 0

    def check(self) -> Verdict | None:
        tokens, runs, looping = self._tokens, self._runs, False
        for index in range(self._read, len(tokens)):
            for period in range(1, min(len(runs), index + 1)):
                runs[period] = runs[period] + 1 if tokens[index] == tokens[index - period] else 0
                looping = looping or runs[period] >= period * (self._repeats - 1)
        self._read = len(tokens)
        # A closing plan may repeat itself, as in [0,0,0], and that is no loop of the model's.
        return Verdict(Reason.REPETITION) if looping and not self._output.out_of_time else None

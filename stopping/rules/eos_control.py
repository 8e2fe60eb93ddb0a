"""Making an end less or more likely: `min_tokens`, `eos_bias` and `eos_ramp`."""

from __future__ import annotations

from stopping.events import Constraint
from stopping.output import Output
from stopping.request import Model, Rules
from stopping.rules import Guide


class EosControl(Guide):
    def __init__(self, output: Output, model: Model, rules: Rules) -> None:
        self._output, self._rules = output, rules
        self._end_tokens = sorted(model.end_tokens)
        self._final_tokens = tuple(sorted(output.final_tokens))

    def constrain(self, constraint: Constraint, ahead: int = 0) -> Constraint:
        count, bias, ramp = len(self._output.tokens) + ahead, self._rules.eos_bias, self._rules.eos_ramp
        if count < self._rules.min_tokens:
            constraint = constraint._replace(banned=self._final_tokens)
        if ramp:
            bias += ramp.bias * max(0, count - ramp.start_tokens) / (ramp.target_tokens - ramp.start_tokens)
        return constraint._replace(bias=tuple((token, bias) for token in self._end_tokens)) if bias else constraint

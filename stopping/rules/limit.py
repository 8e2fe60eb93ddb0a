"""End the output when the budget is spent or the context is full."""

from __future__ import annotations

from stopping.output import Output
from stopping.rules import Rule, Verdict


class Limit(Rule):
    def __init__(self, output: Output) -> None:
        self._output = output

    def check(self) -> Verdict | None:
        output = self._output
        return Verdict(output.limit_reason) if len(output.tokens) >= output.last_token else None

"""One way for a generation to end, or to be guided, in each module. `stopping.generation` lists them in order."""

from __future__ import annotations

from typing import NamedTuple

from stopping.events import Constraint, Reason


class Verdict(NamedTuple):
    reason: Reason
    # Where the answer ends. None is at its end.
    cut: int | None = None
    landed: bool = False
    matched_text: str = ""
    matched_token_id: int | None = None


class Rule:
    """Built from the `Output` and its own field of `Rules`. Its constructor may refuse that, with `check_range`."""

    def check(self) -> Verdict | None:
        """Read what the output has gained, which may be nothing, and say whether it ends here."""
        return None


class Guide(Rule):
    """A rule that also has a say in the next token."""

    def force(self) -> tuple[int, ...]:
        """Tokens that must come next, in place of the model's choice."""
        return ()

    def constrain(self, constraint: Constraint) -> Constraint:
        return constraint

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        """Nothing if the model's choice stands. Otherwise the tokens to force instead, or an end."""
        return ()

    def amend(self, verdict: Verdict) -> Verdict:
        """The last word on how an end is reported."""
        return verdict

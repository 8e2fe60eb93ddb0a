"""The interface of stopping rules. Each module here is one rule, and `stopping.generation` lists them in order."""

from __future__ import annotations

from typing import NamedTuple

from stopping.events import Constraint, Reason


class Verdict(NamedTuple):
    """A rule's decision to end the output, from which the `Finish` is made."""

    reason: Reason
    # The character offset at which the answer is cut. None keeps all of it.
    cut: int | None = None
    landed: bool = False
    matched_text: str = ""
    matched_token_id: int | None = None


class Rule:
    """One way for an output to end. Its constructor takes the `Output`, and may raise `InvalidRequest`."""

    def check(self) -> Verdict | None:
        """Read what was added to the output since the last call, if anything, and return a verdict to end it."""
        return None


class Guide(Rule):
    """A rule that can also force, mask, bias or reject the next token."""

    def force(self) -> tuple[int, ...]:
        """Tokens that must come next, in place of the model's choice."""
        return ()

    def constrain(self, constraint: Constraint) -> Constraint:
        """Add this rule's mask, bans or biases to `constraint`."""
        return constraint

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        """Judge a sampled token. Return () to accept it, tokens to force in its place, or a verdict to end."""
        return ()

    def amend(self, verdict: Verdict) -> Verdict:
        """Adjust any rule's verdict before it is reported, for example to mark it as landed."""
        return verdict

"""Constrain the answer to a format, and close it within the token limit.

The model samples under the format's mask. Its token is accepted if a closing plan still fits in the tokens left after
it. Otherwise the plan's next token is forced instead, and the output counts as truncated even though it parses.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import numpy as np

from stopping.errors import Field, Phrase, invalid
from stopping.events import Constraint, Reason
from stopping.formats import CompiledFormat
from stopping.formats.originals import begin_document
from stopping.formats.tokens import token_bits
from stopping.output import Output
from stopping.request import Model
from stopping.rules import Guide, Verdict

_MANY_TOKENS = 64


class Formatted(Guide):
    """The guide for a format. `stopping.segments.machine` owns it, and `push`es only the answer's tokens to it."""

    def __init__(self, output: Output, model: Model, compiled: CompiledFormat, lands: bool) -> None:
        self._output = output
        self._begin = partial(begin_document, compiled, model.format_vocabulary, output.reserved_tokens)
        self.restart()
        self.field = f"format.{compiled.format.kind}"
        self._lands = lands and not compiled.format.no_landing and compiled.format.kind != "grammar"

    def restart(self) -> None:
        """Forget what has been pushed."""
        # Segments may read and fork the document, but only `push` may change it.
        self.document = self._document = document = self._begin()
        self.push, self.look_ahead = document.push, document.look_ahead
        self.allows = self.takes = document.allows

    def room_to_close(self) -> int | None:
        """How many tokens close the format from here, or None if a limit is allowed to cut it open."""
        if not self._lands:
            return None
        if (plan := self._document.plan()) is None:
            raise invalid(
                Phrase("no way to close ", Field(self.field)),
                " was found: simplify it, or switch landing off (format.no_landing)",
            )
        return len(plan)

    def fits(self, token: int) -> bool:
        """Whether `token` may come next, and leaves any room that is needed to close."""
        return self._document.fits(token, self._output.left - 1) if self._lands else self._document.allows(token)

    def check(self) -> Verdict | None:
        output, document = self._output, self._document
        if not document.may_end:
            return None
        if output.wrapping_up and (output.lost_choice or not document.complete):
            self._lose_choice(None)
            return Verdict(Reason.TIME if output.out_of_time else Reason.CANCELLED, landed=True)
        return Verdict(Reason.FORMAT_COMPLETE) if document.complete else None

    def force(self) -> tuple[int, ...]:
        if not self._output.wrapping_up:
            return ()
        plan = self._document.plan() or ()
        if plan:
            self._lose_choice(None)
        return plan

    def constrain(self, constraint: Constraint) -> Constraint:
        ends = self._output.final_tokens if self._document.may_end else ()
        return allowing(constraint._replace(mask=self._document.mask()), ends)

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        output = self._output
        output.choose_again = self._document.bar(token)
        output.overruled += output.choose_again
        if output.choose_again or token in output.final_tokens or not self._lands or self.fits(token):
            return ()
        plan = self._document.plan()
        if plan is None or len(plan) > output.left:
            return ()  # A steer lowered the budget below the plan's length.
        self._lose_choice(token)
        output.overruled += 1
        return plan[:1] or Verdict(output.limit_reason)

    def amend(self, verdict: Verdict) -> Verdict:
        output = self._output
        if not self._document.may_end:
            return verdict
        if output.lost_choice and not verdict.reason.truncated:
            return Verdict(output.limit_reason, landed=True)
        if verdict.reason is output.limit_reason and self._lands:
            self._lose_choice(None)
            return verdict._replace(landed=True)
        return verdict

    def _lose_choice(self, refused: int | None) -> None:
        if not self._output.lost_choice:
            self._output.lost_choice = True
            self._output.cut_pointer = self._document.pointer(refused)


def allowing(constraint: Constraint, tokens: Collection[int]) -> Constraint:
    """`constraint`, with `tokens` added to its mask."""
    if constraint.mask is None or not tokens:
        return constraint
    if isinstance(tokens, frozenset) and len(tokens) > _MANY_TOKENS:
        mask = np.frombuffer(constraint.mask, np.uint8)
        return constraint._replace(mask=(mask | token_bits(tokens, len(mask))).tobytes())
    bits = bytearray(constraint.mask)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return constraint._replace(mask=bytes(bits))

"""Holding the answer to a format, and closing it within the limit.

The model chooses under the format's mask. Its token stands if a closing plan still fits in the tokens left after it;
otherwise the plan's next token takes its place, and the result is truncated however well it parses.
"""

from __future__ import annotations

from collections.abc import Iterable

from stopping.errors import Field, Phrase, invalid
from stopping.events import Constraint, Reason
from stopping.formats import CompiledFormat, Document
from stopping.output import Output
from stopping.request import Model
from stopping.rules import Guide, Verdict
from stopping.rules.reasoning import Phase, Thinking, spell_marker


class Formatted(Guide):
    def __init__(
        self, output: Output, model: Model, compiled: CompiledFormat, thinking: Thinking | None, lands: bool
    ) -> None:
        self._output, self._vocabulary, self._thinking = output, model.vocabulary, thinking
        self._document = Document(compiled, model.format_vocabulary, model.end_tokens | output.final_tokens)
        self._field = f"format.{compiled.format.kind}"
        self._lands = lands and not compiled.format.no_landing and compiled.format.kind != "grammar"
        self._read = 0
        self._was_thinking = self._phase is Phase.THINKING
        # The ways into the reasoning: for a first token, all the tokens of the open marker.
        self._openings: dict[int, tuple[int, ...]] = {}

    def start(self) -> None:
        """Refuse a format that cannot be closed, and set room aside for it. Comes after any replay."""
        thinking, output = self._thinking, self._output
        if thinking and self._phase is Phase.UNDECIDED and not output.tokens:
            self._openings = self._find_openings(thinking)
        if not self._lands:
            return
        plan = self._document.plan()
        if plan is None:
            raise invalid(
                Phrase("no way to close ", Field(self._field)), " was found: simplify it, or set format.no_landing"
            )
        needed = len(plan)
        if thinking and self._phase is not Phase.ANSWERING:
            if not output.final_tokens.isdisjoint(thinking.close_tokens):
                raise invalid("reasoning.close", " ends the generation, so the format could never be met")
            thinking.reserve = max(thinking.reserve or 0, len(plan))
            room = output.left - len(plan) - len(thinking.close_tokens)
            self._openings = {first: tokens for first, tokens in self._openings.items() if len(tokens) <= room}
            if self._phase is Phase.THINKING or output.forced:
                opening = len(output.forced) if self._phase is Phase.UNDECIDED else 0
                needed += opening + len(thinking.closing_tokens())
            elif not self._openings:
                output.reasoning_barred = True
                thinking.decline()
        if needed > output.left:
            raise invalid(
                self._field,
                f" needs {needed} tokens to close but the token limit is {output.left}: raise ",
                Field("stopping.max_tokens"),
                ", shorten the prompt, or set format.no_landing",
            )

    def check(self) -> Verdict | None:
        output, document = self._output, self._document
        if self._read < len(output.tokens):
            self._read = len(output.tokens)
            self._take(output.tokens[-1])
        if not self._may_end:
            return None
        if output.wrapping_up and (output.lost_choice or not document.complete):
            self._lose_choice(None)
            return Verdict(Reason.CANCELLED, landed=True)
        return Verdict(Reason.FORMAT_COMPLETE) if document.complete else None

    def force(self) -> tuple[int, ...]:
        if not self._output.wrapping_up or self._phase is Phase.THINKING:
            return ()
        plan = self._document.plan() or ()
        if plan:
            self._lose_choice(None)
        return plan

    def constrain(self, constraint: Constraint) -> Constraint:
        final_tokens = self._output.final_tokens
        if self._phase is Phase.THINKING:
            return constraint._replace(banned=tuple(final_tokens))
        extra = [*self._openings, *(final_tokens if self._document.may_end else ())]
        return constraint._replace(mask=_allowing(self._document.mask(), extra))

    def look_ahead(self, most: int) -> tuple[tuple[int, ...], list[bytes]]:
        return self._document.look_ahead(most) if self._phase is Phase.ANSWERING else ((), [])

    def vet(self, token: int) -> Verdict | tuple[int, ...]:
        output, document = self._output, self._document
        if self._thinking and self._phase is Phase.THINKING:
            return () if self._may_close_with(self._thinking, token) else self._thinking.closing_tokens()
        if token in output.final_tokens:
            return ()
        if token in self._openings and (len(self._openings[token]) == 1 or not document.allows(token)):
            return self._openings[token]
        if not self._lands or document.fits(token, output.left - 1):
            return ()
        plan = document.plan()
        if plan is None or len(plan) > output.left:
            return ()  # The budget was lowered past saving.
        self._lose_choice(token)
        output.overruled += 1
        return plan[:1] or Verdict(output.limit_reason)

    def amend(self, verdict: Verdict) -> Verdict:
        output = self._output
        if not self._may_end:
            return verdict
        if output.lost_choice and not verdict.reason.truncated:
            return Verdict(output.limit_reason, landed=True)
        if verdict.reason is output.limit_reason and self._lands:
            self._lose_choice(None)
            return verdict._replace(landed=True)
        return verdict

    @property
    def _phase(self) -> Phase:
        return self._thinking.phase if self._thinking else Phase.ANSWERING

    @property
    def _may_end(self) -> bool:
        """A format that the empty text satisfies is not met while a marker is half said."""
        reasoning = self._phase is Phase.THINKING or (self._phase is Phase.UNDECIDED and bool(self._output.tokens))
        return not reasoning and self._document.may_end

    def _take(self, token: int) -> None:
        """Give the document its part of a token that has just been routed."""
        was_thinking, self._was_thinking = self._was_thinking, self._phase is Phase.THINKING
        self._openings = {}
        if self._thinking and self._phase is Phase.UNDECIDED and self._read == 1 and self._document.allows(token):
            self._thinking.decline()
        if self._phase is not Phase.ANSWERING:
            return
        spilled = self._vocabulary.spell(self._output.answer.since(0).encode()) if was_thinking else (token,)
        for part in spilled or ():
            self._document.push(part)

    def _may_close_with(self, thinking: Thinking, token: int) -> bool:
        """A token that runs past the close marker was not chosen under the mask."""
        beyond = thinking.beyond_close(token)
        if not beyond:
            return True
        part = self._vocabulary.plain_by_piece.get(beyond)
        if part is None or self._vocabulary.texts[part] is None:
            return False
        return self._document.fits(part, self._output.left - 1) if self._lands else self._document.allows(part)

    def _find_openings(self, thinking: Thinking) -> dict[int, tuple[int, ...]]:
        vocabulary, final_tokens = self._vocabulary, self._output.final_tokens
        whole = spell_marker(vocabulary, thinking.open, final_tokens)
        openings = [whole] if whole else []
        if not vocabulary.special_spelling.search(thinking.open):
            for length in range(1, len(thinking.open)):
                first = vocabulary.plain_by_piece.get(thinking.open[:length].encode())
                rest = spell_marker(vocabulary, thinking.open[length:], final_tokens)
                if first is not None and rest:
                    openings.append((first, *rest))
        return {tokens[0]: tokens for tokens in reversed(openings) if final_tokens.isdisjoint(tokens)}

    def _lose_choice(self, refused: int | None) -> None:
        if not self._output.lost_choice:
            self._output.lost_choice = True
            self._output.cut_pointer = self._document.pointer(refused)


def _allowing(mask: bytes, tokens: Iterable[int]) -> bytes:
    bits = bytearray(mask)
    for token in tokens:
        bits[token >> 3] |= 1 << (token & 7)
    return bytes(bits)

"""One output's tool calls: the finished ones, the one being read, and the masks and rejections that keep it valid."""

from __future__ import annotations

import hashlib
import string
import struct
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from stopping.errors import Field, Phrase, invalid
from stopping.events import Constraint, CutCall, Reason, ToolCall
from stopping.formats.tokens import token_bits
from stopping.output import Output
from stopping.request import Model, Rules
from stopping.rules import Rule, Verdict
from stopping.segments.call_text import CallText
from stopping.segments.families import Family
from stopping.text.detokenizer import Detokenizer
from stopping.tools import CompiledTool, Tools
from stopping.tools.masks import Bits, Masks
from stopping.tools.patterns import Mark
from stopping.tools.program import END, FIRST_SPECIAL, program_for
from stopping.tools.reader import Mode, State, reader_for
from stopping.tools.syntaxes import syntax_named

# Mistral's templates demand nine letters and digits, and all other templates accept that.
_ID_LENGTH, _ID_CHARACTERS = 9, string.ascii_letters + string.digits
# After this many rejections at one position, the exact mask is computed, however long that takes.
_MANY_REFUSED = 8
_MOST_WARNINGS = 16
_MOST_JUDGED = 64


class Prose(NamedTuple):
    """The reader's state for text that is being read as if it were the start of the answer."""

    state: State | None
    # The trace's open marker if the text contains it. Otherwise the text's last bytes, in which the marker may have
    # begun.
    tail: bytes


class Calls(Rule):
    """The tool call state that all segments share. `text` reads the current segment.

    Raises `InvalidRequest` if the model's tokenizer does not support tools.
    """

    def __init__(
        self,
        output: Output,
        model: Model,
        rules: Rules,
        tools: Tools,
        compiled: Sequence[CompiledTool],
        prompt: Sequence[int],
        detokenizer: Detokenizer,
        family: Family | None,
    ) -> None:
        if (vocabulary := model.vocabulary).decode is not None:
            cause = " need a tokenizer whose tokens are fixed bytes (byte-level BPE or SentencePiece)"
            raise invalid("tools", cause, ", and this model's are not: leave them out")
        self._output, self._model, self._tools, self._prompt = output, model, tools, prompt
        self._detokenizer, self._include_stop = detokenizer, rules.include_stop
        self._compiled, self._has_format = compiled, rules.format is not None
        self.allowed, self.is_due = tools.choice != "none", tools.choice == "required"
        # Whether the calls are the whole answer, with no text beside them.
        self.are_the_answer = self.is_due or self._has_format
        # Even when the choice is "none", the names are needed to tell a call that has no marker from prose.
        only = frozenset(tools.only)
        callable = tuple(each for each in compiled if each.name in only) if only else tuple(compiled)
        markers = (family.open, family.turn) if family else ("", "")
        self._trace_open = markers[0].strip().encode()
        program = program_for(syntax_named(tools.syntax), vocabulary, *markers)
        self.reader = reader_for(program, vocabulary, callable)
        self.text = self.watch(Mode.AT_START)
        # The calls since the last resume, how many of them have been released, and the count over all parts.
        self._closed: list[ToolCall] = []
        self._released = self.count = 0
        # The latest call's offset in the answer, and the length of the answer that earlier parts sent.
        self.offset = self._earlier_text = 0
        self._narrowed: Bits | None = None
        self._refusals = 0

    @property
    def closed(self) -> tuple[ToolCall, ...]:
        return tuple(self._closed)

    @property
    def is_over(self) -> bool:
        """Whether the last call that the rules allow has closed."""
        return bool(self.count) and not self._tools.parallel

    @property
    def is_quiet(self) -> bool:
        """Whether no call has begun, and no token has been rejected at this position."""
        return self._narrowed is None and not self.text.is_begun

    @property
    def shortest(self) -> int:
        """The fewest tokens that make a call, with its usual white space."""
        return self.reader.shortest_call(self._tools.syntax)

    @cached_property
    def _masks(self) -> Masks:
        return Masks(self.reader, self._model.format_vocabulary, self._output.reserved_tokens)

    @cached_property
    def _judged(self) -> frozenset[int]:
        """The end and stop tokens whose mask bits are computed one by one.

        Checking thousands would take longer than a step. With that many, ordinary stop tokens keep the bits that the
        mask gave them, which may allow too much, and special ones are left out unless they are part of the syntax.
        """
        reserved = self._output.reserved_tokens
        if len(reserved) <= _MOST_JUDGED:
            return reserved
        return self._model.end_tokens | (reserved & self.reader.program.specials)

    def still_banned(self, state: State | None, banned: tuple[int, ...]) -> tuple[int, ...]:
        """The `banned` end and stop tokens, less those that the call needs as text and that so end nothing."""
        if state and len(banned) > _MOST_JUDGED and not self.may_end(state):
            return ()  # The mask and `refuse` already allow only those that the call needs.
        return tuple(token for token in banned if self.after(state, token) is None)

    def warnings(self) -> tuple[str, ...]:
        """Warnings about the tools, as `Phrase`s whose fields can be renamed: see `stopping.errors`."""
        every = (
            Phrase(Field(f"tools.definitions[{index}].parameters"), ": ", warning)
            for index, tool in enumerate(self._compiled)
            for warning in tool.warnings
        )
        found = list(islice(every, _MOST_WARNINGS))
        if more := sum(len(tool.warnings) for tool in self._compiled) - len(found):
            found.append(Phrase(Field("tools.definitions"), f": {more} more like those"))
        if self.is_due and self._has_format:
            found.append(Phrase(Field("format"), " is not used, since ", Field("tools.choice"), " requires a call"))
        if self.is_due and not self._output.earlier and self.shortest > (left := self._output.left):
            cause = f" requires a call, but the shortest takes about {self.shortest} tokens and the limit is {left}"
            found.append(Phrase(Field("tools.choice"), cause))
        return tuple(found)

    def watch(self, mode: Mode, may_trace: bool = False) -> CallText:
        """Begin to read a segment's text."""
        self.text = CallText(self.reader, self.reader.before_text(mode, self.is_due, may_trace), self._output)
        return self.text

    def cut_call(self) -> CutCall | None:
        return self.text.cut_call() if self.allowed else None

    def note_token(self) -> None:
        self._narrowed, self._refusals = None, 0

    def add(self, name: str, arguments: str) -> None:
        if not self.is_over:
            self.offset, self.is_due = self._output.answer.length, False
            offset = self.offset - self._earlier_text
            call = ToolCall(id=self._next_id(), name=name, arguments=arguments, index=self.count, text_offset=offset)
            self._closed.append(call)
            self.count += 1

    def release(self) -> list[ToolCall]:
        new, self._released = self._closed[self._released :], len(self._closed)
        return new

    def forget_earlier_parts(self) -> None:
        """Drop the calls that a replay found, because the caller already has them."""
        self._closed, self._earlier_text = [], self._output.answer.sent

    def check(self) -> Verdict | None:
        output = self._output
        if self.is_over:
            return Verdict(Reason.TOOL_CALL)
        if output.wrapping_up and self.count and self.offset == output.answer.length:
            is_clean = not (self.text.is_in_call or self.cut_call())
            return Verdict(Reason.TIME if output.out_of_time else Reason.CANCELLED, landed=True) if is_clean else None
        return None

    def amend(self, verdict: Verdict) -> Verdict:
        """Never land by cutting back past a call, and drop a call that follows a stop within the same token."""
        if verdict.cut is None:
            return verdict
        if verdict.reason is Reason.TIME and (self.text.is_begun or verdict.cut < self.offset):
            return Verdict(Reason.TIME)
        end = verdict.cut - len(verdict.matched_text) * self._include_stop - self._earlier_text
        self._closed[self._released :] = [call for call in self._closed[self._released :] if call.text_offset <= end]
        self.offset = min(self.offset, verdict.cut)
        self.watch(Mode.AT_START)
        return verdict

    def here(self) -> State | None:
        """The reader's state, including the bytes of an incomplete character that are not in the text yet."""
        return self.reader.advance(self.text.state, self._detokenizer.pending)

    def after(self, state: State | None, token: int) -> State | None:
        """The reader's state after a token that does not end the output. None if the token must be rejected.

        That is a token that breaks a call, leaves it impossible to close, or opens one when none is allowed.
        """
        reader, vocabulary = self.reader, self._model.vocabulary
        is_special, is_final = token in vocabulary.special, token in self._output.final_tokens
        is_only_markup = token in self._model.end_tokens or (is_special and is_final)
        if is_only_markup and state and state.mode is Mode.BOUND and token not in reader.program.specials:
            return None
        return self.after_symbols(state, (FIRST_SPECIAL + token,) if is_special else vocabulary.pieces[token])

    def after_symbols(self, state: State | None, symbols: Sequence[int]) -> State | None:
        for symbol in symbols:
            state = state and self.reader.step(state, symbol)
            if state is None or (Mark.OPENED in state.marks and not self.allowed):
                return None
        is_empty = not symbols and state is not None and state.mode is Mode.BOUND
        return state if state and not is_empty and self.reader.can_close(state) else None

    def goes_on(self, token: int) -> bool:
        """Whether a token with more than white space in it begins a call, or goes on with the start of one."""
        state, vocabulary = self.after(self.here(), token), self._model.vocabulary
        is_unseen = token in vocabulary.special and token not in self.reader.program.specials
        says_something = not is_unseen and (self.text.is_begun or vocabulary.pieces[token].strip())
        return bool(state and says_something and (state.threads or state.mode is not Mode.AT_START))

    def opening_mask(self, state: State) -> Bits:
        """The tokens for which `goes_on` holds."""
        bits = self.mask(State(Mode.BOUND, state.threads))
        return bits if self.text.is_begun else bits & ~self._masks.blank

    def may_end(self, state: State | None) -> bool:
        return state is not None and self.reader.step(state, END) is not None

    def may_follow_trace(self, said: bytes, bound: bool) -> bool:
        """Whether `said`, the text after the trace's close marker, breaks no call. If `bound`, it must begin one."""
        state = self.reader.before_text(Mode.BOUND if bound else Mode.ANYWHERE, self.is_due)
        return not said or self.after_symbols(state, said) is not None

    def as_prose(self, before: Prose | None = None, said: bytes = b"") -> Prose:
        """The state after `before` and then `said`, read as if they were the start of the answer."""
        state, tail = before or Prose(self.reader.before_text(Mode.ANYWHERE), b"")
        marker, tail = self._trace_open, tail + said
        tail = marker if marker in tail else tail[-len(marker) :]
        return Prose(state and self.reader.advance(state, said), tail)

    def may_be_prose(self, before: Prose, token: int) -> bool:
        """Whether `token` breaks no call if what comes before it turns out to be the start of the answer."""
        if self._trace_open and self._trace_open in before.tail + self._model.vocabulary.pieces[token]:
            return True
        state = before.state and self.reader.advance(before.state, self._detokenizer.pending)
        return self.after(state, token) is not None

    def may_begin_call(self, token: int) -> bool:
        """Whether this token contains a symbol with which a call can begin."""
        vocabulary, starts = self._model.vocabulary, self.reader.program.starts
        return FIRST_SPECIAL + token in starts or not starts.isdisjoint(vocabulary.pieces[token])

    def mask(self, state: State) -> Bits:
        """The mask for a state in which the text must be a call."""
        bits, may_end = self._masks.mask(state).copy(), self.may_end(state)
        if may_end and len(self._judged) < len(self._output.reserved_tokens):
            bits |= token_bits(self._output.final_tokens, len(bits))
        for token in self._judged:
            bit = np.uint8(1 << (token & 7))
            if (may_end and token in self._output.final_tokens) or self.after(state, token):
                bits[token >> 3] |= bit
            else:
                bits[token >> 3] &= ~bit
        return bits

    def narrow(self, constraint: Constraint) -> Constraint:
        """`constraint`, without the tokens that have been refused here. Raises `InvalidRequest` if none is left."""
        if constraint.mask is None:
            return constraint if self._narrowed is None else constraint._replace(mask=self._narrowed.tobytes())
        bits = np.frombuffer(constraint.mask, np.uint8)
        if not (bits := bits if self._narrowed is None else bits & self._narrowed).any():
            raise invalid("tools", ": a call needs text that none of this model's tokens spells: simplify its schema")
        return constraint._replace(mask=bits.tobytes())

    def refuse(self, token: int) -> None:
        """Reject `token`, and have the model sample again under a narrower mask."""
        self._refusals += 1
        self._output.choose_again = True
        self._output.overruled += 1
        mask = self._masks.everything if self._narrowed is None else self._narrowed
        state, thorough = self.here() or self.text.state, self._refusals == _MANY_REFUSED
        self._narrowed = self._masks.narrowed(mask, state, token, thorough)

    @cached_property
    def _id_source(self) -> bytes:
        seed = hashlib.sha256(self._tools.id_seed.encode(errors="replace")).digest()
        return hashlib.sha256(seed + struct.pack(f"<{len(self._prompt)}I", *self._prompt)).digest()

    def _next_id(self) -> str:
        """A deterministic id. Replicas of different releases must agree on it, so this must never change."""
        digest = hashlib.sha256(self._id_source + struct.pack("<I", self.count)).digest()
        return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:_ID_LENGTH])

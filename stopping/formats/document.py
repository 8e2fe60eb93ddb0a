"""`Document`: one output's progress through its format, with its mask and its closing plan.

Masks come from llguidance. Beside that matcher, a document keeps a *closing*: a text that would validly end it from
here. If a token spells the start of the closing, the rest is kept. After any other token a new closing is derived. The
*plan* is the closing encoded in the fewest tokens. So the plan depends only on the tokens pushed, and following it
always shortens it.

No grammar can express a few rules, such as `uniqueItems`, so a mask may allow a token that breaks one. Finding all such
tokens costs far more than a step, and a model seldom samples one. So `bar` looks for them only after it does.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stopping.errors import invalid
from stopping.formats.compiled import CompiledFormat
from stopping.formats.layout import Layout
from stopping.formats.limits import MAX_NESTING
from stopping.formats.matchers import Matcher
from stopping.formats.planner import planner_for
from stopping.formats.rehearsal import first_line
from stopping.formats.tokens import FormatVocabulary, Speller, token_bits
from stopping.formats.walker import Walker

# A mask of at most this many tokens leaves little choice, as inside a fixed key, so the plan makes a good draft.
NARROW = 16
# When a token is barred, a mask of at most `_FEW_TOKENS` is checked token by token. After `_MANY_BARRED` tokens in a
# row, any mask is.
_FEW_TOKENS, _MANY_BARRED = 512, 4
# A matcher grows with its document. After so many bytes, to copy it for a draft would cost more than the draft saves.
_LONGEST_COPIED = 64 << 10
_PUNCTUATION = frozenset(b'",:]}')


@dataclass(slots=True)
class _Progress:
    state: Any
    closing: bytes | None
    verified: bool = False


class Document:
    """One output under a format, for one thread at a time. It and its plans never use the `reserved` tokens."""

    # Keeps the document that this was forked from alive in its cache, so that other generations can fork it too.
    original: object = None

    def __init__(
        self,
        compiled: CompiledFormat,
        vocabulary: FormatVocabulary,
        reserved: frozenset[int] = frozenset(),
        matcher: Matcher | None = None,
    ) -> None:
        self._field = f"format.{compiled.format.kind}"
        self._vocabulary, self._reserved = vocabulary, reserved
        self._usable = vocabulary.usable & ~token_bits(reserved, len(vocabulary.usable))
        self._matcher = matcher or vocabulary.matcher(compiled.lark)
        self._check()
        self._speller = Speller(vocabulary, reserved)
        self._planner = planner_for(compiled.outline, self._speller.missing)
        self._now = _Progress(self._planner.start, self._planner.closing(self._planner.start))
        self._tried: tuple[int, _Progress | None] | None = None
        self._mask: bytes | None = None
        self._has_dead_ends = isinstance(compiled.outline, Layout) and compiled.outline.has_dead_ends
        self._barred = self._length = 0

    @property
    def may_end(self) -> bool:
        """Whether the text so far satisfies the format."""
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        """Whether the text satisfies the format and nothing more can follow."""
        return self.may_end and self.mask().count(0) == len(self._usable)

    def mask(self) -> bytes:
        """Bit t, in little-endian order, is set if token t may come next. No end token is ever set.

        Raises `InvalidRequest` if the document can neither go on nor end, which `fits` never lets happen.
        """
        if self._mask is None:
            bits = self._usable_bits(self._matcher)
            self._check()
            if not bits.any() and not self.may_end:
                raise invalid(self._field, " needs text that no usable token spells: check the stop tokens")
            self._mask = bits.tobytes()
        return self._mask

    def allows(self, token: int) -> bool:
        return self._after(token) is not None

    def bar(self, token: int) -> bool:
        """If the mask allows `token` but the format does not, remove it and similar tokens, and return True."""
        if self.allows(token) or not self._in_mask(token):
            return False
        self._barred += 1
        bits, pieces = np.unpackbits(np.frombuffer(self.mask(), np.uint8), bitorder="little"), self._vocabulary.pieces
        suspects = np.flatnonzero(bits).tolist()
        if len(suspects) > _FEW_TOKENS and self._barred < _MANY_BARRED:
            # Such a rule mostly breaks where a value ends, so check only tokens that match this one up to its
            # punctuation.
            head = pieces[token][: next((n + 1 for n, b in enumerate(pieces[token]) if b in _PUNCTUATION), None)]
            suspects = [other for other in suspects if pieces[other].startswith(head)]
        bits[[other for other in suspects if self._advance(pieces[other]) is None]] = 0
        self._mask = np.packbits(bits, bitorder="little").tobytes()
        if not bits.any():
            raise invalid(self._field, " needs text that no usable token spells: check the stop tokens")
        return True

    def push(self, token: int) -> None:
        """Raises `InvalidRequest` if the token is not allowed, or if the format has outgrown llguidance's limits."""
        progress = self._after(token)
        if progress is None:
            raise invalid(self._field, f" does not allow token {token} here")
        self._matcher.consume_token(token)
        self._check()
        self._now, self._tried, self._mask, self._barred = progress, None, None, 0
        self._length += len(self._vocabulary.pieces[token])

    def fork(self) -> Document:
        """An independent copy of the document as it stands."""
        fork = copy(self)
        fork._matcher, fork._speller = self._matcher.deep_copy(), self._speller.copy()
        return fork

    def plan(self) -> tuple[int, ...] | None:
        """Verified tokens after which `may_end` holds, or None if none are known."""
        if self.may_end:
            return ()
        return self._verified([], self._now)

    def fits(self, token: int, left: int) -> bool:
        """Whether `token` is allowed and leaves a plan of at most `left` tokens."""
        after = self._after(token)
        if after is None or left < 0:
            return False
        if after.closing is None:
            return self._accepted([token, self._vocabulary.end])
        if self._too_deep(token, after):
            return False
        # If the closing fits at one token for each byte, there is no need to encode it.
        if len(after.closing) <= left and after.closing.translate(None, self._speller.missing) == after.closing:
            return True
        count = self._speller.count(after.closing)
        return count is not None and count <= left and (after.verified or self._verified([token], after) is not None)

    def look_ahead(self, most: int) -> tuple[tuple[int, ...], list[bytes]]:
        """The plan's first tokens, for as long as the format leaves little else, with the mask after each."""
        mask = self.mask()
        if most <= 0 or self._length > _LONGEST_COPIED or not _is_narrow(mask) or not (plan := self.plan()):
            return (), []
        ahead, masks = self._matcher.deep_copy(), []
        for token in plan[:most]:
            if not (_is_narrow(mask) and ahead.consume_token(token)) or ahead.is_accepting():
                break
            mask = self._usable_bits(ahead).tobytes()
            if ahead.is_error():
                break
            masks.append(mask)
        return plan[: len(masks)], masks

    def pointer(self, refused: int | None = None) -> str | None:
        """The JSON Pointer of the first value that closing from here cuts or fills in; None if the format is not JSON.

        `refused` is the token that the model wanted. It tells a number that was cut from one that had ended.
        """
        if not isinstance(self._planner, Walker):
            return None
        wanted = self._vocabulary.pieces[refused] if refused is not None and self.allows(refused) else b""
        return self._planner.pointer(self._now.state, self._now.closing or b"", wanted)

    def _usable_bits(self, matcher: Matcher) -> NDArray[np.uint8]:
        return np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(self._usable)] & self._usable

    def _in_mask(self, token: int) -> bool:
        if not 0 <= token < self._vocabulary.end or not self._vocabulary.pieces[token] or token in self._reserved:
            return False
        if self._mask is not None:
            return bool(self._mask[token >> 3] >> (token & 7) & 1)
        return self._accepted([token])

    def _after(self, token: int) -> _Progress | None:
        """The state after `token`, or None. The last result is cached, since a token is checked and then pushed."""
        if self._tried is None or self._tried[0] != token:
            self._tried = (token, self._advance(self._vocabulary.pieces[token]) if self._in_mask(token) else None)
        return self._tried[1]

    def _advance(self, piece: bytes) -> _Progress | None:
        now = self._now
        state = self._planner.advance(now.state, piece)
        if state is None:
            return None
        closing = self._planner.closing(state)
        if closing != b"" and now.closing and now.closing.startswith(piece):
            return _Progress(state, now.closing[len(piece) :], now.verified)
        return None if closing is None and self._has_dead_ends else _Progress(state, closing)

    def _too_deep(self, token: int, after: _Progress) -> bool:
        if self._planner.depth(after.state) <= max(MAX_NESTING, self._planner.depth(self._now.state)):
            return False
        return not (self._now.closing or b"").startswith(self._vocabulary.pieces[token])

    def _verified(self, before: list[int], progress: _Progress) -> tuple[int, ...] | None:
        plan = None if progress.closing is None else self._speller.spell(progress.closing)
        if plan is not None and not progress.verified:
            progress.verified = self._accepted([*before, *plan, self._vocabulary.end])
        return plan if progress.verified else None

    def _accepted(self, tokens: list[int]) -> bool:
        accepted = self._matcher.validate_tokens(tokens)
        self._check()
        return accepted == len(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise invalid(self._field, f" is too complex ({first_line(self._matcher.get_error())}): simplify it")


def _is_narrow(mask: bytes) -> bool:
    return len(mask) - mask.count(0) <= NARROW and int.from_bytes(mask).bit_count() <= NARROW

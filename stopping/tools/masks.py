"""Compute token masks inside a tool call: the tokens that the `Reader` would accept next.

In markup few tokens are valid, and they are found exactly, by running the reader over the sorted vocabulary as over a
trie. Inside a value that would take far longer than a step. There the search is cut short, or llguidance's mask for the
JSON so far is used, or everything is allowed. Such a mask may allow a token that the reader rejects. A model seldom
samples one, and `Masks.narrowed` handles it when it does.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Set
from functools import lru_cache
from heapq import heappop, heappush
from math import inf

import numpy as np
from numpy.typing import NDArray

from stopping.formats import FormatVocabulary
from stopping.formats.matchers import Matcher
from stopping.formats.memo import Memo
from stopping.formats.originals import begin_matcher
from stopping.formats.states import Done, InKey, InScalar
from stopping.tools.patterns import Read
from stopping.tools.program import FIRST_SPECIAL, FreeText
from stopping.tools.reader import Arguments, Mode, Reader, State, Thread, is_in_string

Bits = NDArray[np.uint8]

# Where the JSON allows no more tokens than this, the reader can be asked about them all.
_FEW_TOKENS = 1500
# How many token prefixes are expanded for a mask that is not cached. Plain markup needs fewer.
_EFFORT = 24
_EVERY_BYTE, _BETWEEN_VALUES = frozenset(range(256)), frozenset(b'{}[],:" \t\n\r-0123456789tfn')
_DOUBTFUL = re.compile(rb"""[\x00-\x1f"\\<>']""")
# Markup is the same in every call, so its masks are kept, up to this many bytes.
_KNOWN: Memo[Bits] = Memo(len, 32 << 20)


class _Tokens:
    """The ordinary tokens in byte order, so that those which begin alike lie together."""

    def __init__(self, vocabulary: FormatVocabulary) -> None:
        ordered = sorted((piece, token) for token, piece in enumerate(vocabulary.pieces) if piece)
        self.pieces, self.ids = [piece for piece, _ in ordered], [token for _, token in ordered]
        self._size = len(vocabulary.usable) * 8
        # Tokens for which JSON's mask is wrong inside markup: JSON would escape them, or they may begin a marker.
        self.doubtful = self.bits([token for piece, token in ordered if _DOUBTFUL.search(piece)])
        self.blank = self.bits([token for piece, token in ordered if piece.isspace()])
        self.everything = self.bits(list(range(vocabulary.end)))
        self.branches = lru_cache(maxsize=4096)(self._branches)

    def bits(self, tokens: list[int]) -> Bits:
        flags = np.zeros(self._size, np.bool_)
        flags[tokens] = True
        return np.packbits(flags, bitorder="little")

    def end_of(self, start: bytes, low: int, high: int) -> int:
        """Where the tokens that begin with `start` end. No token holds the byte 0xFF."""
        return bisect_left(self.pieces, start + b"\xff", low, high)

    def _branches(self, start: bytes, low: int, high: int) -> dict[int, tuple[int, int]]:
        """For each byte that follows `start`, the range of its tokens. All in `low:high` are longer than `start`."""
        found = {}
        while low < high:
            longer = self.pieces[low][: len(start) + 1]
            end = self.end_of(longer, low, high)
            found[longer[-1]], low = (low, end), end
        return found


_tokens_of = lru_cache(maxsize=4)(_Tokens)


class Masks:
    """Computes one generation's masks, for one thread at a time. A `barred` token is allowed only as markup."""

    def __init__(self, reader: Reader, vocabulary: FormatVocabulary, barred: frozenset[int]) -> None:
        self._reader, self._vocabulary, self._tokens = reader, vocabulary, _tokens_of(vocabulary)
        special = reader.vocabulary.special
        self._specials_as_text = self._tokens.bits([t for t in special - barred if reader.vocabulary.pieces[t]])
        self.everything, self.blank = self._tokens.everything, self._tokens.blank
        # A matcher for one tool's JSON, and the bytes that it has been given.
        self._matching: tuple[Arguments, Matcher, bytes] | None = None

    def mask(self, state: State) -> Bits:
        """A superset of the tokens that continue one of the state's threads. The caller sets the end tokens' bits."""
        state = State(Mode.BOUND, state.threads)
        keys = tuple(map(_key, state.threads))
        if None in keys or any(self._wide(state)):
            return self._find(state, _EFFORT)
        return _KNOWN.get((self._reader.identity, keys), lambda: self._find(state, inf))

    def narrowed(self, mask: Bits, state: State, token: int, thorough: bool) -> Bits:
        """`mask` without the rejected `token` and all that share its invalid prefix.

        With `thorough`, every token is checked, so the result is exact.
        """
        reader, tokens, piece = self._reader, self._tokens, self._vocabulary.pieces[token]
        if thorough and state.mode is Mode.BOUND:
            mask = mask & (self._walk(state) | ~self._vocabulary.usable)
        refused, place = [token], state
        for length, byte in enumerate(piece, 1):
            if (following := reader.step(place, byte)) is None or not reader.can_close(place := following):
                low = bisect_left(tokens.pieces, piece[:length])
                refused += tokens.ids[low : tokens.end_of(piece[:length], low, len(tokens.pieces))]
                break
        return mask & ~tokens.bits(refused)

    def _find(self, state: State, effort: float) -> Bits:
        reader, vocabulary, wide = self._reader, self._vocabulary, list(self._wide(state))
        markup = [t for t in reader.program.specials if reader.step(state, FIRST_SPECIAL + t)]
        bits = self._tokens.bits(markup)
        if not wide:
            return bits | self._walk(state, effort)
        (thread, part), *others = wide
        is_text = isinstance(part, FreeText)
        if (is_text and not (thread.arguments and thread.arguments.tool.enforced)) or others:
            return bits | vocabulary.usable | self._specials_as_text
        allowed, is_free = self._json_mask(thread), is_in_string(thread)
        if is_free:
            bits |= self._specials_as_text
        if part is Read.JSON:
            return bits | allowed
        if not is_free and int.from_bytes(allowed.tobytes()).bit_count() <= _FEW_TOKENS:
            return bits | self._walk(state, effort)
        bits |= allowed | self._tokens.doubtful
        return bits if is_free and is_text else bits | self._walk(state, effort, only_markup=True)

    def _wide(self, state: State) -> Iterator[tuple[Thread, Read | FreeText]]:
        """The next parts that may accept most of the vocabulary, namely free text and JSON, each with its thread."""
        for thread in state.threads:
            for steps, node in thread.node.readings:
                is_wide = isinstance(part := node.part, Read | FreeText) and part is not Read.NAME
                if is_wide and (ready := self._reader.take(steps, thread)) and not isinstance(ready.place, Done):
                    assert isinstance(part, Read | FreeText)
                    yield ready, part

    def _walk(self, state: State, effort: float = inf, only_markup: bool = False) -> Bits:
        """The tokens that the reader accepts. With `only_markup`, just those that begin with markup.

        The prefix that most tokens share is expanded first. After `effort` expansions, every token under a prefix that
        is valid so far is allowed.
        """
        reader, tokens, found = self._reader, self._tokens, list[int]()
        todo = [(0, b"", state, 0, len(tokens.pieces))]
        while todo:
            _, start, state, low, high = heappop(todo)
            if state.mode is not Mode.BOUND or effort <= 0:
                found += tokens.ids[low:high]
                continue
            while low < high and tokens.pieces[low] == start:
                found.append(tokens.ids[low])
                low += 1
            if low == high:
                continue
            if only_markup and not start:
                # A space begins half of all tokens, and the wide part of the mask has them already.
                hopeful = self._next_bytes(state, only_markup=True) - {ord(" ")}
            else:
                hopeful = self._next_bytes(state)
            effort -= 1
            branches = tokens.branches(start, low, high)
            for byte in branches.keys() & hopeful:
                if following := reader.step(state, byte):
                    low, high = branches[byte]
                    heappush(todo, (low - high, start + bytes((byte,)), following, low, high))
        return tokens.bits(found)

    def _next_bytes(self, state: State, only_markup: bool = False) -> Set[int]:
        """A superset of the bytes that the reader accepts next."""
        found: set[int] = set()
        for thread in state.threads:
            for steps, node in thread.node.readings:
                if node.part is Read.NAME:
                    found |= self._reader.name_bytes(thread)
                elif node.symbols is not None:
                    if not node.symbols <= found and self._reader.take(steps, thread):
                        found |= node.symbols
                elif not only_markup and (ready := self._reader.take(steps, thread)):
                    if isinstance(node.part, FreeText) or isinstance(ready.place, InScalar | InKey):
                        return _EVERY_BYTE
                    found |= _BETWEEN_VALUES
        return found

    def _json_mask(self, thread: Thread) -> Bits:
        """llguidance's mask after the thread's JSON. If the schema is past its limits, the reader alone judges."""
        vocabulary, arguments, text = self._vocabulary, thread.arguments, thread.json
        assert arguments
        if self._matching is None or self._matching[0] is not arguments:
            self._matching = arguments, begin_matcher(arguments.rules.lark, vocabulary), b""
        _, matcher, given = self._matching
        if not matcher.is_error():
            shared = len(given) if text.startswith(given) else _shared_length(given, text)
            if shared < len(given):
                matcher.rollback(len(given) - shared)
            matcher.consume_tokens([vocabulary.first_byte + byte for byte in text[shared:]])
            self._matching = arguments, matcher, text
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(vocabulary.usable)]
        return vocabulary.usable if matcher.is_error() else bits & vocabulary.usable


def _key(thread: Thread) -> Hashable | None:
    """A cache key for what the thread can read next, or None in the middle of its arguments."""
    if thread.place is None or isinstance(thread.place, Done) or (len(thread.recent) <= 2 and not thread.earlier):
        json = None if isinstance(thread.place, Done) else thread.recent
        return thread.node, thread.name, thread.owes_call, thread.place is None, json
    return None


def _shared_length(one: bytes, other: bytes) -> int:
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    return size - (difference.bit_length() + 7) // 8

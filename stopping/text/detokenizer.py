"""Incremental detokenization, at a cost for each token that does not grow with the output.

Text is returned as soon as it forms whole characters. Invalid bytes become U+FFFD, exactly as with Python's
`errors="replace"`. Special tokens are never pushed, so a character's bytes may lie on both sides of one.
"""

from __future__ import annotations

from codecs import utf_8_decode
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Protocol

from stopping.text.vocabulary import Vocabulary

REPLACEMENT = "\ufffd"
# How many earlier tokens a general decoder is shown, and how many in a row may complete no character.
WINDOW = 8


class Detokenizer(Protocol):
    # The bytes of half a character, where tokens have exact bytes.
    pending: bytes

    def push(self, token: int) -> str:
        """The text that `token` completes."""

    def flush(self) -> str:
        """Drop the bytes of an incomplete character, and return U+FFFD if there were any."""


def detokenizer_after(vocabulary: Vocabulary, prompt: Sequence[int]) -> Detokenizer:
    if vocabulary.decode is None:
        return _Bytes(vocabulary)
    before = list(islice((token for token in reversed(prompt) if token not in vocabulary.special), WINDOW))
    return _Window(vocabulary.decode, before[::-1])


class _Bytes:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._pieces, self._texts = vocabulary.pieces, vocabulary.texts
        self.pending = b""

    def push(self, token: int) -> str:
        text = self._texts[token]
        if text is None or self.pending:
            data = self.pending + self._pieces[token]
            text, used = utf_8_decode(data, "replace", False)
            self.pending = data[used:]
        return text

    def flush(self) -> str:
        pending, self.pending = self.pending, b""
        return pending.decode(errors="replace")


class _Window:
    """For decoders in which a token's text depends on its neighbours. It decodes a window and returns what is new."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: list[int]) -> None:
        self._decode, self.pending = decode, b""
        self._shown = self._waited = 0
        self._settle(before)

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(REPLACEMENT)
        self._waited = 0 if len(whole) > self._shown else self._waited + 1
        if len(whole) < len(text) and self._waited < WINDOW:
            fresh, self._shown = whole[self._shown :], max(self._shown, len(whole))
            return fresh
        return self.flush()

    def flush(self) -> str:
        fresh = self._pending_text()[self._shown :]
        self._settle(self._before + self._pending)
        return fresh

    def _pending_text(self) -> str:
        text = self._decode(self._before + self._pending)
        return text[len(self._prefix) :] if text.startswith(self._prefix) else self._decode(self._pending)

    def _settle(self, tokens: list[int]) -> None:
        self._before = tokens[-WINDOW:]
        self._prefix = self._decode(self._before)
        # A window that opens inside a character would spoil the bytes that follow.
        while self._prefix.startswith(REPLACEMENT) and len(self._before) > 1:
            self._before = self._before[1:]
            self._prefix = self._decode(self._before)
        self._pending: list[int] = []
        self._shown = self._waited = 0

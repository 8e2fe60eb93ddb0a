"""A model's vocabulary as llguidance sees it, and the fewest tokens that spell a closing text."""

from __future__ import annotations

import json
from copy import copy
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from stopping.errors import invalid
from stopping.formats.limits import PARSER_LIMITS
from stopping.text.vocabulary import Vocabulary


class FormatVocabulary:
    """A vocabulary prepared for llguidance. It is costly to build, so build one for each model and share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if vocabulary.decode is not None:
            raise invalid(
                "format",
                " needs a tokenizer whose tokens are fixed bytes (byte-level BPE or SentencePiece), "
                "and this model's are not: leave format unset",
            )
        # Empty for a token that no document may hold. 0xFF is in no UTF-8, and is llguidance's mark of a special token.
        self.pieces = tuple(
            b"" if token in vocabulary.special or b"\xff" in piece else piece
            for token, piece in enumerate(vocabulary.pieces)
        )
        # llguidance gets a made-up end token past the model's tokens, because the real end tokens vary by request.
        self.end = len(self.pieces)
        # After that comes one more token for each byte, by which a matcher can be given any text.
        self.first_byte = self.end + 1
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Pieces(self.pieces)), slices=LLTokenizer.json_slices())
        usable = np.zeros(-(-self.end // 32) * 32, np.bool_)
        usable[: self.end] = [bool(piece) for piece in self.pieces]
        self.usable = np.packbits(usable, bitorder="little")
        # Maps every prefix of a token's bytes to the tokens with exactly those bytes, latest first. So SentencePiece's
        # raw byte tokens, which have low ids, are the last choice.
        self.by_start: dict[bytes, tuple[int, ...]] = {}
        for token, piece in enumerate(self.pieces):
            for length in range(1, len(piece)):
                self.by_start.setdefault(piece[:length], ())
            self.by_start[piece] = (token, *self.by_start.get(piece, ()))

    def matcher(self, lark: str) -> LLMatcher:
        # llguidance's forcing would allow only one tokenization of text that the grammar fixes.
        grammar = {"grammars": [{"lark_grammar": f'{lark}\n%llguidance {{"no_forcing": true}}\n'}]}
        return LLMatcher(self._tokenizer, json.dumps(grammar), log_level=0, limits=PARSER_LIMITS)


@lru_cache(maxsize=16)
def token_bits(tokens: frozenset[int], size: int) -> NDArray[np.uint8]:
    """A mask of `size` bytes, with those of the tokens that it has room for. It is shared, so never change it."""
    flags = np.zeros(8 * size, np.bool_)
    flags[[token for token in tokens if 0 <= token < 8 * size]] = True
    return np.packbits(flags, bitorder="little")


class _Pieces:
    """What llguidance asks of a tokenizer."""

    bos_token_id = None

    def __init__(self, pieces: tuple[bytes, ...]) -> None:
        self.tokens = [piece or b"\xff<%d>" % token for token, piece in enumerate((*pieces, b""))]
        self.tokens += [bytes((byte,)) for byte in range(0xFF)]
        self.eos_token_id = len(pieces)

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing tokenizes.


class Speller:
    """Encodes closing texts in the fewest tokens, without the `reserved` tokens.

    Successive closings mostly share a suffix, so the search runs from the end and its results are kept. Every suffix of
    an encoding is itself the encoding of its bytes, which is why a plan shrinks by one with each of its tokens.
    """

    def __init__(self, vocabulary: FormatVocabulary, reserved: frozenset[int]) -> None:
        self._by_start, self._reserved = vocabulary.by_start, reserved
        self.missing = bytes(b for b in range(256) if reserved.issuperset(self._by_start.get(bytes((b,)), ())))
        self._text = b""
        # For the last n bytes of the text: how many tokens, the first of them, and the bytes left after it.
        self._best: list[tuple[int, int, int] | None] = [(0, -1, 0)]

    def copy(self) -> Speller:
        other = copy(self)
        other._best = self._best.copy()
        return other

    def count(self, text: bytes) -> int | None:
        self._study(text)
        best = self._best[len(text)]
        return best and best[0]

    def spell(self, text: bytes) -> tuple[int, ...] | None:
        self._study(text)
        tokens, left = [], len(text)
        while left and (best := self._best[left]):
            _, token, left = best
            tokens.append(token)
        return None if left else tuple(tokens)

    def _study(self, text: bytes) -> None:
        if self._text.endswith(text):
            return
        size = min(len(text), len(self._text))
        difference = int.from_bytes(text[len(text) - size :], "little") ^ int.from_bytes(
            self._text[len(self._text) - size :], "little"
        )
        shared = size - (difference.bit_length() + 7) // 8
        self._text = text
        del self._best[shared + 1 :]
        for start in reversed(range(len(text) - shared)):
            best = None
            for end in range(start + 1, len(text) + 1):
                tokens = self._by_start.get(text[start:end])
                if tokens is None:
                    break
                after = self._best[len(text) - end]
                if tokens and after and (best is None or after[0] < best[0]):
                    for token in tokens:
                        if token not in self._reserved:
                            best = (after[0] + 1, token, len(text) - end)
                            break
            self._best.append(best)

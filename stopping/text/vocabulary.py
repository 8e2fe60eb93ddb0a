"""The bytes that each token stands for.

With byte-level BPE and SentencePiece, a token has the same bytes wherever it appears, so the text is exactly the
tokens' bytes, joined. Any other decoder is kept as a function, which is called on a few tokens at a time.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_RAW_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """The bytes of every token, and which tokens are special. Build one for each model, and share it.

    `pieces[token]` is a token's bytes, or a special token's spelling. `special` lists the special tokens, whose text is
    hidden. Give `decode`, a function from tokens to text, only if a token's text depends on its neighbours. Formats and
    tools are then unavailable.
    """

    def __init__(
        self,
        pieces: Iterable[bytes],
        special: Iterable[int] = (),
        decode: Callable[[Sequence[int]], str] | None = None,
    ) -> None:
        self.pieces = tuple(pieces)
        self.special = frozenset(special)
        self.decode = decode
        # None where a token is not whole characters.
        self.texts = tuple(_whole_text(piece) for piece in self.pieces)
        self.special_by_spelling = {self.pieces[t].decode(): t for t in sorted(self.special) if self.pieces[t]}
        longest_first = sorted(self.special_by_spelling, key=len, reverse=True)
        self.special_spelling = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Of two tokens with the same bytes the later wins: SentencePiece lists its raw bytes first.
        self.plain_by_piece = {p: t for t, p in enumerate(self.pieces) if p and t not in self.special}
        self.longest_piece = max(map(len, self.pieces), default=0)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, size: int | None = None) -> Vocabulary:
        """Read a `tokenizers.Tokenizer`, or a fast tokenizer from transformers.

        `size` is the model's number of logits, which may differ from the tokenizer's number of tokens.
        """
        tokenizer = getattr(tokenizer, "backend_tokenizer", tokenizer)
        added = tokenizer.get_added_tokens_decoder()
        spellings = {token: spelling for spelling, token in tokenizer.get_vocab().items()}
        size = max(spellings) + 1 if size is None else size
        special = {token for token, entry in added.items() if entry.special and token < size}
        steps = _decoder_steps(json.loads(tokenizer.decoder.__getstate__())) if tokenizer.decoder else []
        byte_level = [step["type"] for step in steps] == ["ByteLevel"]
        read = _byte_level_piece if byte_level else _sentencepiece_reader(steps)

        def piece(token: int) -> bytes:
            spelling: str = spellings.get(token, "")
            literal = token in special or (byte_level and token in added)
            return spelling.encode() if literal or read is None else read(spelling)

        return cls(map(piece, range(size)), special, None if read else partial(_decode_with, tokenizer))

    def __len__(self) -> int:
        return len(self.pieces)

    def spell(self, data: bytes, without: Collection[int] = ()) -> tuple[int, ...] | None:
        """The fewest ordinary tokens whose bytes are exactly `data`, or None if there are no such tokens."""
        # best[i] is (count, first token, where that token ends) for data[i:].
        best: dict[int, tuple[int, int, int]] = {len(data): (0, -1, -1)}
        for start in reversed(range(len(data))):
            for end in range(min(len(data), start + self.longest_piece), start, -1):
                token = self.plain_by_piece.get(data[start:end])
                if token is None or end not in best or token in without:
                    continue
                if start not in best or best[end][0] + 1 < best[start][0]:
                    best[start] = (best[end][0] + 1, token, end)
        if 0 not in best:
            return None
        tokens, at = [], 0
        while at < len(data):
            _, token, at = best[at]
            tokens.append(token)
        return tuple(tokens)


def _whole_text(piece: bytes) -> str | None:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return None


def _decode_with(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=False))


def _decoder_steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] != "Sequence":
        return [decoder]
    return [step for inner in decoder["decoders"] for step in _decoder_steps(inner)]


def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's byte alphabet: printable bytes stand for themselves, and the others are numbered from U+0100."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = [value for value in range(256) if value not in printable]
    return {chr(value): value for value in printable} | {chr(256 + n): value for n, value in enumerate(others)}


_BYTE_LEVEL = _byte_level_alphabet()


def _byte_level_piece(spelling: str) -> bytes:
    try:
        return bytes(map(_BYTE_LEVEL.__getitem__, spelling))
    except KeyError:
        return spelling.encode()


def _sentencepiece_reader(steps: list[dict[str, Any]]) -> Callable[[str], bytes] | None:
    """A function from a token's spelling to its bytes, if the decoder only restores spaces and raw bytes."""
    space, raw_bytes, fused = None, False, False
    for step in steps:
        match step:
            case {"type": "Metaspace", "replacement": mark} if space is None:
                space = mark
            case {"type": "Replace", "pattern": {"String": mark}, "content": " "} if space is None and len(mark) == 1:
                space = mark
            case {"type": "ByteFallback"} if not fused:
                raw_bytes = True
            case {"type": "Fuse"}:
                fused = True
            case {"type": "Strip", "content": " ", "stop": 0} if fused:
                pass  # It strips a space only at the start of a text, and an output follows a prompt.
            case _:
                return None
    if space is None:
        return None

    def read(spelling: str) -> bytes:
        raw = raw_bytes and _RAW_BYTE.fullmatch(spelling)
        return bytes.fromhex(raw[1]) if raw else spelling.replace(space, " ").encode()

    return read

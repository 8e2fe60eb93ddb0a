"""Detokenizes a long list a slice at a time, since a tokenizer needs over a hundred bytes for each token."""

from __future__ import annotations

from collections.abc import Sequence

from tokenizers import Tokenizer

from service.threads import stop_if_abandoned
from stopping import Vocabulary

SLICE_TOKENS = 1 << 14
# A decoder treats the first token of a text differently, so a slice is read after these, whose text is then dropped.
_LEADING_TOKENS = 8


def decode(tokenizer: Tokenizer, vocabulary: Vocabulary, tokens: Sequence[int], size: int = SLICE_TOKENS) -> str:
    """The text that the tokenizer gives all of the tokens at once, special ones included."""

    def may_begin_slice(token: int) -> bool:
        """Bytes are decoded together with the bytes before them."""
        piece = vocabulary.pieces[token]
        return bool(piece) and piece[0] & 0xC0 != 0x80 and not tokenizer.id_to_token(token).startswith("<0x")

    beginners = set(filter(may_begin_slice, set(tokens))) if len(tokens) > size else set()
    texts: list[str] = []
    start, leading = 0, list[int]()
    while start < len(tokens):
        stop_if_abandoned()
        end = next((at for at in range(start + size, len(tokens)) if tokens[at] in beginners), len(tokens))
        read = [*leading, *tokens[start:end]]
        # Only the batch form lets go of the GIL.
        before, text = tokenizer.decode_batch([leading, read], skip_special_tokens=False)
        texts.append(text[len(before) :])
        start, leading = end, [token for token in read if vocabulary.pieces[token]][-_LEADING_TOKENS:]
    return "".join(texts)

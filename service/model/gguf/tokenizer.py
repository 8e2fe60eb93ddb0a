"""A `tokenizers.Tokenizer` from a GGUF file's tokens: byte-level BPE, or SentencePiece's BPE."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from service.errors import CannotStart
from service.model.gguf.pretokenizers import PreTokenizer
from service.model.gguf.token_list import SPECIAL, TokenList, TokenType
from stopping.errors import excerpt

MERGES, SCORES = "tokenizer.ggml.merges", "tokenizer.ggml.scores"
SPACE = "▁"


def byte_level_tokenizer(tokens: TokenList, merges: Sequence[str], pre: PreTokenizer) -> Tokenizer:
    _restore_white_space(tokens)
    ids = _ids(tokens)
    tokenizer = Tokenizer(models.BPE(ids, list(_pairs(merges, ids)), ignore_merges=pre.whole_words))
    if pre.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    _add_tokens(tokenizer, tokens)
    return tokenizer


def sentencepiece_tokenizer(
    tokens: TokenList, scores: Sequence[float], space_first: bool, doubles_space: bool
) -> Tokenizer:
    """`space_first` puts a space before a text and after each added token, and `doubles_space` even where one is."""
    ids = _ids(tokens)
    unknown = next(iter(tokens.of_types({TokenType.UNKNOWN})), "<unk>" if "<unk>" in ids else None)
    model = models.BPE(ids, _merges_by_score(tokens, scores), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    if space_first and doubles_space:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if space_first else "never", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if space_first else steps)
    _add_tokens(tokenizer, tokens)
    return tokenizer


def restore_user_defined(tokens: TokenList, scores: Sequence[float]) -> None:
    """Gemma has runs of white space and HTML tags as tokens that are taken whole, before any pieces are joined.

    The converter types them as text unless tokenizer_config.json lists them, which transformers 5 no longer does.
    SentencePiece gives them a score of 0, and the pieces that it learned -0 and below.
    """
    if not any(scores):
        return
    taken = set(tokens.spellings)
    for token, (spelling, score) in enumerate(zip(tokens.spellings, scores, strict=True)):
        if tokens.types[token] == TokenType.NORMAL and score == 0 and math.copysign(1, score) > 0:
            tokens.types[token] = TokenType.USER_DEFINED
        # Added tokens are matched before normalizing, so they must be spelled with real spaces.
        if tokens.types[token] == TokenType.USER_DEFINED and (spaced := spelling.replace(SPACE, " ")) not in taken:
            tokens.spellings[token] = spaced


def put_around_texts(tokenizer: Tokenizer, before: int | None, after: int | None) -> None:
    """Have the tokenizer add `before` (BOS) and `after` (EOS) to every text.

    They get placeholder names, since the library would read a `$` or a `:` in a spelling as its own syntax.
    """
    around = {name: token for name, token in (("before", before), ("after", after)) if token is not None}
    if around:
        single = [name for name in ("before", "$A", "after") if name in around or name == "$A"]
        special = [{"id": name, "ids": [t], "tokens": [tokenizer.id_to_token(t)]} for name, t in around.items()]
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=special)


def _ids(tokens: TokenList) -> dict[str, int]:
    return {spelling: token for token, spelling in enumerate(tokens.spellings)}


def _add_tokens(tokenizer: Tokenizer, tokens: TokenList) -> None:
    tokenizer.add_special_tokens([AddedToken(s, normalized=False, special=True) for s in tokens.of_types(SPECIAL)])
    tokenizer.add_tokens([AddedToken(s, normalized=False) for s in tokens.of_types({TokenType.USER_DEFINED})])


def _restore_white_space(tokens: TokenList) -> None:
    """Where a byte's token was also an added one, as Falcon 3's line break is, the converter wrote the byte itself."""
    for token, spelling in enumerate(tokens.spellings):
        if len(spelling) == 1 and spelling <= " " and (byte := chr(256 + ord(spelling))) not in tokens.spellings:
            tokens.spellings[token], tokens.types[token] = byte, TokenType.NORMAL


def _pairs(merges: Sequence[str], ids: dict[str, int]) -> Iterator[tuple[str, str]]:
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left and right):
            raise CannotStart(f"{MERGES} has {excerpt(merge)}, which is not two tokens: convert the model again")
        # A vocabulary that was cut down may still have the merges of the tokens that it lost.
        if left in ids and right in ids and left + right in ids:
            yield left, right


def _merges_by_score(tokens: TokenList, scores: Sequence[float]) -> list[tuple[str, str]]:
    """Derive BPE merges from scores. SentencePiece merges the pair that gives the best piece, leftmost on a tie."""
    if any(map(math.isnan, scores)):
        raise CannotStart(f"{SCORES} has a NaN: convert the model again")
    listed = zip(tokens.spellings, scores, tokens.types, strict=False)
    pieces = {spelling: score for spelling, score, kind in listed if kind == TokenType.NORMAL}
    if len(set(pieces.values())) == 1:
        # A conversion from tokenizer.json has no scores. The pieces are listed best first, but for runs of spaces.
        pieces = {piece: -rank if piece.strip(SPACE) else -math.inf for rank, piece in enumerate(pieces)}
    splits = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in pieces and right in pieces]
    # The longest left side first, so that a run of spaces grows from its start.
    return sorted(merges, key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))

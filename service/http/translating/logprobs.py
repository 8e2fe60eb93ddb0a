"""Log probabilities, in the two forms that OpenAI's protocol has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from stopline.v1 import generation_pb2 as pb
from stopping import Vocabulary
from stopping.text.detokenizer import detokenizer_after

# JSON has no infinity, and this is what OpenAI writes for it.
LEAST = -9999.0


def chat_logprobs(vocabulary: Vocabulary, scores: Iterable[pb.TokenLogprob]) -> dict[str, Any]:
    def entry(score: pb.TokenLogprob) -> dict[str, Any]:
        token = score.token_id
        return {"token": _name(vocabulary, token), "logprob": _value(score), "bytes": list(vocabulary.pieces[token])}

    return {"content": [entry(score) | {"top_logprobs": list(map(entry, score.top))} for score in scores]}


def completion_logprobs(
    vocabulary: Vocabulary, scores: Sequence[pb.TokenLogprob], offsets: list[int], first: int | None = None
) -> dict[str, Any]:
    """`first` is an echoed prompt's first token, which has no score."""
    unscored = [] if first is None else [first]
    tops: list[dict[str, float]] = [{} for _ in scores]
    for top, score in zip(tops, scores, strict=True):
        for other in (*score.top, score):
            top.setdefault(_name(vocabulary, other.token_id), _value(other))
    return {
        "tokens": [_name(vocabulary, token) for token in (*unscored, *(score.token_id for score in scores))],
        "token_logprobs": [None] * len(unscored) + list(map(_value, scores)),
        "top_logprobs": [None] * len(unscored) + tops,
        "text_offset": offsets,
    }


class TextOffsets:
    """Spells tokens one after another, to say at which character each begins."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int] = (), offset: int = 0) -> None:
        self._vocabulary, self._detokenizer, self._offset = vocabulary, detokenizer_after(vocabulary, before), offset

    def spell(self, tokens: Iterable[int], with_special: bool = False) -> tuple[str, list[int]]:
        texts, offsets = [], []
        for token in tokens:
            if token not in self._vocabulary.special:
                texts.append(self._detokenizer.push(token))
            else:
                texts.append(_name(self._vocabulary, token) if with_special else "")
            offsets.append(self._offset)
            self._offset += len(texts[-1])
        return "".join(texts), offsets


def _name(vocabulary: Vocabulary, token: int) -> str:
    text = vocabulary.texts[token]
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in vocabulary.pieces[token]) if text is None else text


def _value(score: pb.TokenLogprob) -> float:
    return max(score.logprob, LEAST)

"""Log probabilities, in the two forms that OpenAI's protocol has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from engine.interface import Score
from service.http.long_json import JsonList, joined, json_list
from stopline.v1 import generation_pb2 as pb
from stopping import Vocabulary
from stopping.text.detokenizer import detokenizer_after

# JSON has no infinity, and this is what OpenAI writes for it.
LEAST = -9999.0


Columns = dict[str, JsonList]


def chat_logprobs(vocabulary: Vocabulary, scores: Sequence[pb.TokenLogprob]) -> dict[str, Any]:
    def entry(score: pb.TokenLogprob) -> dict[str, Any]:
        token, logprob = score.token_id, max(score.logprob, LEAST)
        return {"token": _name(vocabulary, token), "logprob": logprob, "bytes": list(vocabulary.pieces[token])}

    return {"content": json_list(scores, lambda score: entry(score) | {"top_logprobs": list(map(entry, score.top))})}


def completion_logprobs(vocabulary: Vocabulary, scores: Sequence[pb.TokenLogprob], offsets: list[int]) -> Columns:
    return {
        "tokens": json_list(scores, lambda score: _name(vocabulary, score.token_id)),
        "token_logprobs": json_list(scores, lambda score: max(score.logprob, LEAST)),
        "top_logprobs": json_list(
            scores, lambda score: _by_name(vocabulary, [(item.token_id, item.logprob) for item in (*score.top, score)])
        ),
        "text_offset": json_list(offsets),
    }


def prompt_logprobs(
    vocabulary: Vocabulary, prompt: Sequence[int], rows: Sequence[bytes], offsets: list[int]
) -> Columns:
    """As `completion_logprobs`. The first token has no score."""

    def top(index: int) -> dict[str, float]:
        score = Score.unpack(rows[index])
        return _by_name(vocabulary, (*score.top, (prompt[index + 1], score.logprob)))

    return {
        "tokens": json_list(prompt[: len(rows) + 1], partial(_name, vocabulary)),
        "token_logprobs": joined([None], json_list(rows, lambda row: max(Score.unpack(row).logprob, LEAST))),
        "top_logprobs": joined([None], json_list(range(len(rows)), top)),
        "text_offset": json_list(offsets),
    }


class TextOffsets:
    """Decodes tokens one at a time, to find the character offset at which each begins."""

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


def _by_name(vocabulary: Vocabulary, scores: Iterable[tuple[int, float]]) -> dict[str, float]:
    """Log probabilities by token text. Of two tokens with the same text, the first, and so the likelier, is kept."""
    named, texts = dict[str, float](), vocabulary.texts
    for token, logprob in scores:
        # This runs two million times for a long prompt, so it calls no function that it can do without.
        if (name := texts[token] or _name(vocabulary, token)) not in named:
            named[name] = logprob if logprob > LEAST else LEAST
    return named

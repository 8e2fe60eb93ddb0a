"""Drive a document as the server does, with a model that follows a script or one that makes trouble."""

from __future__ import annotations

import json
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from stopping.formats import CompiledFormat, Document, Format, FormatVocabulary, compile_format
from stopping.text.vocabulary import Vocabulary


def sweep(quick: range, long: range) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("seeds", [quick, pytest.param(long, marks=pytest.mark.slow)], ids=["quick", "long"])


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@cache
def smol() -> FormatVocabulary:
    return FormatVocabulary(Vocabulary.from_tokenizer(tokenizer()))


@cache
def single_bytes() -> FormatVocabulary:
    """Token n is the byte n."""
    return FormatVocabulary(Vocabulary(bytes([value]) for value in range(256)))


def compiled(schema: Any) -> CompiledFormat:
    return compile_format(Format("json_schema", json.dumps(schema)))


def after(format: CompiledFormat, text: str | bytes) -> Document:
    document = Document(format, single_bytes())
    for byte in text.encode() if isinstance(text, str) else text:
        document.push(byte)
    return document


def accepts(format: CompiledFormat, text: str) -> bool:
    document = Document(format, single_bytes())
    for byte in text.encode():
        if not document.allows(byte):
            return False
        document.push(byte)
    return document.may_end


def allowed(document: Document) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(document.mask(), np.uint8), bitorder="little"))


@cache
def _tastes(vocabulary: FormatVocabulary) -> list[np.ndarray]:
    tests: list[Callable[[bytes], bool]] = [
        lambda piece: True,
        lambda piece: len(piece) == 1,
        lambda piece: any(byte in b'[{,"' for byte in piece),
        lambda piece: any(byte in b'"]},:' for byte in piece),
        lambda piece: piece in b"\\ udD8c0189-.eE",
        lambda piece: len(piece) == 1 and piece[0] > 127,
        lambda piece: piece.isdigit(),
    ]
    return [np.array([test(piece) for piece in vocabulary.pieces]) for test in tests]


def troublemaker(document: Document, vocabulary: FormatVocabulary, rng: random.Random) -> int:
    """Opens what it can, and likes escapes, halves of characters and long numbers."""
    tokens = allowed(document)
    liked = tokens[rng.choice(_tastes(vocabulary))[tokens]]
    pool = liked if len(liked) else tokens
    token = int(pool[rng.randrange(len(pool))])
    return troublemaker(document, vocabulary, rng) if document.bar(token) else token


def _has_value_at(value: Any, steps: list[str]) -> bool:
    """An object is a tuple of pairs, because the model may repeat a name."""
    if not steps:
        return True
    members = value if isinstance(value, tuple) else enumerate(value) if isinstance(value, list) else ()
    step = steps[0].replace("~1", "/").replace("~0", "~")
    return any(str(name) == step and _has_value_at(inner, steps[1:]) for name, inner in members)


def land(document: Document, vocabulary: FormatVocabulary, budget: int, choose: Callable[[], int]) -> str:
    """Generate to the end, checking the promises about plans on the way."""
    text = b""
    for left in reversed(range(budget)):
        if document.complete:
            break
        token, before = choose(), document.plan()
        assert before is not None
        if not document.fits(token, left):
            if not before:
                break
            if pointer := document.pointer(token):
                closed = text + b"".join(vocabulary.pieces[planned] for planned in before)
                assert _has_value_at(json.loads(closed, object_pairs_hook=tuple), pointer.split("/")[1:]), pointer
            token, left = before[0], len(before) - 1
        document.push(token)
        assert len(document.plan()) <= left
        text += vocabulary.pieces[token]
    assert document.may_end
    return text.decode()


def land_badly(
    format: CompiledFormat, rng: random.Random, spare: int, vocabulary: FormatVocabulary | None = None
) -> str:
    vocabulary = vocabulary or smol()
    document = Document(format, vocabulary)
    return land(document, vocabulary, len(document.plan()) + spare, lambda: troublemaker(document, vocabulary, rng))

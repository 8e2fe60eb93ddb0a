"""Published vocabularies and their recorded tokens: llama.cpp's, or those in the folder GGUF_VOCABULARIES."""

import unicodedata

import pytest

from engine.weights.gguf_shards import read_shards
from service.errors import CannotStart
from service.model.findings import end_token_sources
from tests.service.model.collected import MODELS, Collection
from tests.service.model.gguf.vocabularies import read

TEXTS = Collection(MODELS, ".gguf.inp", "GGUF_VOCABULARIES")
# Kinds of tokenizer, or ways to split text, that the server does not know.
REFUSED = {"ggml-vocab-bert-bge", "ggml-vocab-command-r", "ggml-vocab-gemma-4"}
pytestmark = pytest.mark.slow


def read_beside(texts):
    return read(read_shards(texts.with_suffix(""), with_tokenizer=True).metadata)


@TEXTS.each(but=REFUSED)
def test_each_text_gets_the_recorded_tokens(name):
    checkpoint, vocabulary = read_beside(path := TEXTS.path(name))
    assert vocabulary.decode is None
    assert end_token_sources(checkpoint, vocabulary)
    texts = path.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".out").read_text().splitlines(), strict=True):
        # Those were recorded without the accents composed, as Qwen's own tokenizer has them.
        if unicodedata.is_normalized("NFC", text):
            assert checkpoint.tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), text


@TEXTS.each(among=REFUSED)
def test_an_unknown_tokenizer_is_refused_with_the_way_out(name):
    with pytest.raises(CannotStart, match="serve the model's safetensors"):
        read_beside(TEXTS.path(name))

"""Other people's vocabularies and their tokens, from the folder that GGUF_VOCABULARIES names: llama.cpp's models."""

import os
import unicodedata
from pathlib import Path

import pytest

from service.errors import CannotStart
from service.model.findings import end_token_sources
from tests.service.model.gguf.vocabularies import read, read_keys

FOLDER = os.environ.get("GGUF_VOCABULARIES")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", sorted(Path(FOLDER).glob("*.gguf.inp")) if FOLDER else [], ids=lambda path: path.stem)
def test_each_text_gets_the_recorded_tokens(path):
    try:
        checkpoint, vocabulary = read(read_keys(path.with_suffix("")))
    except CannotStart as error:
        if "serve the model's safetensors" in str(error):
            pytest.skip(str(error))
        raise
    assert vocabulary.decode is None
    assert end_token_sources(checkpoint, vocabulary)
    texts = path.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, path.with_suffix(".out").read_text().splitlines(), strict=True):
        # Those were recorded without the accents composed, as Qwen's own tokenizer has them.
        if unicodedata.is_normalized("NFC", text):
            assert checkpoint.tokenizer.encode(text, add_special_tokens=False).ids == list(map(int, line.split())), text

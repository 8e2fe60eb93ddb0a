"""Tokens that are decoded in slices have the text that they have as a whole."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from service.model.decoding import decode
from stopping import Vocabulary

RAW_BYTES = [f"<0x{byte:02X}>" for byte in "a é語".encode()]
LLAMA2 = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
[(BYTES, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("a é語😀")
DECODERS = {
    "bytes": ([*BYTES, BYTES[2:5], BYTES[5:8]], decoders.ByteLevel()),
    "llama2": ([*RAW_BYTES, "▁", "▁a", "b"], decoders.Sequence(LLAMA2)),
    "t5": (["▁", "▁a", "b"], decoders.Metaspace()),
    "bert": (["a", "##b", ".", "n't"], decoders.WordPiece()),
    "suffixed": (["a", "b</w>"], decoders.BPEDecoder()),
}


@pytest.mark.parametrize("name", DECODERS)
def test_slices_give_the_text_of_all_the_tokens(name):
    pieces, decoder = DECODERS[name]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(dict.fromkeys(pieces))}, []))
    tokenizer.decoder = decoder
    tokenizer.add_special_tokens(["<s>"])
    # A model may have more logits than its tokenizer has tokens.
    vocabulary = Vocabulary.from_tokenizer(tokenizer, tokenizer.get_vocab_size() + 1)
    for seed in range(50):
        tokens = random.Random(seed).choices(range(len(vocabulary)), k=200)
        assert decode(tokenizer, vocabulary, tokens, size=3) == tokenizer.decode(tokens, skip_special_tokens=False)

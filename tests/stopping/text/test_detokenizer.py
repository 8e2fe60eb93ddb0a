"""Text from real tokenizers, a token at a time."""

import random
from functools import cache

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from stopping import Generation, Model, Reason, Rules, Vocabulary
from stopping.text.detokenizer import detokenizer_after

TEXTS = [
    " The quick brown fox doesn't jump, does it? It is 3.14 (or so).",
    " naïve café  — “quoted”\n\n\tindented\r\n",
    " 終わりです。これは日本語の長い文章で、一文字が複数のトークンになります 🌍👩‍👩‍👧 done",
]
EXACT = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small", "byte fallback"]
GENERAL = ["google-bert/bert-base-uncased", "suffix", "no decoder", "wrapped byte level", "wrapped byte fallback"]


def trained(model, pre_tokenizer, decoder, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    tokenizer.train_from_iterator(TEXTS[:1], trainers.BpeTrainer(vocab_size=330, show_progress=False, **options))
    return tokenizer


@cache
def load(name):
    # A step that changes nothing here, and that the vocabulary does not know.
    wrapping = [decoders.Replace("never said", "")] if name.startswith("wrapped") else []
    if name.endswith("byte fallback"):
        raw = [f"<0x{value:02X}>" for value in range(256)]
        seen = trained(models.BPE(), pre_tokenizers.Metaspace(), None)
        vocab = {spelling: token for token, spelling in enumerate([*raw, *sorted(seen.get_vocab())])}
        merges = [(a, b) for a in vocab for b in vocab if a + b in vocab]
        tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps + wrapping)
    elif name == "wrapped byte level":
        tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), *wrapping])
    elif name == "suffix":
        tokenizer = trained(models.BPE(), pre_tokenizers.Whitespace(), decoders.BPEDecoder(), end_of_word_suffix="</w>")
    elif name == "no decoder":
        tokenizer = trained(models.BPE(), pre_tokenizers.Whitespace(), None)
    else:
        tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return tokenizer, Vocabulary.from_tokenizer(tokenizer)


def encode(name, text):
    tokenizer, vocabulary = load(name)
    return [token for token in tokenizer.encode(text, add_special_tokens=False).ids if token not in vocabulary.special]


def after_prompt(name, tokens):
    """What the tokenizer itself adds to the prompt's text."""
    tokenizer, prompt = load(name)[0], encode(name, "The fox")
    return prompt, tokenizer.decode(prompt + tokens).removeprefix(tokenizer.decode(prompt))


@pytest.mark.parametrize("name", EXACT + GENERAL)
def test_the_text_is_what_the_tokenizer_decodes(name):
    vocabulary = load(name)[1]
    assert (vocabulary.decode is None) == (name in EXACT)
    for text in TEXTS:
        prompt, expected = after_prompt(name, tokens := encode(name, text))
        detokenizer = detokenizer_after(vocabulary, prompt)
        assert "".join(map(detokenizer.push, tokens)) == expected
        assert detokenizer.flush() == ""


@pytest.mark.parametrize("name", [name for name in EXACT + GENERAL if "byte fallback" not in name])
def test_random_tokens_read_as_the_tokenizer_reads_them(name):
    rng, vocabulary = random.Random(0), load(name)[1]
    plain = sorted(set(range(len(vocabulary))) - vocabulary.special)
    halves = [token for token in plain if vocabulary.texts[token] is None] or plain
    for _ in range(60):
        prompt, expected = after_prompt(name, tokens := [rng.choice(rng.choice([plain, halves])) for _ in range(20)])
        detokenizer = detokenizer_after(vocabulary, prompt)
        assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == expected


@pytest.mark.parametrize("name", EXACT + GENERAL)
def test_a_stop_from_anywhere_in_the_text_cuts_it_there(name):
    rng, model = random.Random(0), Model(load(name)[1], frozenset(), 4096)
    prompt, text = after_prompt(name, tokens := encode(name, "".join(TEXTS)))
    for _ in range(25):
        stop = text[rng.randrange(len(text)) :][: rng.randint(1, 9)]
        progress = Generation(model, Rules(stop_strings=(stop,)), prompt).advance(tokens)
        assert (progress.text, progress.finish.reason) == (text[: text.index(stop)], Reason.STOP_STRING)


def test_a_leading_space_survives_sentencepiece():
    assert detokenizer_after(load("byte fallback")[1], []).push(encode("byte fallback", "fox")[0]).startswith(" ")


def test_a_long_run_of_tokens_that_each_end_inside_a_character_is_read_exactly():
    pieces = [b"x", b"\xe7", b"\xb5\x82\xe7", b"\xb5\x82"]
    vocabulary = Vocabulary(pieces, (), lambda tokens: b"".join(pieces[t] for t in tokens).decode(errors="replace"))
    assert "".join(map(detokenizer_after(vocabulary, [0]).push, [1, *[2] * 30, 3])) == "終" * 31


def test_logits_beyond_the_tokenizer_say_nothing():
    tokenizer, vocabulary = load("byte fallback")
    padded = Vocabulary.from_tokenizer(tokenizer, len(vocabulary) + 3)
    assert detokenizer_after(padded, []).push(len(padded) - 1) == ""

"""Published checkpoints say, token for token, what float32 transformers says."""

import pytest
from tokenizers import Tokenizer

from tests.engine.driving import (
    TOLERANCE,
    engine_for,
    error,
    generate,
    in_chunks,
    logits_of,
    overbooked,
    reference,
    tokens_of,
)
from tests.published import WEIGHTS, folder_of
from tests.running import SMOL

GPT2 = "openai-community/gpt2"
PROMPTS = [
    "The three laws of motion, as Newton first wrote them down, are",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "Once upon a time, in a village by the sea, there lived a keeper of lighthouses who had never once seen a ship",
    "1, 2, 3, 4, 5, 6,",
]
COUNT = 24


@pytest.mark.parametrize(
    ("name", "backend"),
    [(SMOL, "kernels"), *(pytest.param(name, "torch", marks=pytest.mark.slow) for name in (GPT2, SMOL))],
)
def test_greedy_tokens_are_transformers_alone_and_in_a_busy_batch(name, backend):
    folder = folder_of(name, *WEIGHTS)
    tokenizer, model = Tokenizer.from_file(str(folder / "tokenizer.json")), reference(folder)
    prompts = [tokenizer.encode(prompt).ids for prompt in PROMPTS]
    engine = engine_for(folder, backend, kv_cache_tokens=128, step_tokens=16, prefix_caching=False)

    together = [tokens_of(outputs) for outputs in generate(overbooked(engine), prompts, COUNT)]
    assert engine.scheduler.preemptions > 0
    assert tokens_of(generate(engine, prompts[:1], COUNT)[0]) == together[0]
    for prompt, tokens in zip(prompts, together, strict=True):
        # One pass is enough: each token must be the likeliest after those before it.
        assert logits_of(model, prompt + tokens)[len(prompt) - 1 : -1].argmax(axis=1).tolist() == tokens
    assert error(in_chunks(engine.backend, prompts[2], (9, 1)), logits_of(model, prompts[2])) < TOLERANCE

"""Load back ends and engines, drive them, and ask float32 transformers what the answer should be."""

import json

import numpy as np
import torch
import transformers

from engine.backend import NO_STATE, Chunk, blocks_for
from engine.interface import Constraint, Sampling, Scoring
from engine.loading import Options, load_backend, load_engine

BACKENDS = ["kernels", "torch"]
# The largest error in any logit, as a share of the largest logit. docs/models.md states it.
TOLERANCE = 5e-5
FREE, GREEDY, UNSCORED = Constraint(), Sampling(temperature=0), Scoring()

torch.set_num_threads(1)


def backend_for(folder, name, threads=1, blocks=64):
    backend = load_backend(Options(str(folder), backend=name, device="cpu", threads=threads), lambda news: None)
    backend.allocate(blocks, states=4)
    return backend


def engine_for(folder, name, **options):
    options = {"kv_cache_tokens": 512} | options
    return load_engine(Options(str(folder), backend=name, device="cpu", threads=1, **options), lambda news: None)


def reference(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)


@torch.inference_mode()
def logits_of(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(2, 250, count).tolist()


def in_chunks(backend, tokens, sizes, company=True):
    """Every token's logits, computed in chunks of those sizes, in scattered blocks, behind another sequence."""
    blocks, rows, start = list(range(2 * blocks_for(len(tokens)) + 1, 2, -2)), [], 0
    for size in (*sizes, len(tokens) - sum(sizes)):
        others = [Chunk(random_tokens(size % 30 + 1, size), 0, [0, 2], 0)] if company else []
        own = Chunk(tokens[start : start + size], start, blocks, size, 1 if start else NO_STATE, [(size, 1)])
        rows.append(backend.forward([*others, own]).copy())
        start += size
    return np.concatenate(rows)


def error(got, want):
    return float(np.abs(got - want).max() / np.abs(want).max())


def assert_matches_transformers(folder, name, length=140):
    tokens = random_tokens(length)
    got = in_chunks(backend_for(folder, name), tokens, (50, 1, 1, 70, 1))
    assert error(got, logits_of(reference(folder), tokens)) < TOLERANCE


def generate(engine, prompts, count, sampling=GREEDY, scoring=UNSCORED):
    """Run the prompts together, in lock step. Returns what the engine gave for each."""
    results = [[] for _ in prompts]
    for request, prompt in enumerate(prompts):
        engine.admit(request, prompt, len(prompt), sampling, scoring)
        engine.grant(request, len(prompt), (FREE,))
    while (step := engine.step()) is not None:
        for result in step:
            results[result.request].append(result)
            if len(results[result.request]) < count:
                engine.renew(result.request)
            else:
                engine.release(result.request)
    return results


def overbooked(engine):
    """As after many short answers: no room is set aside for a long one, so there will be preemptions."""
    engine.scheduler._usual_length = 0
    return engine


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop} | changes))

"""However a sequence came about, the engine scores it as transformers scores the finished text."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.backend import Chunk
from engine.interface import Failed, Sampling, Score, Scoring
from tests.engine.driving import (
    BACKENDS,
    FREE,
    GREEDY,
    TOLERANCE,
    backend_for,
    engine_for,
    error,
    generate,
    in_chunks,
    logits_of,
    overbooked,
    random_tokens,
    reference,
    tokens_of,
)
from tests.random_models import build

pytestmark = pytest.mark.parametrize("backend", BACKENDS)

SCORED = Scoring(output=True, top=5)
# Outside the range of random_tokens.
POISON = 255


@pytest.fixture(scope="module")
def model(tiny_llama):
    return reference(tiny_llama)


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """A model that one token turns to NaN."""
    file = build(tmp_path_factory.mktemp("poisoned")) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    tensors["lm_head.weight"][POISON] = 0
    save_file(tensors, file)
    return file.parent


def assert_scored_right(model, tokens, scores):
    """`scores` are those of the last tokens."""
    rows = torch.from_numpy(logits_of(model, tokens)).log_softmax(1).numpy()[-len(scores) - 1 : -1]
    for row, token, score in zip(rows, tokens[-len(scores) :], scores, strict=True):
        assert score.logprob == pytest.approx(row[token], abs=1e-4)
        assert [logprob for _, logprob in score.top] == pytest.approx(np.sort(row)[::-1][:5], abs=1e-4)


def greedy(model, tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[-count:]


def next_output(engine):
    while (results := engine.step()) == []:
        pass
    return results[0]


@pytest.mark.parametrize("right", [0, 2, 5])
def test_a_draft_is_kept_for_as_long_as_it_is_right(tiny_llama, model, backend, right):
    engine, prompt = engine_for(tiny_llama, backend), random_tokens(29)
    want = greedy(model, prompt, 7)
    draft = [*want[:right], *(token ^ 1 for token in want[right:5])]
    engine.admit(0, prompt, 29, GREEDY, SCORED)
    engine.grant(0, 29, (FREE,) * 6, draft=tuple(draft))
    first = next_output(engine)
    engine.renew(0)
    second = next_output(engine)
    assert list(first.tokens + second.tokens) == want[: right + 2]
    assert_scored_right(model, prompt + want[: right + 2], first.scores + second.scores)


@pytest.mark.parametrize("seed", range(3))
def test_rollback_forced_tokens_drafts_and_running_ahead_leave_no_trace(tiny_llama, model, backend, seed):
    engine, random = engine_for(tiny_llama, backend, kv_cache_tokens=160, step_tokens=16), np.random.default_rng(seed)
    texts = {request: random_tokens(20) + random_tokens(request + 5, request) for request in range(4)}
    floors = {request: len(text) for request, text in texts.items()}
    for request, text in texts.items():
        engine.admit(request, text, len(text), Sampling(temperature=1, seed=request), SCORED)
        engine.grant(request, len(text), (FREE,))
    while texts:
        for output in engine.step():
            request, text = output.request, texts[output.request]
            text += output.tokens
            assert_scored_right(model, text, output.scores)
            if len(text) > 90:
                engine.release(request)
                del texts[request]
            elif random.random() < 0.4:
                engine.renew(request)
            else:
                # A grant settles what it keeps, and only what came after can be taken back.
                position = int(random.integers(floors[request], len(text) + 1))
                forced, draft = (tuple(random.integers(2, 250, random.integers(6)).tolist()) for _ in range(2))
                text[position:] = forced
                floors[request] = len(text)
                agreeing = [token if random.random() < 0.7 else FREE for token in draft]
                engine.grant(request, position, (*agreeing, FREE), forced, draft)
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.used_blocks == 0


def test_a_cached_prefix_gives_the_same_scores(tiny_llama, model, backend):
    engine, prompt = engine_for(tiny_llama, backend), random_tokens(40)
    turn = prompt + tokens_of(generate(engine, [prompt], 12)[0]) + random_tokens(9, 1)
    [outputs] = generate(engine, [turn], 4, scoring=SCORED)
    assert outputs[0].cached == 48
    assert_scored_right(model, turn + tokens_of(outputs), [output.scores[0] for output in outputs])


def test_prompt_scores_survive_chunking_and_preemption(tiny_llama, model, backend):
    engine, prompt = engine_for(tiny_llama, backend, kv_cache_tokens=128, step_tokens=4), random_tokens(80)
    # The older request grows until it needs the blocks of the younger, whose prompt is then half scored.
    outputs = generate(overbooked(engine), [random_tokens(15, 1), prompt], 48, scoring=Scoring(prompt=True, top=5))[1]
    assert engine.scheduler.preemptions > 0
    assert [len(output.prompt_scores) for output in outputs[:2]] == [79, 0]
    assert_scored_right(model, prompt, list(map(Score.unpack, outputs[0].prompt_scores)))


def test_nan_left_in_reused_blocks_harms_nobody(poisoned, backend):
    loaded, tokens = backend_for(poisoned, backend, blocks=16), random_tokens(70)
    want = logits_of(reference(poisoned), tokens)
    assert np.isnan(loaded.forward([Chunk([POISON] * 256, 0, range(16), 256)])).all()
    assert error(in_chunks(loaded, tokens, (3, 1, 1, 20, 1, 1)), want) < TOLERANCE
    loaded.forward([Chunk(tokens[:3], 0, [12], 0), Chunk(tokens[:5], 0, [14], 0)])
    together = loaded.forward([Chunk(tokens[3:4], 3, [12], 1), Chunk(tokens[5:6], 5, [14], 1)])
    assert error(together, want[[3, 5]]) < TOLERANCE


def test_logits_that_are_not_finite_fail_that_request_only(poisoned, backend):
    engine, prompt = engine_for(poisoned, backend), random_tokens(20)
    before, [fault], after = generate(engine, [prompt, [5, POISON, 6], prompt], 5)
    assert isinstance(fault, Failed)
    assert tokens_of(before) == tokens_of(after) == greedy(reference(poisoned), prompt, 5)
    assert engine.scheduler.used_blocks == 0


@pytest.mark.parametrize("step_tokens", [256, 24])
def test_a_failed_request_does_not_spoil_the_prefix_that_it_shares(poisoned, backend, step_tokens):
    engine, prefix = engine_for(poisoned, backend, step_tokens=step_tokens), random_tokens(17)
    [[fault]] = generate(engine, [[*prefix, POISON, *prefix]], 1)
    [[output]] = generate(engine, [prefix], 1)
    assert isinstance(fault, Failed)
    assert not isinstance(output, Failed)

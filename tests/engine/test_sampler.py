import numpy as np
import pytest
import torch
from transformers import generation

from engine import sampler
from engine.interface import Constraint, Sampling
from engine.sampler import NothingAllowed, sample, score

pytestmark = pytest.mark.filterwarnings("error")

FREE = Constraint()
LOGITS = np.random.default_rng(0).normal(0, 2, 50).astype(np.float32)
BEST = int(LOGITS.argmax())
PROMPT, OUTPUT = [BEST, 1, 2], [3, 3, 3, BEST, 7]
TINY = float(np.finfo(np.float32).smallest_subnormal)
SETTINGS = [
    {},
    {"temperature": 0.4},
    {"temperature": 3.0},
    {"top_k": 7},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.0, "frequency_penalty": -0.7},
    {"logit_bias": ((4, 5.0), (BEST, -100.0))},
    {"temperature": 1.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.2, "presence_penalty": 0.5},
]


def mask_of(tokens):
    return np.packbits(np.isin(np.arange(len(LOGITS)), tokens), bitorder="little").tobytes()


def draw(constraint=FREE, logits=LOGITS, temperature=0.0, **settings):
    return sample(logits, Sampling(temperature, **settings), constraint, PROMPT + OUTPUT, len(PROMPT))


def probabilities(logits, sampling, allowed=None):
    """By transformers' own processors. It has no presence or frequency penalty, so those follow OpenAI's formula."""
    history, scores = torch.tensor([PROMPT + OUTPUT]), torch.tensor(logits, dtype=torch.float64)[None]
    scores = generation.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(history, scores)
    for token in set(OUTPUT):
        scores[0, token] -= sampling.presence_penalty + sampling.frequency_penalty * OUTPUT.count(token)
    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
    if allowed is not None:
        scores[0, ~np.isin(np.arange(len(logits)), allowed)] = -torch.inf
    for processor in (
        generation.TemperatureLogitsWarper(sampling.temperature),
        generation.TopKLogitsWarper(sampling.top_k or len(logits)),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ):
        scores = processor(history, scores)
    return scores.softmax(1)[0].numpy()


@pytest.mark.parametrize("allowed", [None, range(0, 50, 3)])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_a_draw_inverts_transformers_distribution_in_token_order(settings, allowed):
    settings = {"temperature": 1.0} | settings
    sums = probabilities(LOGITS, Sampling(**settings), allowed).cumsum()
    constraint = Constraint(mask=allowed and mask_of(allowed))
    for seed in range(300):
        uniform = sampler.random_fraction(seed, len(PROMPT + OUTPUT))
        assert draw(constraint, **settings, seed=seed)[0] == np.searchsorted(sums, uniform)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(varying):
    count, want = 4000, probabilities(LOGITS, Sampling(temperature=2.0))
    cases = [(index, 1) if varying == "seed" else (1, index) for index in range(count)]
    drawn = [sample(LOGITS, Sampling(temperature=2.0, seed=seed), FREE, [0] * at, at)[0] for seed, at in cases]
    # Chi-squared with 49 degrees of freedom passes 85 once in a thousand times.
    assert ((np.bincount(drawn, minlength=50) - count * want) ** 2 / (count * want)).sum() < 85


def test_the_random_numbers_never_change():
    assert [sampler.random_fraction(0, 0), sampler.random_fraction(2**64 - 1, 1000)] == [
        0.0564663990004608,
        0.40328320318158783,
    ]


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-52])
def test_the_ends_of_the_range_never_pick_a_forbidden_token(monkeypatch, uniform):
    monkeypatch.setattr(sampler, "random_fraction", lambda seed, position: uniform)
    assert draw(Constraint(mask=mask_of([10, 20])), temperature=1.0)[0] == (20 if uniform else 10)


@pytest.mark.parametrize("settings", [{"temperature": 1e-6}, {"top_k": 1}, {"top_p": TINY}, {"min_p": 1.0}], ids=str)
def test_the_narrowest_settings_are_greedy(settings):
    assert {draw(**{"temperature": 1.0} | settings, seed=seed)[0] for seed in range(50)} == {BEST}


def test_any_mix_of_extreme_settings_picks_an_allowed_token():
    extremes = {
        "temperature": [0.0, 1e-6, 1.0, 1e6],
        "top_k": [0, 1, 49, 2**32 - 1],
        "top_p": [0.0, TINY, 1 - 2**-24, 1.0],
        "min_p": [0.0, TINY, 1.0],
        "repetition_penalty": [1e-6, 1.0, 1e6],
        "presence_penalty": [-1e6, 0.0, 1e6],
        "frequency_penalty": [-1e6, 0.0, 1e6],
        "logit_bias": [(), ((3, 100.0), (9, -100.0))],
        "seed": [0, 5, 2**64 - 1],
    }
    random, constraint = np.random.default_rng(0), Constraint(mask=mask_of([3, 7, 9, 11]), banned=(11,))
    for _ in range(3000):
        settings = {name: values[random.integers(len(values))] for name, values in extremes.items()}
        assert draw(constraint, LOGITS * 100, **settings)[0] in (3, 7, 9)


def test_top_k_breaks_a_tie_by_the_lower_token_and_top_p_keeps_all_that_tie():
    level = np.zeros(8, np.float32)
    assert {draw(logits=level, temperature=1.0, top_k=2, seed=seed)[0] for seed in range(99)} == {0, 1}
    assert {draw(logits=level, temperature=1.0, top_p=0.25, seed=seed)[0] for seed in range(99)} == set(range(8))


def test_a_top_p_of_zero_keeps_one_token_even_in_a_tie_or_under_a_mask():
    level, masked = np.zeros(8, np.float32), Constraint(mask=mask_of([10, 20]))
    assert {draw(logits=level, temperature=1.0, top_p=0.0, seed=seed)[0] for seed in range(20)} == {0}
    assert {draw(masked, temperature=9.0, top_p=0.0, seed=seed) for seed in range(20)} == {draw(masked, temperature=0)}


def test_a_mask_reports_when_it_overrules_the_model():
    assert draw(Constraint(mask=mask_of([BEST, 5]))) == (BEST, False)
    assert draw(Constraint(mask=mask_of([5]))) == (5, True)


def test_a_short_mask_forbids_the_tokens_past_its_end():
    assert draw(Constraint(mask=b"\x04"), temperature=1.0) == (2, True)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_constraint_that_leaves_nothing_is_an_error(temperature):
    with pytest.raises(NothingAllowed):
        draw(Constraint(mask=mask_of([5]), banned=(5,)), temperature=temperature)


def test_sampling_leaves_the_logits_as_they_were():
    logits = LOGITS.copy()
    draw(Constraint(mask_of([1, 2, 3]), (1,), ((2, 1.0),)), logits, temperature=1.0, repetition_penalty=2.0)
    assert (logits == LOGITS).all()


def test_scores_are_the_models_own_log_probabilities():
    want = torch.from_numpy(LOGITS).log_softmax(0)
    got = score(LOGITS, 4, 3, (1, 2))
    assert got.logprob == pytest.approx(want[4].item(), abs=1e-5)
    assert [token for token, _ in got.top] == want.topk(3).indices.tolist()
    assert got.watched_probability == pytest.approx(want[1:3].exp().sum().item(), rel=1e-5)
    assert len(score(LOGITS, 4, 99, ()).top) == 50

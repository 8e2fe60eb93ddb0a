"""The torch back end's logits, sampled where they are."""

import pytest

from engine.choosing import Chooser
from engine.gpu.sampled import sampled_on_device
from engine.interface import Sampling, Score, Scoring
from engine.loading import Options, start_engine
from engine.transformers.backend import TorchBackend
from tests.engine.driving import generate, random_tokens, reference, tokens_of
from tests.engine.gpu.device import DEVICE
from tests.engine.hybrids import build_hybrid

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return TorchBackend(reference(build_hybrid(tmp_path_factory.mktemp("hybrid"))).to(DEVICE), DEVICE)


def answers(backend):
    engine = start_engine(backend, Options("", kv_cache_tokens=256, step_tokens=12, max_running=4), lambda news: None)
    sampling, scoring = Sampling(top_p=0.9, repetition_penalty=1.3, seed=1), Scoring(output=True, prompt=True)
    results = generate(engine, [random_tokens(20), random_tokens(3, 1)], 4, sampling, scoring)
    scores = [s for each in results for o in each for s in (*map(Score.unpack, o.prompt_scores), *o.scores)]
    return list(map(tokens_of, results)), [score.logprob for score in scores]


@pytest.mark.slow
def test_the_device_chooses_as_the_host_does_and_fetches_no_logits(own, monkeypatch):
    tokens, logprobs = answers(own)
    backend, fetched, forward = sampled_on_device(own, 4, pytest.fail), [], own.forward
    monkeypatch.setattr(own, "forward", lambda chunks: fetched.append(chunks) or forward(chunks))
    assert answers(backend) == (tokens, pytest.approx(logprobs, abs=1e-4))
    assert len(fetched) == 1, "only the warm-up"


def test_the_host_samples_if_the_device_cannot(own, monkeypatch):
    def fail(*_):
        raise RuntimeError("no compiler")

    news = []
    monkeypatch.setattr("engine.gpu.sampling.DeviceSampler.choose", fail)
    assert not isinstance(sampled_on_device(own, 4, news.append), Chooser)
    assert news == ["warning: sampling on the device failed its check (no compiler), so the host will sample"]


def test_the_cache_is_not_offered_the_memory_that_sampling_takes(own, monkeypatch):
    monkeypatch.setattr("engine.gpu.checks.check_sampling", lambda *_: None)
    monkeypatch.setattr(own, "free_memory", lambda: 1 << 30)
    assert 0 < sampled_on_device(own, 4, pytest.fail).free_memory() < (1 << 30) - 4 * 4 * own.vocabulary_size

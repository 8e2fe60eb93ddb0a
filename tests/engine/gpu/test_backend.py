import random
from functools import partial

import numpy as np
import pytest

from tests.engine.driving import GREEDY, overbooked

pytest.importorskip("triton")

import torch
import transformers

from engine import loading, sizing
from engine.backend import BLOCK, CannotServe, Chunk
from engine.core import Engine
from engine.gpu import attention, backend, graphs, opening, sampling
from engine.gpu.model import DeviceModel
from engine.gpu.reading import read_stored
from engine.gpu.staging import Download, Staging
from engine.interface import Capabilities, Constraint, Sampled, Sampling, Score, Scoring
from engine.loading import Options, load_backend, start_engine
from engine.models.families import read_config, read_spec
from engine.scheduler import Scheduler
from engine.weights.safetensors import list_tensors
from tests import random_models
from tests.engine.gpu.device import DEVICE, LOGIT_TOLERANCE
from tests.gguf_files import convert

TOKENS = random.Random(0).choices(range(256), k=60)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("gpu-llama"), max_position_embeddings=64)


def load(folder, report, max_running=1):
    tensors = list_tensors(folder)
    model = DeviceModel(
        read_spec(read_config(folder), tensors, False), partial(read_stored, tensors), DEVICE, torch.float32
    )
    return backend.TritonBackend(model, 32, max_running, report)


class Reference:
    """transformers in float32, with no cache: a block only remembers its tokens."""

    def __init__(self, folder):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.vocabulary_size = self._model.config.vocab_size
        self._tokens = {}

    @torch.no_grad()
    def logits(self, tokens):
        return self._model(torch.tensor([tokens])).logits[0].numpy()

    def forward(self, chunks):
        rows = []
        for chunk in chunks:
            slots = [(chunk.blocks[p // BLOCK], p % BLOCK) for p in range(chunk.start + len(chunk.tokens))]
            self._tokens.update(zip(slots[chunk.start :], chunk.tokens, strict=True))
            rows.append(self.logits([self._tokens[slot] for slot in slots])[len(slots) - chunk.wanted :])
        return np.concatenate(rows)


def logits_in_steps(served):
    """Of TOKENS[10:40], through a prefill in two parts, a padded draft, and a decode beside another's prefill."""
    own, other = [3, 0, 2], [1]
    return np.concatenate(
        [
            served.forward([Chunk(TOKENS[:10], 0, own, 0)]),
            served.forward([Chunk(TOKENS[10:36], 10, own, 26)]),
            served.forward([Chunk(TOKENS[36:39], 36, own, 3)]),
            served.forward([Chunk(TOKENS[50:], 0, other, 0), Chunk(TOKENS[39:40], 39, own, 1)]),
        ]
    )


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"head_dim": 24, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        pytest.param("mistral", {"sliding_window": 20, "dtype": "float16"}, marks=pytest.mark.slow),
        pytest.param("qwen2", {"tie_word_embeddings": True, "dtype": "float32"}, marks=pytest.mark.slow),
    ],
)
def test_logits_are_those_of_transformers(family, config, tmp_path, replays):
    folder = random_models.build(tmp_path, family, max_position_embeddings=64, **config)
    served = load(folder, pytest.fail, max_running=2)
    served.allocate(4)
    replays.clear()
    np.testing.assert_allclose(logits_in_steps(served), Reference(folder).logits(TOKENS)[10:40], atol=LOGIT_TOLERANCE)
    assert replays == [4]


def test_bfloat16_passes_its_checks_and_stays_close(folder, replays):
    tensors, news = list_tensors(folder), []
    served = opening.open_backend(read_spec(read_config(folder), tensors, False), tensors, DEVICE, 32, 1, news.append)
    served.allocate(4)
    assert not [line for line in news if "warning" in line]
    want = Reference(folder).logits(TOKENS)[10:40]
    assert np.linalg.norm(logits_in_steps(served) - want) < 0.05 * np.linalg.norm(want)


def play(engine, continuation):
    """Three requests in too small a cache, then a fourth that finds its prefix there. Returns each one's outputs."""
    requests = {
        0: (TOKENS[:30], GREEDY, Constraint(), Scoring(output=True, prompt=True, top=2)),
        1: (TOKENS[30:45], Sampling(0.9, 30, 0.9, frequency_penalty=0.5, seed=4), Constraint(b"\x55" * 30), Scoring()),
        2: (TOKENS[45:], Sampling(0, repetition_penalty=1.4), Constraint(banned=(3,)), Scoring(True, watched=(1, 2))),
        3: (TOKENS[:20], GREEDY, Constraint(), Scoring(output=True)),
    }
    outputs, lengths = {request: [] for request in requests}, {}

    def admit(request):
        prompt, settings, constraint, scoring = requests[request]
        engine.admit(request, prompt, len(prompt), settings, scoring)
        engine.grant(request, len(prompt), (constraint,))
        lengths[request] = 0

    for request in range(3):
        admit(request)
    while results := engine.step() or len(engine):
        for output in results if isinstance(results, list) else ():
            assert isinstance(output, Sampled)
            request = output.request
            outputs[request].append(output)
            lengths[request] += len(output.tokens)
            if lengths[request] >= (6 if request == 0 else 3):
                engine.release(request)
                if request == 0:
                    admit(3)
            elif (request, lengths[request]) == (0, 1):
                engine.grant(0, 31, (Constraint(),) * 3, draft=(continuation[1], continuation[2] ^ 1))
            else:
                engine.renew(request)
    return outputs


def test_the_engine_says_what_it_would_with_transformers(folder, replays, monkeypatch):
    reference, continuation = Reference(folder), []
    for _ in range(3):
        continuation.append(int(reference.logits(TOKENS[:30] + continuation)[-1].argmax()))
    want = play(overbooked(Engine(reference, Scheduler(4, 20, 3), 64)), continuation)

    served = load(folder, pytest.fail, max_running=2)
    served.allocate(4)
    engine, transfers, send, step = Engine(served, Scheduler(4, 20, 3), 64), [], Staging.send, Engine.step
    monkeypatch.setattr(Staging, "send", lambda *given: transfers.append("up") or send(*given))
    monkeypatch.setattr(sampling, "Download", lambda values: transfers.append("down") or Download(values))
    monkeypatch.setattr(Engine, "step", lambda self: transfers.append("step") or step(self))
    replays.clear()
    got = play(overbooked(engine), continuation)

    assert engine.scheduler.preemptions
    assert replays
    assert got[0][1].tokens == tuple(continuation[1:])
    assert got[3][0].cached == BLOCK
    assert transfers[:-1] == ["step", "up", "up", "down"] * (len(transfers) // 4)
    for request, outputs in want.items():
        for ours, theirs in zip(got[request], outputs, strict=True):
            assert (ours.tokens, ours.overruled) == (theirs.tokens, theirs.overruled)
            both = ([*output.scores, *map(Score.unpack, output.prompt_scores)] for output in (ours, theirs))
            for a, b in zip(*both, strict=True):
                assert (a.logprob, a.watched_probability) == pytest.approx((b.logprob, b.watched_probability), abs=1e-3)
                assert dict(a.top) == pytest.approx(dict(b.top), abs=1e-3)


def test_a_step_too_large_for_the_staging_buffer_runs_eagerly(folder, replays):
    served = load(folder, pytest.fail)
    served.allocate(1)
    replays.clear()
    logits = served.forward([Chunk(TOKENS[:1], 0, [0] * 300_000, 1)])
    np.testing.assert_allclose(logits, Reference(folder).logits(TOKENS[:1]), atol=LOGIT_TOLERANCE)
    assert not replays


def first_token(served):
    engine = Engine(served, Scheduler(1, 16, 1), 16)
    engine.admit(0, TOKENS[:2], 2, GREEDY, Scoring())
    engine.grant(0, 2, (Constraint(),))
    return engine.step()[0].tokens[0]


@pytest.mark.parametrize("fault", ["raises", "does nothing", "ignores new input"])
def test_a_bad_graph_is_dropped_with_a_warning(fault, folder, monkeypatch):
    class Recorder:
        def record(self, run):
            if fault == "raises":
                raise RuntimeError("operation not permitted when stream is capturing")
            recorded = run().clone()
            return lambda: fault == "does nothing" or run().copy_(recorded)

    monkeypatch.setattr(graphs, "Recorder", Recorder)
    news = []
    served = load(folder, news.append)
    served.allocate(1)
    assert [line.split(" (")[0] for line in news] == ["warning: CUDA graphs failed their check"]
    assert first_token(served) == Reference(folder).logits(TOKENS[:2])[-1].argmax()


@pytest.fixture
def seeming_gpu(monkeypatch):
    """Loading finds a GPU. Without a real one the model stays on the CPU, and the torch back end is only named."""
    opened = opening.open_backend
    monkeypatch.setattr(loading, "_has_cuda", lambda: True)
    monkeypatch.setattr(opening, "open_backend", lambda model, tensors, _, *rest: opened(model, tensors, DEVICE, *rest))
    monkeypatch.setattr(loading, "_load_torch", lambda options, checkpoint, device, *_: f"torch on {device}")


@pytest.mark.parametrize("attend", [lambda spec, qkv, *_: qkv[:, :64], lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_bad_kernel_leaves_the_model_to_torch_with_a_warning(attend, folder, seeming_gpu, monkeypatch):
    monkeypatch.setattr(attention, "attend", attend)
    news = []
    assert load_backend(Options(str(folder)), news.append) == "torch on cuda"
    assert any(line.startswith("warning: the Triton kernels failed their check") for line in news)


def test_a_gpu_takes_the_triton_back_end_and_gives_the_cache_its_free_memory(folder, seeming_gpu, replays, monkeypatch):
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    options = Options(str(folder), device="cuda", max_running=1)
    served = load_backend(options, print)
    assert served.name == "triton"
    assert served.capabilities == Capabilities(cheap_rows=16, batch_invariant=False, accelerated=True)
    assert load_backend(Options(str(folder), backend="torch"), print) == "torch on cuda"
    served.free_memory = lambda: sizing.HEADROOM + 50_005 * served.cache_bytes_per_token
    for max_running, tokens in [(3, 3 * 64), (1000, 50_000)]:
        engine = start_engine(served, Options(str(folder), max_running=max_running), print)
        assert engine.scheduler.total_blocks * BLOCK == tokens


def test_another_family_takes_torch_unless_triton_was_asked_for(tmp_path, seeming_gpu):
    folder = str(random_models.build(tmp_path, hidden_act="gelu"))
    assert load_backend(Options(folder), print) == "torch on cuda"
    with pytest.raises(CannotServe, match=r"its activation is gelu.*--backend torch"):
        load_backend(Options(folder, backend="triton"), print)


@pytest.mark.parametrize("device", ["auto", "cpu", "cuda"])
def test_the_triton_back_end_is_refused_without_a_gpu(device, folder, monkeypatch):
    monkeypatch.setattr(loading, "_has_cuda", lambda: False)
    with pytest.raises(CannotServe, match=r"GPU only|no CUDA device"):
        load_backend(Options(str(folder), backend="triton", device=device), print)


def test_a_quantized_file_is_widened_with_a_warning(folder, tmp_path, seeming_gpu, replays, monkeypatch):
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    news = []
    served = load_backend(Options(str(convert(folder, tmp_path / "model.gguf", "Q8_0")), max_running=1), news.append)
    assert any(line.startswith("warning: on a GPU quantized weights are widened") and "GB" in line for line in news)
    served.allocate(1)
    got, want = served.forward([Chunk(TOKENS[:9], 0, [0], 9)]), np.asarray(Reference(folder).logits(TOKENS[:9]))
    assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


def test_a_gguf_file_is_never_left_to_torch(folder, tmp_path, seeming_gpu, monkeypatch):
    monkeypatch.setattr(opening, "check_kernels", lambda *_: 1 / 0)
    with pytest.raises(CannotServe, match=r"failed their check.*--device cpu"):
        load_backend(Options(str(convert(folder, tmp_path / "model.gguf"))), print)

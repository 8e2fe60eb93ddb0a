"""Recurrent states on the torch back end. `tests/engine/test_scenarios.py` drives them through the engine."""

from collections import Counter

import numpy as np
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backend import NO_STATE, CannotServe, Chunk
from engine.interface import Failed
from engine.transformers import recurrent
from engine.transformers.backend import TorchBackend
from tests.engine.driving import (
    TOLERANCE,
    assert_matches_transformers,
    backend_for,
    engine_for,
    error,
    generate,
    in_chunks,
    logits_of,
    random_tokens,
    reference,
)
from tests.engine.hybrids import DENSE, HEADS, HYBRIDS, MIXTURE, build_hybrid
from tests.random_models import SMALL, build

# Outside the range of random_tokens.
POISON = 255
TOKENS = random_tokens(150)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A hybrid that one token turns to NaN."""
    file = build_hybrid(tmp_path_factory.mktemp("hybrid")) / "model.safetensors"
    tensors = load_file(file)
    next(tensor for name, tensor in tensors.items() if "embed_tokens" in name)[POISON] = torch.nan
    save_file(tensors, file)
    return file.parent


@pytest.fixture(scope="module")
def want(folder):
    return logits_of(reference(folder), TOKENS)


@pytest.fixture(scope="module")
def backend(folder):
    return backend_for(folder, "torch")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.__name__] += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", HYBRIDS)
def test_each_hybrid_gives_transformers_logits(tmp_path, family):
    assert_matches_transformers(build_hybrid(tmp_path, family), "torch")


def test_the_text_half_of_a_multimodal_qwen_is_served(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = SMALL | DENSE | {"vocab_size": 300}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert_matches_transformers(tmp_path, "torch")


@pytest.mark.parametrize("family", ["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"])
@pytest.mark.slow
def test_a_hybrid_whose_attention_is_indexed_is_refused_in_one_line(tmp_path, family):
    indexer = {"n_heads": 2, "kv_heads": 1, "head_dim": 32, "budget": 16, "compress_ratio": 4}
    config = (DENSE if family == "qwen4_text" else MIXTURE) | {f"indexer_{k}": v for k, v in indexer.items()}
    with pytest.raises(CannotServe, match=r"\Athe model has indexed_attention layers.*\Z"):
        backend_for(build(tmp_path, family, **config), "torch")


def test_a_state_can_be_saved_after_any_token(backend, want):
    counts = [1, 2, 3, 64, 64, 65, 140]
    backend.allocate(16, states=len(counts))
    backend.forward([Chunk(TOKENS, 0, range(10), 0, saves=[(count, slot) for slot, count in enumerate(counts)])])
    for slot, count in enumerate(counts):
        got = backend.forward([Chunk(TOKENS[count : count + 5], count, range(10), 5, slot)])
        assert error(got, want[count : count + 5]) < TOLERANCE


@pytest.mark.parametrize("gathered", [1 << 24, 20_000])
def test_chunks_of_any_lengths_can_start_from_one_state(backend, want, monkeypatch, gathered):
    monkeypatch.setattr(recurrent, "MOST_GATHERED_ON_CPU", gathered)
    lengths = [1, 70, 3, 1, 8, 130, 1, 2, 20]
    backend.allocate(100, states=10)
    backend.forward([Chunk(TOKENS[:16], 0, [0], 0, saves=[(16, 0)])])
    blocks = [[0, *range(1 + 10 * index, 11 + 10 * index)] for index in range(len(lengths))]
    each = list(zip(lengths, blocks, range(1, 10), strict=True))
    got = backend.forward([Chunk(TOKENS[16 : 16 + n], 16, own, n, 0, [(n, slot)]) for n, own, slot in each])
    assert error(got, np.concatenate([want[16 : 16 + n] for n in lengths])) < TOLERANCE
    got = backend.forward([Chunk([TOKENS[16 + n]], 16 + n, own, 1, slot, [(1, slot)]) for n, own, slot in each])
    assert error(got, want[[16 + n for n in lengths]]) < TOLERANCE


@pytest.mark.parametrize("length", [1, 3, 70])
def test_nan_in_a_neighbour_or_left_in_a_slot_harms_nobody(backend, want, length):
    backend.allocate(24, states=3)
    backend.forward([Chunk([POISON] * 384, 0, range(24), 0, saves=[(384, slot) for slot in range(3)])])
    for start in (0, length):
        own = Chunk(TOKENS[start : start + length], start, range(10), length, 1 if start else NO_STATE, [(length, 1)])
        before = Chunk([POISON] * (length + length // 2), 0, range(10, 17), 1, saves=[(1, 0)])
        got = backend.forward([before, own, Chunk([POISON] * length, 0, range(17, 24), 1, saves=[(length, 2)])])
        assert np.isnan(got[[0, -1]]).all()
        assert error(got[1:-1], want[start : start + length]) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 4], ids=["decoding", "with drafts"])
def test_a_step_takes_as_many_operations_for_many_requests_as_for_few(backend, tokens):
    backend.allocate(32, states=64)
    counts = []
    for requests in (2, 32):
        chunks = [Chunk([5] * tokens, 0, [n], tokens, saves=[(1, n), (tokens, 32 + n)]) for n in range(requests)]
        backend.forward(chunks)
        with Operations() as operations:
            backend.forward(chunks)
        counts.append(operations.counts)
    assert counts[0] == counts[1]
    # On a GPU, each of these would wait for the device.
    assert not [name for name in counts[0] if name.startswith(("item", "_local_scalar_dense", "nonzero"))]


def test_a_slot_is_float32_and_takes_memory_only_once_it_is_used(backend):
    keys, values = 2 * 16, 4 * 32
    assert backend.state_bytes == 2 * 4 * (3 * (2 * keys + values) + HEADS["linear_key_head_dim"] * values)
    before = psutil.Process().memory_info().rss
    backend.allocate(1, states=1_000_000_000 // backend.state_bytes)
    backend.forward([Chunk([5], 0, [0], 1, saves=[(1, 7)])])
    assert psutil.Process().memory_info().rss - before < 50_000_000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_as_near_to_float32_as_in_transformers(folder, backend, want, dtype):
    model = reference(folder).to(dtype)
    with torch.inference_mode():
        own = model(torch.tensor([TOKENS]), use_cache=False).logits[0].float().numpy()
    halved = TorchBackend(model, "cpu")
    halved.allocate(32, states=2)
    assert halved.state_bytes == backend.state_bytes
    got = in_chunks(halved, TOKENS, (50, 1, 1, 70, 1))
    assert np.linalg.norm(got - want) < 1.5 * np.linalg.norm(own - want)


def test_a_model_whose_states_are_not_kept_is_refused_at_start_up(folder, monkeypatch):
    rule = recurrent.delta_rule
    monkeypatch.setattr(recurrent, "delta_rule", lambda *args: rule(*args[:5], torch.zeros_like(args[5]), args[6]))
    with pytest.raises(CannotServe, match="its logits differ from its own"):
        backend_for(folder, "torch")


def test_cudnn_computes_no_attention(folder):
    model, allowed = reference(folder), []
    model.register_forward_pre_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()))
    TorchBackend(model, "cpu")
    assert len(allowed) > 1
    assert not any(allowed)


def test_a_failed_request_leaves_no_spoiled_snapshot(folder):
    engine, prefix = engine_for(folder, "torch", step_tokens=24), random_tokens(17)
    [[fault]] = generate(engine, [[*prefix, POISON, *prefix]], 1)
    assert isinstance(fault, Failed)
    assert not any(isinstance(generate(engine, [prefix], 1)[0][0], Failed) for _ in range(3))

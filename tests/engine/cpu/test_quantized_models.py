"""Whole models with quantized weights, or a 16-bit cache."""

import hashlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from engine import machine
from engine.backend import CannotServe, Chunk
from engine.cpu import host, packing
from engine.cpu.quantized import QUANTIZED
from engine.cpu.quantizing import quantize
from engine.loading import Options, load_backend
from engine.models.gguf import read_gguf
from tests.engine.driving import error, in_chunks, logits_of, random_tokens, reference
from tests.gguf_files import WIDE, convert
from tests.random_models import build

TOKENS = random_tokens(100)
PAIRS = [TOKENS[start : start + 2] for start in range(0, 60, 2)]
ODD = {"hidden_size": 42, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 22, "intermediate_size": 53}

SAVE_LOGITS = """
import sys, numpy
from engine.backend import Chunk
from engine.loading import Options, load_backend

backend = load_backend(Options(sys.argv[1], backend="kernels", threads=1), lambda news: None)
backend.allocate(10)
numpy.save(sys.argv[2], backend.forward([Chunk(list(range(150)), 0, range(10), 150)]))
"""


def load(path, threads=1, news=None, **options):
    backend = load_backend(
        Options(str(path), device="cpu", threads=threads, **options), (news if news is not None else []).append
    )
    backend.allocate(64)
    return backend


def one_of(types):
    turns = itertools.cycle(types)
    return lambda name: next(turns)


def rounded(x):
    """As the kernels round the input of a quantized product."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)[..., : x.shape[-1]]


def expected(folder, weights, rounds=lambda name: True):
    """transformers' logits with `weights(name, matrix)` in place of each matrix."""
    model = reference(folder)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            parameter.data = torch.from_numpy(weights(name, parameter.detach().numpy()).copy())
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and rounds(f"{name}.weight"):
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return np.array([logits_of(model, pair) for pair in PAIRS])


def assert_close(backend, want):
    """Now and then a last-place difference rounds an activation the other way, which moves the logits that follow."""
    got = backend.forward([Chunk(pair, 0, [index], 2) for index, pair in enumerate(PAIRS)]).reshape(want.shape)
    errors = list(map(error, got, want))
    assert np.median(errors) < 1e-5
    assert max(errors) < 0.1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its MLP is two stretches deep, since the first lies in the same place however many rows there are."""
    return build(tmp_path_factory.mktemp("wide"), attention_bias=True, **WIDE | {"intermediate_size": 512})


@pytest.fixture(scope="module")
def mixed(wide):
    file = convert(wide, wide / "mixed.gguf", one_of([*QUANTIZED, "F16", "BF16"]))
    assert {stored.dtype for stored in read_gguf(file).tensors.values()} >= set(QUANTIZED)
    return file


def test_a_file_of_mixed_types_gives_the_logits_of_its_weights(wide, mixed):
    tensors, names = read_gguf(mixed).tensors, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)

    def stored(name):
        return tensors.get(name) or tensors[names.get_name(name, try_suffixes=(".weight",))]

    want = expected(wide, lambda name, _: stored(name).floats(), lambda name: stored(name).in_blocks)
    assert_close(load(mixed, kv_cache_dtype="float32"), want)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_logits_have_the_same_bits_however_they_are_chunked_batched_or_threaded(mixed, threads):
    want = in_chunks(load(mixed), TOKENS, (), company=False).tobytes()
    backend, random = load(mixed, threads), np.random.default_rng(threads)
    assert in_chunks(backend, TOKENS, [1] * 99).tobytes() == want
    for _ in range(6):
        assert in_chunks(backend, TOKENS, random.integers(1, 24, 4).tolist()).tobytes() == want


def test_packing_in_small_slices_changes_nothing(mixed, monkeypatch):
    want = in_chunks(load(mixed), TOKENS, ()).tobytes()
    monkeypatch.setattr(packing, "SLICE_WEIGHTS", 1)
    assert in_chunks(load(mixed, 3), TOKENS, ()).tobytes() == want


def test_packed_weights_take_the_memory_that_they_take_in_the_file(tmp_path, monkeypatch):
    file = convert(build(tmp_path, vocab_size=320, **WIDE), tmp_path / "model.gguf", one_of(list(QUANTIZED)))
    size = sum(stored.size for stored in read_gguf(file).tensors.values() if len(stored.shape) == 2)
    monkeypatch.setattr(machine, "free_memory", lambda: size)
    load(file)
    monkeypatch.setattr(machine, "free_memory", lambda: size - 1)
    with pytest.raises(CannotServe, match="too little memory"):
        load(file)


def test_other_types_are_widened_with_one_warning_that_names_them(wide, mixed, tmp_path):
    file, news = convert(wide, tmp_path / "other.gguf", one_of(["Q4_1", "Q2_K", "IQ4_XS"])), []
    tensors, names = read_gguf(file).tensors, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)

    def weights(name, _):
        stored = tensors.get(name) or tensors[names.get_name(name, try_suffixes=(".weight",))]
        return stored.floats().astype(np.float16).astype(np.float32)

    assert_close(load(file, news=news, kv_cache_dtype="float32"), expected(wide, weights, lambda name: False))
    load(mixed, news=news)
    [warning] = [line for line in news if line.startswith("warning")]
    assert all(word in warning for word in ("Q4_1", "Q2_K", "IQ4_XS", "widened"))


@pytest.mark.parametrize("form", ["Q8_0", "Q4_0"])
def test_quantizing_gives_the_gguf_packages_bytes(form):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(600, 96)) * 10.0 ** random.integers(-9, 4, (600, 1))).astype(np.float32)
    # Zeros, peaks of both signs, and weights that lie halfway between two steps.
    rows[:200] = random.integers(-16, 17, (200, 96))
    rows[200:300], rows[200:300, ::32], rows[0] = random.integers(-254, 255, (100, 96)), 254, 0
    assert quantize(rows, form).tobytes() == gguf.quantize(rows, gguf.GGMLQuantizationType[form]).tobytes()


@pytest.mark.parametrize(("form", "digest"), [("Q8_0", "f473394f453a9512"), ("Q4_0", "247a3d7c7b74628b")])
def test_quantizing_gives_the_bytes_that_fingerprints_stand_for(form, digest):
    """If this fails, a resume token would continue under other weights. No library's generator makes the input."""
    numbers = np.frombuffer(hashlib.shake_128(b"weights").digest(2 * 600 * 90), "<i2").reshape(600, 90)
    rows = np.ldexp(numbers.astype(np.float32), -np.arange(600, dtype=np.int32)[:, None] % 40 - 40)
    rows[:200] = numbers[:200] % 33 - 16
    rows[200:300], rows[200:300, ::32], rows[0] = numbers[200:300] % 509 - 254, 254, 0
    assert hashlib.sha256(quantize(rows, form)).hexdigest()[:16] == digest


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("value", [1e7, -np.inf, np.nan])
@pytest.mark.parametrize("form", ["q8_0", "q4_0"])
def test_a_weight_that_no_scale_can_reach_is_refused_by_name(wide, tmp_path, form, value):
    matrix = np.ones((512, 256), np.float32)
    matrix[200, 77] = value
    file = convert(wide, tmp_path / "large.gguf", tensors={"blk.1.ffn_up.weight": matrix})
    with pytest.raises(CannotServe, match=r"blk\.1\.ffn_up\.weight .* too large .* drop --quantize"):
        load(file, quantize=form)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_weight_too_large_to_widen_is_refused_by_name(wide, tmp_path):
    matrix = np.ones((512, 256), np.float32)
    matrix[200, 77] = 1e5
    with pytest.raises(CannotServe, match=r"blk\.1\.ffn_up\.weight .* too large for F16"):
        load(convert(wide, tmp_path / "large.gguf", "Q4_1", tensors={"blk.1.ffn_up.weight": matrix}))


@pytest.mark.parametrize("role", ["k", "v"])
def test_what_a_16_bit_cache_cannot_hold_is_never_clipped_into_an_answer(wide, tmp_path, role):
    file = convert(wide, tmp_path / "large.gguf", tensors={f"blk.0.attn_{role}.bias": np.full(128, 1e5, np.float32)})
    assert np.isfinite(in_chunks(load(file), TOKENS, ())).all()
    assert not np.isfinite(in_chunks(load(file, kv_cache_dtype="float16"), TOKENS, ())).any()


@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, ODD], ids=["tied", "odd-sizes"])
@pytest.mark.parametrize("form", ["q8_0", "q4_0"])
def test_quantizing_at_load_keeps_8_bits_for_the_embedding_and_the_head(tmp_path, form, config):
    def weights(name, matrix):
        kind = gguf.GGMLQuantizationType[form.upper() if ".layers." in name else "Q8_0"]
        whole = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 32)))
        return gguf.dequantize(gguf.quantize(whole, kind), kind)[:, : matrix.shape[1]]

    backend = load(build(tmp_path, **config), quantize=form, kv_cache_dtype="float32")
    assert_close(backend, expected(tmp_path, weights))


@pytest.mark.parametrize("config", [{}, ODD, {"head_dim": 80}, {"model_type": "mistral", "sliding_window": 21}])
def test_a_16_bit_cache_takes_half_the_memory_and_moves_logits_only_by_its_rounding(tmp_path, config):
    narrow, full = load(build(tmp_path, **config), kv_cache_dtype="float16"), load(tmp_path)
    assert 2 * narrow.cache_bytes_per_token == full.cache_bytes_per_token
    got = in_chunks(narrow, TOKENS, (40, 1))
    assert 1e-5 < error(got, in_chunks(full, TOKENS, ())) < 5e-3
    assert in_chunks(narrow, TOKENS, [1] * 99).tobytes() == got.tobytes()


def test_a_token_outside_the_vocabulary_is_never_looked_up(mixed):
    backend = load(mixed)
    for token in (-1, backend.vocabulary_size):
        with pytest.raises(IndexError):
            backend.forward([Chunk([token], 0, [0], 1)])


@pytest.mark.slow
@pytest.mark.skipif(not host.X86 or host.HOST.lanes < 8, reason="runs code for AVX2")
def test_mixed_types_have_the_same_bits_with_avx2_and_avx512_and_are_close_without_either(mixed, tmp_path):
    def logits(**target):
        command = [sys.executable, "-c", SAVE_LOGITS, mixed, tmp_path / "logits.npy"]
        subprocess.run(command, env=os.environ | target, cwd=Path(__file__).parents[3], check=True)
        return np.load(tmp_path / "logits.npy")

    # All three share one kernel cache, and none may take another's code.
    own = logits()
    avx2 = logits(NUMBA_CPU_NAME="znver3", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c,+bmi2")
    assert avx2.tobytes() == own.tobytes()
    # With no fused multiply-add the last places differ, and some activations then round the other way.
    assert 0 < error(logits(NUMBA_CPU_NAME="generic"), own) < 0.1

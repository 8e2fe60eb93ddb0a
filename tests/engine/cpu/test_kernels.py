"""What the CPU kernels promise beyond right answers: the same bits every time, on any host, compiled once."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from engine.backend import Chunk
from engine.cpu import compiler, host
from tests.engine.driving import TOLERANCE, backend_for, error, in_chunks, logits_of, random_tokens, reference
from tests.random_models import DELTA, EXPERTS, GEMMA3, build

TOKENS = random_tokens(150)
START = """
import sys, numpy
from engine.backend import Chunk
from engine.cpu.step import run_step
from engine.loading import Options, load_backend

backend = load_backend(Options(sys.argv[1], backend="kernels", threads=1), lambda news: None)
backend.allocate(10)
numpy.save(sys.argv[2], backend.forward([Chunk(list(range(150)), 0, range(10), 150)]))
print("cached" if run_step.stats.cache_hits else "compiled", "torch" in sys.modules)
"""


CONFIGS = {"llama": {}, "mistral": {"sliding_window": 21}, "qwen3": {"head_dim": 22}}
CONFIGS |= {"gemma3_text": GEMMA3, "qwen3_moe": EXPERTS, "qwen3_5_text": DELTA}


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp(request.param), request.param, **CONFIGS[request.param])


def start(folder, scratch, **environment):
    """Run the kernels in a new process and check their logits. Returns what it says of itself."""
    command = [sys.executable, "-c", START, str(folder), str(scratch / "logits.npy")]
    said = subprocess.check_output(command, env=os.environ | environment, cwd=Path(__file__).parents[3], text=True)
    assert error(np.load(scratch / "logits.npy"), logits_of(reference(folder), list(range(150)))) < TOLERANCE
    return said.split()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_logits_have_the_same_bits_however_they_are_chunked_batched_or_threaded(folder, threads):
    want = in_chunks(backend_for(folder, "kernels"), TOKENS, (), company=False).tobytes()
    backend, random = backend_for(folder, "kernels", threads), np.random.default_rng(threads)
    assert in_chunks(backend, TOKENS, [1] * 149).tobytes() == want
    for _ in range(8):
        assert in_chunks(backend, TOKENS, random.integers(1, 25, 6).tolist()).tobytes() == want


def test_logits_have_the_same_bits_in_a_batch_of_any_size(folder):
    backend = backend_for(folder, "kernels")
    want = backend.forward([Chunk(TOKENS[:9], 0, [0], 1, saves=[(8, 0)])]).tobytes()
    for others in range(30):
        chunks = [Chunk([other], 0, [1 + other], 1) for other in range(others)]
        assert backend.forward([*chunks, Chunk(TOKENS[8:9], 8, [0], 1, state=0)])[-1].tobytes() == want


def test_every_save_holds_the_state_after_its_tokens(tmp_path):
    backend, blocks = backend_for(build(tmp_path, "qwen3_5_text", **DELTA), "kernels"), range(3)
    want = backend.forward([Chunk(TOKENS[:40], 0, blocks, 40)]).copy()
    backend.forward([Chunk(TOKENS[:5], 0, blocks, 0, saves=[(5, 2)])])
    saves = [(11, 0), (11, 1), (20, 2), (34, 3)]
    assert backend.forward([Chunk(TOKENS[5:40], 5, blocks, 35, 2, saves)]).tobytes() == want[5:].tobytes()
    for count, slot in saves:
        at = 5 + count
        assert backend.forward([Chunk(TOKENS[at : at + 1], at, blocks, 1, slot)]).tobytes() == want[at].tobytes()
    with pytest.raises(IndexError, match="slot"):
        backend.forward([Chunk([1], 0, blocks, 1, saves=[(1, 4)])])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_a_row_that_is_not_finite_spoils_no_other(tmp_path, family):
    file = build(tmp_path, family, **CONFIGS[family]) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][1] = float("nan")
    save_file(tensors, file)
    backend, sound = backend_for(tmp_path, "kernels"), Chunk(TOKENS[:9], 0, [0], 1)
    want = backend.forward([sound]).tobytes()
    spoiled, beside = backend.forward([Chunk([5, 1, 5], 0, [1], 1), sound])
    assert np.isnan(spoiled).all()
    assert beside.tobytes() == want


def test_the_second_start_loads_the_compiled_kernels_and_never_imports_torch(tiny_llama, tmp_path):
    in_chunks(backend_for(tiny_llama, "kernels"), TOKENS, ())
    assert start(tiny_llama, tmp_path) == ["cached", "False"]


@pytest.mark.slow
def test_a_home_that_cannot_be_written_costs_only_the_compiling(tiny_llama, tmp_path):
    # Under a file nothing can be made, even by root.
    (tmp_path / "home").touch()
    said = start(tiny_llama, tmp_path, HOME=str(tmp_path / "home"), XDG_CACHE_HOME="", NUMBA_CACHE_DIR="")
    assert said[0] == "compiled"


def test_a_user_with_no_home_gets_no_cache_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert compiler._cache_folder() is None
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not host.X86, reason="names an x86 processor")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_host_without_avx_or_fma_gives_right_answers(tmp_path, dtype):
    folder = build(tmp_path / "model", dtype=dtype)
    start(folder, tmp_path, NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(host.STRIP == 16, reason="compares an AVX-512 host with its own AVX2")
def test_replicas_with_avx2_and_avx512_give_the_same_bits(folder, tmp_path):
    start(folder, tmp_path)
    wide = (tmp_path / "logits.npy").read_bytes()
    start(folder, tmp_path, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    assert (tmp_path / "logits.npy").read_bytes() == wide


@pytest.mark.slow
@pytest.mark.skipif(not host.X86, reason="names an x86 processor")
def test_the_whole_step_compiles_for_avx512(tiny_llama, tmp_path):
    script = """
import sys, numba
from engine.backend import Chunk
from engine.cpu import backend, step
from engine.loading import Options, load_backend

def compile_only(*arguments):
    types = tuple(map(numba.typeof, arguments))
    step.run_step.compile(types)
    print(step.run_step.inspect_asm(types), flush=True)
    sys.exit()

backend.run_step = compile_only
loaded = load_backend(Options(sys.argv[1], backend="kernels", threads=1), lambda news: None)
loaded.allocate(1)
loaded.forward([Chunk([0], 0, [0], 1)])
"""
    target = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw,+f16c"}
    environment = os.environ | target | {"NUMBA_CACHE_DIR": str(tmp_path)}
    assert b"%zmm" in subprocess.check_output([sys.executable, "-c", script, tiny_llama], env=environment)

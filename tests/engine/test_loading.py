"""What each back end says of itself, which sets the defaults of the scheduler, the cache and the front end."""

import sys

import pytest
import torch

from engine import loading, sizing
from engine.backend import BLOCK, CannotServe
from engine.interface import Capabilities
from engine.loading import Options, load_backend, start_engine
from tests.engine.driving import BACKENDS, backend_for, engine_for


@pytest.mark.parametrize(("name", "batch_invariant"), [("kernels", True), ("torch", False)])
def test_only_the_kernels_are_batch_invariant(tiny_llama, name, batch_invariant):
    assert backend_for(tiny_llama, name).capabilities == Capabilities(6, batch_invariant, accelerated=False)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("free", "tokens"), [(100_000, 16_384), (4096, 2048), (600, 512)])
def test_a_cpus_cache_takes_half_the_free_memory_between_a_context_and_its_limit(tiny_llama, name, free, tokens):
    backend = backend_for(tiny_llama, name)
    backend.free_memory = lambda: sizing.HEADROOM + free * backend.cache_bytes_per_token
    assert start_engine(backend, Options(str(tiny_llama)), print).scheduler.total_blocks * BLOCK == tokens


def test_only_the_kernels_shorten_their_steps_and_only_if_the_operator_lets_them(tiny_llama):
    def sizes(name, **options):
        scheduler = engine_for(tiny_llama, name, **options).scheduler
        return scheduler.step_tokens, scheduler.short_step_tokens

    assert sizes("kernels") == (256, 64)
    assert sizes("kernels", step_tokens=256) == sizes("kernels", short_steps=False) == sizes("torch") == (256, None)


def test_a_16_bit_dtype_takes_torch_on_a_cpu_and_halves_the_cache(tiny_llama):
    full, half = (load_backend(Options(str(tiny_llama), device="cpu", dtype=d), print) for d in ("float32", "bfloat16"))
    assert (full.name, half.name) == ("kernels", "torch")
    assert full.cache_bytes_per_token == 2 * half.cache_bytes_per_token


def test_a_gpus_index_becomes_the_current_device_if_it_is_there(tiny_llama, monkeypatch):
    current = []
    monkeypatch.setattr(loading, "_has_cuda", lambda: True)
    monkeypatch.setattr(loading, "_load_torch", lambda options, checkpoint, device, *_: device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    assert load_backend(Options(str(tiny_llama), backend="torch", device="cuda:1"), print) == "cuda:1"
    with pytest.raises(CannotServe, match=r"is cuda:2 but the last GPU .* is cuda:1"):
        load_backend(Options(str(tiny_llama), backend="torch", device="cuda:2"), print)
    assert current == [1]


def test_a_model_that_needs_torch_says_how_to_install_it(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CannotServe, match="make install-server"):
        load_backend(Options(str(tiny_llama), backend="torch", device="cpu"), print)

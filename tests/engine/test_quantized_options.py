"""--quantize and --kv-cache-dtype reach the CPU kernels or are refused, and the weights' digest covers them."""

from types import SimpleNamespace

import pytest

from engine import loading
from engine.backend import CPU_CAPABILITIES, GPU_CAPABILITIES, CannotServe
from engine.loading import Options, load_backend, weights_digest
from engine.weights.safetensors import list_tensors
from engine.weights.stored import digest
from tests.gguf_files import convert
from tests.random_models import build


@pytest.fixture(scope="module")
def models(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    files = {kind: convert(tiny_llama, folder / f"{kind}.gguf", kind) for kind in ("F16", "Q4_0")}
    paths = files | {"safetensors": tiny_llama, "gelu": build(folder / "gelu", hidden_act="gelu")}
    return {name: str(path) for name, path in paths.items()}


@pytest.mark.parametrize(
    ("model", "options", "cache"),
    [
        ("safetensors", {}, "float32"),
        ("safetensors", {"kv_cache_dtype": "float16"}, "float16"),
        ("safetensors", {"quantize": "q8_0"}, "float16"),
        ("F16", {}, "float32"),
        ("F16", {"quantize": "q4_0", "kv_cache_dtype": "float32"}, "float32"),
        ("Q4_0", {}, "float16"),
    ],
)
def test_the_cache_is_float16_if_asked_or_with_quantized_weights(models, monkeypatch, model, options, cache):
    monkeypatch.setattr("engine.cpu.backend.KernelBackend", lambda *_, **given: given)
    given = load_backend(Options(models[model], device="cpu", **options), print)
    assert given == {"quantize": options.get("quantize"), "cache_dtype": cache}


@pytest.mark.parametrize(
    ("model", "options", "gpu", "cause"),
    [
        ("Q4_0", {"quantize": "q8_0"}, False, "already Q4_0: drop it"),
        ("F16", {"backend": "torch"}, False, "--backend torch cannot run a GGUF file"),
        ("safetensors", {"quantize": "q8_0", "backend": "torch"}, False, "--quantize q8_0 .* --backend is torch"),
        ("safetensors", {"kv_cache_dtype": "float16", "backend": "torch"}, False, "float16 .* --backend is torch"),
        ("safetensors", {"quantize": "q4_0"}, True, "--quantize q4_0 .* --device cpu"),
        ("safetensors", {"kv_cache_dtype": "float32"}, True, "float32 .* --device cpu"),
        ("safetensors", {"dtype": "bfloat16", "backend": "kernels"}, False, "--dtype bfloat16, and --backend kernels"),
        ("safetensors", {"dtype": "float16", "quantize": "q8_0"}, False, "--dtype float16, and --quantize q8_0"),
        ("safetensors", {"dtype": "float16", "kv_cache_dtype": "float32"}, False, "float16, and --kv-cache-dtype"),
        ("F16", {"dtype": "float16"}, False, "--dtype float16, and only they run GGUF"),
        ("gelu", {"quantize": "q4_0"}, False, "activation is gelu.* --quantize q4_0 is only for them"),
        ("gelu", {"kv_cache_dtype": "float16"}, False, "activation is gelu.* float16 is only for them"),
    ],
)
def test_what_the_back_end_would_ignore_is_refused(models, monkeypatch, model, options, gpu, cause):
    monkeypatch.setattr(loading, "_has_cuda", lambda: gpu)
    with pytest.raises(CannotServe, match=cause):
        load_backend(Options(models[model], **options), print)


def digest_of(path, capabilities=CPU_CAPABILITIES, **options):
    return weights_digest(Options(str(path), **options), SimpleNamespace(capabilities=capabilities))


def test_the_digest_of_plain_weights_is_the_released_one(tiny_llama):
    same = {
        digest_of(tiny_llama),
        digest_of(tiny_llama, kv_cache_dtype="float32"),
        digest_of(tiny_llama, GPU_CAPABILITIES),
    }
    assert same == {digest(list_tensors(tiny_llama))}


def test_the_digest_changes_with_each_option_that_changes_answers(models):
    choices = [(quantize, cache) for quantize in (None, "q8_0", "q4_0") for cache in ("float16", "float32")]
    assert len({digest_of(models["safetensors"], quantize=q, kv_cache_dtype=c) for q, c in choices}) == len(choices)
    auto, half, full = (digest_of(models["Q4_0"], kv_cache_dtype=cache) for cache in ("auto", "float16", "float32"))
    assert auto == half != full

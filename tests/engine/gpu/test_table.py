"""Every cell of the table in docs/models.md, with random weights: it gives transformers' logits, or it is refused."""

import re
from itertools import product
from pathlib import Path

import pytest

pytest.importorskip("triton")

import torch
from safetensors.torch import load_file, save_file

from engine.backend import CannotServe
from engine.gpu import opening, support
from engine.loading import Options, _open, load_backend
from engine.models.spec import Unsupported
from tests.adapter_files import factors, write_adapter
from tests.engine.driving import TOLERANCE, error, in_chunks, logits_of, reference
from tests.engine.gpu.device import DEVICE
from tests.engine.gpu.test_families import FEW_HEADS, TOKENS, logits_from
from tests.engine.hybrids import HYBRIDS
from tests.engine.transformers.test_backend import TORCH_ONLY
from tests.engine.weights.quantizing import as_awq, as_gptq, as_mxfp4, as_packed_integers, fp8_by_rows, quantize
from tests.gguf_files import convert
from tests.random_models import EXPERTS, GEMMA3, build

pytestmark = pytest.mark.slow

FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("mistral", {}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"head_dim": 32}),
    # A GGUF file states neither the scale of its queries nor which layers slide.
    "Gemma 3": ("gemma3_text", GEMMA3 | {"head_dim": 32, "query_pre_attn_scalar": 32, "layer_types": None}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "num_experts": 4}),
    "Llama 4": ("llama4_text", {"head_dim": 16, "intermediate_size_mlp": 96, "num_local_experts": 2}),
    "Ministral 3": ("ministral3", {"head_dim": 16}),
}
OTHERS = {"Qwen3.5": "qwen3_5_text", "Qwen3.5-MoE": "qwen3_5_moe_text", "Qwen3-Next": "qwen3_next", "OPT": "opt"}
OTHERS |= {"gpt-oss": "gpt_oss", "GPT-2": "gpt2", "Gemma": "gemma", "Gemma 2": "gemma2", "GPT-NeoX": "gpt_neox"}
OTHERS |= {"Phi": "phi", "Phi-3": "phi3", "Mixtral": "mixtral", "DeepSeek-V3": "deepseek_v3"}
OTHERS |= {"OLMo Hybrid": "olmo_hybrid", "Kimi Linear": "kimi_linear"}
FAMILIES |= {name: (kind, (TORCH_ONLY | HYBRIDS)[kind]) for name, kind in OTHERS.items()}
GROUPS_OF_16 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16}, "targets": ["Linear"]}
PACKED = {
    "FP8": ({"quant_method": "fbgemm_fp8"}, fp8_by_rows),
    "AWQ": ({"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemm"}, as_awq),
    "GPTQ": ({"quant_method": "gptq", "bits": 4, "group_size": 16}, as_gptq),
    "compressed-tensors": (
        {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": GROUPS_OF_16}},
        as_packed_integers,
    ),
}


def cells():
    page = (Path(__file__).parents[3] / "docs/models.md").read_text()
    families = None
    for row in re.search(r"^\| Family \| Weights .*?\n\n", page, re.M | re.S)[0].strip().splitlines()[2:]:
        named, formats, *states, _ = (cell.strip() for cell in row.strip("|").split("|"))
        families = named.split(", ") if named else families
        formats = formats.replace("packed", ", ".join(PACKED)).split(", ")
        for backend, state in zip(["kernels", "torch", "triton"], states, strict=True):
            yield from product(families, formats, [backend], [state])


def is_projection(name):
    return bool(re.search(r"(_proj|_proj_qkvz?|_proj_z)\.weight$", name))


def with_lora(folder):
    tensors, updates = load_file(folder / "model.safetensors"), {}
    for seed, name in enumerate(name for name in tensors if is_projection(name) and ".experts." not in name):
        updates |= (pair := factors(name.removesuffix(".weight"), *tensors[name].shape, seed=seed))
        a, b = map(torch.from_numpy, pair.values())
        tensors[name] = tensors[name].float() + 2 * b @ a
    (folder / "plain").mkdir()
    (folder / "plain/config.json").write_bytes((folder / "config.json").read_bytes())
    save_file(tensors, folder / "plain/model.safetensors")
    return str(write_adapter(folder / "adapter", folder, updates))


def shipped(folder, weights):
    """The options that load it in that form, and the folder of its plain twin."""
    if weights == "16-bit":
        return {"path": str(folder)}, folder
    if weights == "GGUF":
        return {"path": str(convert(folder, folder / "model.gguf", "BF16"))}, folder
    if weights == "LoRA":
        return {"path": str(folder), "adapter": with_lora(folder)}, folder / "plain"
    if weights == "MXFP4":
        quantize(folder, {"quant_method": "mxfp4"}, as_mxfp4, lambda name: name.endswith("_proj"))
    else:
        quantize(folder, *PACKED[weights], is_projection)
    return {"path": str(folder)}, folder / "plain"


def logits_on(backend, options):
    if backend == "triton":
        checkpoint = _open(Options(**options), print)
        support.check_spec(spec := checkpoint.spec(False))
        return logits_from(opening.open_backend(spec, checkpoint.tensors, DEVICE, 96, 1, print, torch.float32))
    loaded = load_backend(Options(**options, backend=backend, device="cpu", threads=1), print)
    loaded.allocate(8, states=2)
    return in_chunks(loaded, TOKENS, (25, 1))


@pytest.mark.parametrize(("family", "weights", "backend", "state"), list(cells()))
def test_each_cell_is_true(family, weights, backend, state, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "check_kernels", lambda *_: None)
    monkeypatch.setattr(opening, "TritonBackend", lambda model, *_: model)
    kind, config = FAMILIES[family]
    fewer = FEW_HEADS if (backend, state) == ("triton", "random") else {}
    options, plain = shipped(build(tmp_path, kind, **fewer | config), weights)
    if state == "refused":
        with pytest.raises((CannotServe, Unsupported)):
            logits_on(backend, options)
    else:
        # The Triton kernels multiply by FP8 weights as they are, where the twin has them rounded to 16 bits.
        tolerance = 0.05 if (backend, weights) == ("triton", "FP8") else TOLERANCE
        assert error(logits_on(backend, options), logits_of(reference(plain), TOKENS)) < tolerance

"""Checks the Triton kernels on small models: their start-up checks, and their logits against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.backend import GPU_SIZING, NO_STATE, Chunk, blocks_for
from engine.checkpoint import open_checkpoint
from engine.torch_weights import TorchWeights
from engine.transformers.backend import TorchBackend
from tests import random_models
from tests.engine.gpu import interpreter
from tests.engine.hybrids import HYBRIDS

# Our error against float32 may be this many times that of transformers in bfloat16.
ERROR_ALLOWANCE = 2.0
DECODED = 4
FP8_BLOCK = 128
# On a GPU, the heads are as large as published models' are.
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "initializer_range": 0.05}
WIDE_EXPERTS = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
MODELS = {
    "llama": ("llama", {}),
    "gemma3": ("gemma3_text", random_models.GEMMA3),
    "fp8": ("qwen3", {"head_dim": 16}),
    "experts": ("qwen3_moe", random_models.EXPERTS),
}


def check(name, run, figures):
    family, config = MODELS[name]
    config = config | ({"max_position_embeddings": 64} if run.trial else WIDE)
    folder = random_models.build(run.folder / name, family, **config)
    tokens = np.random.default_rng(0).integers(256, size=30 if run.trial else 300).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if name == "fp8":
        model.load_state_dict(_quantize(folder), strict=False)
    exact, rounded = their_logits(model.to(run.device), tokens)
    news = []
    backend = open_triton(run, folder, 1 if run.trial else 16, news.append)
    backend.allocate(blocks_for(len(tokens)))
    require_no_fallback(news)
    if name == "fp8":
        assert any("stay in 8 bits" in line for line in news), news
    require_close_logits(backend, tokens, exact, rounded, figures)


def check_fp8_on_torch(run, figures):
    """A gated-delta hybrid with experts, as Qwen3.5's FP8 checkpoints are."""
    config = HYBRIDS["qwen3_5_moe_text"] | ({} if run.trial else WIDE | WIDE_EXPERTS)
    folder = random_models.build(run.folder / "torch-fp8", "qwen3_5_moe_text", **config)
    plain = shutil.copytree(folder, run.folder / "torch-fp8-widened")
    save_file(load_file(folder / "model.safetensors") | _quantize(folder), plain / "model.safetensors")
    tokens = np.random.default_rng(0).integers(256, size=30 if run.trial else 300).tolist()
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    exact, rounded = their_logits(model.to(run.device), tokens)
    checkpoint, news = open_checkpoint(folder), []
    weights = TorchWeights(folder, checkpoint.config, checkpoint.tensors, run.device, _dtype(run))
    loaded = weights.in_8_bits(news.append)
    assert loaded, news
    backend = TorchBackend(loaded[0], run.device)
    backend.allocate(blocks_for(len(tokens)), states=1)
    require_close_logits(backend, tokens, exact, rounded, figures)


def _dtype(run):
    """The trial uses float32, because Triton's interpreter has no bfloat16 matrix product."""
    return torch.float32 if run.trial else torch.bfloat16


def open_triton(run, folder, max_running, report):
    # Triton is not installed on every platform.
    from engine.gpu import graphs
    from engine.gpu.opening import open_backend

    if run.trial:
        graphs.Recorder = _RunsAgain
        interpreter.speed_up(pytest.MonkeyPatch())
    checkpoint = open_checkpoint(folder)
    dtype, step_tokens = _dtype(run), 32 if run.trial else GPU_SIZING.step_tokens
    return open_backend(checkpoint.spec(False), checkpoint.tensors, run.device, step_tokens, max_running, report, dtype)


class _RunsAgain:
    """Replaces CUDA graph capture in the trial: a replay just runs the function again."""

    def record(self, run):
        return run


def require_no_fallback(news):
    """Fail if any start-up check (kernels, FP8, sampling, graphs or overlap) has logged a fallback."""
    warnings = [line for line in news if "warning:" in line.lower() and ("check" in line or "cannot be used" in line)]
    assert not warnings, warnings


@torch.no_grad()
def their_logits(model, tokens):
    """transformers' logits in float32 and in bfloat16. Leaves the model in bfloat16."""
    both = []
    for dtype in (torch.float32, torch.bfloat16):
        # `model.to` would round RoPE's frequencies too.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        both.append(model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy())
    return both


def require_close_logits(backend, tokens, exact, rounded, figures):
    """A prefill in two chunks, and then single tokens, which replay a graph."""
    blocks, prefilled = range(blocks_for(len(tokens)))[::-1], len(tokens) - DECODED
    ends = [prefilled // 2, *range(prefilled, len(tokens) + 1)]
    spans = zip([0, *ends], ends, strict=False)
    # Only a hybrid reads or saves a state.
    chunks = [Chunk(tokens[a:b], a, blocks, b - a, 0 if a else NO_STATE, [(b - a, 0)]) for a, b in spans]
    ours = np.concatenate([backend.forward([chunk]).copy() for chunk in chunks])
    errors, theirs = (np.linalg.norm(got - exact, axis=1) / np.linalg.norm(exact, axis=1) for got in (ours, rounded))
    figures["error of the logits"], figures["error of transformers in bfloat16"] = map(
        float, (errors.max(), theirs.max())
    )
    # Check the median too: if rounding picks another expert in one row, the largest error would hide a real fault.
    for measure in (np.max, np.median):
        assert measure(errors) <= ERROR_ALLOWANCE * measure(theirs), "the logits are too far from those of float32"


def _quantize(folder):
    """Rewrite the checkpoint as Qwen's FP8 ones are, with a scale for each block. Returns the weights that result."""
    tensors, widened = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
        scales = largest / torch.finfo(torch.float8_e4m3fn).max
        spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        tensors[name], tensors[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
        widened[name] = tensors[name].float() * spread
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = method | {"weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    (folder / "config.json").write_text(json.dumps(config))
    return widened

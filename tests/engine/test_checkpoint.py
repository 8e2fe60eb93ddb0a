"""What cannot be served is refused from config.json alone, and nothing else is."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint, refuse_config

LLAMA = {"model_type": "llama"}
OWN = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
GROUPS = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128, "strategy": "group"}}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": GROUPS}


def quantized(method, **settings):
    return LLAMA | {"quantization_config": ({"quant_method": method} if isinstance(method, str) else method) | settings}


def rotated(location):
    return quantized(COMPRESSED, transform_config={"config_groups": {"R": {"apply": [{"location": location}]}}})


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "no model_type"),
        ({"model_type": "unheard_of"}, "does not know the model type unheard_of"),
        ({"model_type": "unheard_of"} | OWN, "--trust-remote-code"),
        ({"model_type": "t5"}, "causal language model"),
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma"}}, "causal language model"),
        ({"model_type": "mamba"}, "cannot be served|cannot hold"),
        ({"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv layers"),
        ({"model_type": "bloom"}, "custom attention"),
        ({"model_type": "llava", "text_config": {"model_type": "mpt"}}, "custom attention"),
        (quantized("exl2"), "exl2"),
        (quantized("modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        (
            quantized("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}),
            "MIXED",
        ),
        ({"model_type": "qwen3_5", "text_config": {"output_gate_type": "sigmoid"}}, "output_gate_type"),
        (quantized({"group_size": 64, "bits": 4}), "unnamed method"),
        (quantized("bitsandbytes", load_in_4bit=True), "left to transformers"),
        (quantized(COMPRESSED, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (rotated("input"), "rotates activations"),
        (quantized("fp8", weight_block_size=[0, 128]), "makes no sense"),
    ],
)
def test_a_refusal_is_one_line_that_names_its_cause(config, cause):
    with pytest.raises(CannotServe, match=rf"\A.*({cause}).*\Z"):
        refuse_config(config, False)


@pytest.mark.parametrize(
    "config",
    [
        *({"model_type": kind} for kind in ("gpt2", "phi3", "qwen3_next", "deepseek_v3")),
        *({"model_type": kind, "text_config": {}} for kind in ("qwen3_5_moe", "llama4", "gemma4", "qwen3_vl")),
        {"model_type": "phi3"} | OWN,
        {"model_type": "qwen3_5", "text_config": {"output_gate_type": "swish"}},
        {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
        quantized("awq", version="GEMM", bits=4),
        quantized("gptq", group_size=-1),
        quantized("unknown_to_transformers"),
        quantized(COMPRESSED, sparsity_config={"format": "dense"}),
        rotated("weight_output"),
    ],
)
def test_what_may_load_is_not_refused(config):
    refuse_config(config, False)


def test_a_models_own_code_is_not_judged_once_it_is_trusted():
    refuse_config({"model_type": "unheard_of"} | OWN, True)


def test_a_gate_that_no_back_end_computes_is_refused_on_loading_too(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe_text", "output_gate_type": "sigmoid"}))
    save_file({"model.norm.weight": np.ones(4, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(CannotServe, match="output_gate_type"):
        open_checkpoint(tmp_path)


def run(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = [sys.executable, "-X", "importtime", "-m", "engine.checkpoint", tmp_path / "config.json"]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


def test_the_command_passes_a_family_of_the_kernels_without_torch(tmp_path):
    text = {"model_type": "mistral"}
    done = run(tmp_path, {"model_type": "mistral3", "text_config": text, "quantization_config": COMPRESSED})
    assert (done.returncode, done.stdout) == (0, "")
    assert not {"torch", "transformers"} & set(done.stderr.split())


def test_the_command_prints_its_refusal(tmp_path):
    done = run(tmp_path, rotated("input"))
    assert (done.returncode, done.stdout.count("\n")) == (1, 1)

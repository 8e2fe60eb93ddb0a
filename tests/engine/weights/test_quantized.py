"""FP8 and MXFP4 against transformers' own code, and what holds for every method."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import FP4_VALUES

from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.loading import Options, load_backend
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import narrow
from tests.engine.driving import BACKENDS, edit_config, in_chunks, random_tokens
from tests.engine.models.test_wrappers import build_wrapper
from tests.engine.weights.quantizing import as_mxfp4, assert_reads_as, assert_serves, fp8_by_rows, quantize
from tests.random_models import build

DOWN = "model.layers.0.mlp.down_proj.weight"
ROWS = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "copy")


def as_fp8(folder, *chosen, **settings):
    owner = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))

    def convert(name, weight):
        parts = Fp8Quantize(owner).convert({name: weight})
        return parts, Fp8Dequantize(owner)._dequantize_one(*parts.values(), torch.bfloat16)

    return quantize(folder, owner.quantization_config.to_dict(), convert, *chosen)


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_block_size": (16, 32)},
        {"weight_block_size": None},
        {"weight_block_size": (16, 16), "scale_fmt": "ue8m0"},
    ],
)
def test_fp8_reads_as_transformers_widens_it(folder, settings):
    assert_reads_as(folder, as_fp8(folder, **settings))
    assert isinstance(open_checkpoint(folder).tensors[DOWN], Fp8Tensor)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_widened_checkpoint_gives_the_logits_of_its_plain_twin(folder, backend):
    quantize(folder, ROWS, fp8_by_rows)
    assert_serves(folder, backend)


def test_the_last_blocks_may_be_partial(folder):
    def convert(name, weight):
        codes, scales = weight.to(torch.float8_e4m3fn), torch.rand([-(-size // 40) for size in weight.shape])
        spread = torch.kron(scales, torch.ones(40, 40))[: weight.shape[0], : weight.shape[1]]
        return {name: codes, f"{name}_scale_inv": scales}, (codes.float() * spread).bfloat16()

    assert_reads_as(folder, quantize(folder, {"quant_method": "fp8", "weight_block_size": [40, 40]}, convert))


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"lm_head": {"quant_algo": "W4A16_NVFP4"}, "model.layers.0.mlp.up_proj": {"quant_algo": "FP8"}},
}


@pytest.mark.parametrize("method", [{"quant_algo": "FP8"}, MIXED])
def test_modelopt_may_state_its_method_in_a_file_of_its_own(folder, method):
    meant = quantize(folder, None, fp8_by_rows)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": method}))
    assert_reads_as(folder, meant)


def test_modelopt_may_name_itself_only_as_the_producer(folder):
    method = {"quant_algo": "FP8", "producer": {"name": "modelopt", "version": "0.31.0"}}
    assert_reads_as(folder, quantize(folder, method, fp8_by_rows))


def test_compressed_tensors_may_state_its_method_under_its_old_key(folder):
    meant = quantize(folder, None, fp8_by_rows)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}}
    method = {"quant_method": "compressed-tensors", "format": "naive-quantized", "config_groups": groups}
    edit_config(folder, compression_config=method)
    assert_reads_as(folder, meant)


@pytest.mark.parametrize(("writer", "word"), [("gptqmodel:2.2.0", 0x7777776F), ("gptqmodel:7.3.4", 0x7777777F)])
def test_a_gptq_zero_of_0_is_read_as_its_writer_stored_it(folder, writer, word):
    def convert(name, weight):
        (outputs, inputs), stem = weight.shape, name.removesuffix("weight")
        parts = {
            f"{stem}qweight": torch.zeros(inputs // 8, outputs, dtype=torch.int32),
            f"{stem}qzeros": torch.full((1, outputs // 8), word, dtype=torch.int32),
            f"{stem}scales": torch.ones(1, outputs).half(),
        }
        return parts, -torch.tensor([0, 8, 8, 8, 8, 8, 8, 8]).repeat(outputs // 8)[:, None].expand(-1, inputs).half()

    method = {"quant_method": "gptq", "bits": 4, "group_size": -1, "meta": {"quantizer": [writer]}}
    assert_reads_as(folder, quantize(folder, method, convert))


def test_one_scale_may_be_stored_with_no_dimensions(folder):
    def convert(name, weight):
        codes, scale = weight.to(torch.float8_e4m3fn), torch.tensor(0.3).bfloat16()
        parts = {name: codes, f"{name}_scale_inv": scale, name.replace("weight", "activation_scale"): scale}
        return parts, codes.bfloat16() * scale

    method = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    assert_reads_as(folder, quantize(folder, method, convert))


@pytest.mark.parametrize("method", [{"quant_algo": "NVFP4"}, {"quant_algo": "W4A16_NVFP4"}, MIXED])
def test_modelopts_nvfp4_is_multiplied_by_both_its_scales(folder, method):
    def convert(name, weight):
        codes, second = torch.randint(0, 16, weight.shape), torch.tensor(0.03)
        scales = torch.rand(len(weight), weight.shape[1] // 16).to(torch.float8_e4m3fn)
        parts = {name: (codes[:, ::2] | codes[:, 1::2] << 4).byte(), f"{name}_scale": scales, f"{name}_scale_2": second}
        return parts, (torch.tensor(FP4_VALUES)[codes] * (scales.float() * second).repeat_interleave(16, 1)).bfloat16()

    assert_reads_as(folder, quantize(folder, {"quant_method": "modelopt"} | method, convert))


def test_gpt_oss_is_served_from_mxfp4(tmp_path):
    build(tmp_path, "gpt_oss", head_dim=16, sliding_window=21, num_local_experts=4, num_experts_per_tok=2)
    method = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    assert_reads_as(tmp_path, quantize(tmp_path, method, as_mxfp4, lambda name: name.endswith("_proj")))
    assert_serves(tmp_path, "auto")


@pytest.mark.parametrize("wrapper", ["mistral3", "qwen3_vl_moe"])
@pytest.mark.parametrize("level", ["top", "text"])
def test_a_wrapper_and_its_stacked_experts_may_be_quantized(tmp_path, wrapper, level):
    build_wrapper(tmp_path, wrapper)
    as_fp8(tmp_path, lambda name: "language_model" in name and "_proj" in name, weight_block_size=(8, 8))
    if level == "text":
        config = json.loads((tmp_path / "config.json").read_text())
        text = config["text_config"] | {"quantization_config": config["quantization_config"]}
        edit_config(tmp_path, drop=["quantization_config"], text_config=text)
    got, want = open_checkpoint(tmp_path), open_checkpoint(tmp_path / "plain")
    assert (got.config, got.tensors.keys()) == (want.config, want.tensors.keys())
    assert all((got.tensors[name].read() == each.read()).all() for name, each in want.tensors.items())


def test_llama_4s_experts_are_stacked_again(tmp_path):
    def convert(name, stack):
        stem, _, whole = name.rpartition(".")
        roles, parts, meant = ["gate", "up"] if whole == "gate_up_proj" else ["down"], {}, []
        for index, matrix in enumerate(stack):
            halves = zip(roles, matrix.T.chunk(len(roles)), strict=True)
            each = [fp8_by_rows(f"{stem}.{index}.{role}_proj.weight", half) for role, half in halves]
            parts |= {key: value for stored, _ in each for key, value in stored.items()}
            meant.append(torch.cat([weight for _, weight in each]).T)
        return parts, torch.stack(meant)

    build(tmp_path, "llama4_text", head_dim=16, intermediate_size_mlp=96, num_local_experts=2)
    assert_reads_as(tmp_path, quantize(tmp_path, ROWS, convert, lambda name: ".experts." in name))


def test_start_up_states_the_memory_and_that_activations_stay_wide(tmp_path):
    build(tmp_path, hidden_size=256, intermediate_size=2048)
    quantize(tmp_path, ROWS, fp8_by_rows)
    open_checkpoint(tmp_path, (news := []).append)
    assert news == [
        "widening fbgemm_fp8 weights to 16 bits, from 4 MB to 7 MB, unless a GPU keeps them in FP8;"
        " activations are not quantized"
    ]


@pytest.mark.slow
def test_widened_weights_can_be_quantized_again(folder):
    quantize(folder, ROWS, fp8_by_rows)
    logits = []
    for path in (folder, folder / "plain"):
        backend = load_backend(Options(str(path), device="cpu", threads=1, quantize="q8_0"), lambda news: None)
        backend.allocate(16)
        logits.append(in_chunks(backend, random_tokens(8), ()))
    assert (logits[0] == logits[1]).all()


@pytest.mark.parametrize("scales", [torch.ones(3, 5), torch.ones(64, 1, 1), torch.ones(64, 1, dtype=torch.int32)])
def test_scales_that_do_not_fit_are_refused_by_name(folder, scales):
    quantize(folder, ROWS, fp8_by_rows)
    path = folder / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(path).items()} | {f"{DOWN}_scale": scales}, path)
    with pytest.raises(CannotServe, match=rf"\A{DOWN} cannot be read as fbgemm_fp8.*\Z"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    "method",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "checkpoint_format": "marlin"},
    ],
)
def test_any_other_method_reaches_transformers_untouched(tmp_path, method):
    build_wrapper(tmp_path, "gemma3")
    edit_config(tmp_path, quantization_config=method)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.config == json.loads((tmp_path / "config.json").read_text())
    assert checkpoint.tensors == checkpoint.stored


def test_rounding_to_bfloat16_is_torchs():
    bits = np.random.default_rng(0).integers(0, 1 << 32, 10_000, dtype=np.uint32)
    values = np.concatenate([bits, bits >> 15 << 15, np.array([0xFFFFFFFF, 0x7F800001], np.uint32)]).view(np.float32)
    got = torch.from_numpy(narrow(values, "BF16")).view(torch.bfloat16)
    torch.testing.assert_close(got, torch.from_numpy(values).bfloat16(), rtol=0, atol=0, equal_nan=True)

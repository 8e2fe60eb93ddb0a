"""Weights that compressed-tensors, AutoAWQ and AutoGPTQ packed are read as those libraries widen them."""

import importlib
import shutil
import sys
from types import ModuleType

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.ecosystem.installing import uv
from tests.engine.driving import BACKENDS
from tests.engine.weights.quantizing import assert_reads_as, assert_serves, quantize
from tests.random_models import build

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("libraries")]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
GROUPS = {"strategy": "group", "group_size": 32}


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    names = "compressed-tensors", "loguru", "autoawq==0.2.7.post3", "auto-gptq"
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--only-binary", ":all:", "--target", folder, *names)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        # Their layers still work, though the packages as a whole need an older transformers.
        for package in (
            "awq",
            "awq.modules.linear",
            "auto_gptq",
            "auto_gptq.nn_modules",
            "auto_gptq.nn_modules.qlinear",
        ):
            patch.setitem(sys.modules, package, ModuleType(package))
            sys.modules[package].__path__ = [str(folder.joinpath(*package.split(".")))]
        patch.setitem(sys.modules, "awq.utils.utils", ModuleType("utils"))
        sys.modules["awq.utils.utils"].get_best_device = lambda: "cpu"
        yield


def compress(folder, groups, ignore=("lm_head",)):
    """As llm-compressor does, with scales from each tile's range. Returns the weights that the library gives back."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    plain = list(model.state_dict())
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=list(ignore)))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            weight, grid = module.weight.data, (*module.weight_scale.shape, 1)[:2]
            tiles = weight.reshape(grid[0], len(weight) // grid[0], grid[1], -1)
            overall = None
            if hasattr(module, "weight_global_scale"):
                overall = module.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
            scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), scheme.weights, overall)
            module.weight_scale.data.copy_(scales.reshape(module.weight_scale.shape))
            module.weight_zero_point.data.copy_(zeros.reshape(module.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name] for name in plain}


@pytest.mark.parametrize(
    "preset",
    "W4A16 W4A16_ASYM W8A16 W8A8 W4A8 FP8 FP8_DYNAMIC FP8_BLOCK NVFP4 NVFP4A16 MXFP4 MXFP8".split(),  # noqa: SIM905
)
def test_each_preset_of_compressed_tensors(tmp_path, preset):
    build(tmp_path, **WIDE, num_key_value_heads=4)
    assert_reads_as(tmp_path, compress(tmp_path, {preset: ["Linear"]}))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_groups_of_layers_with_their_own_bits_and_zeros(tmp_path, dtype):
    weights = {
        "q_proj": GROUPS | {"num_bits": 3, "symmetric": False},
        "k_proj": {"num_bits": 8, "strategy": "channel", "symmetric": False},
        "v_proj": GROUPS | {"num_bits": 2},
        "o_proj": {"num_bits": 8, "type": "float", "strategy": "channel"},
        "gate_proj": GROUPS | {"num_bits": 4, "group_size": 64, "symmetric": False, "actorder": "weight"},
        "up_proj": {"num_bits": 4, "strategy": "tensor", "symmetric": False},
    }
    groups = {name: {"targets": [f"re:.*{name}"], "weights": each} for name, each in weights.items()}
    build(tmp_path, dtype=dtype, **WIDE)
    assert_reads_as(tmp_path, compress(tmp_path, groups))


def test_compressed_tensors_with_inputs_grouped_by_their_activations(tmp_path):
    """The library no longer writes this form, which many published checkpoints have."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    def convert(name, weight):
        rows, columns = weight.shape
        codes, scales = torch.randint(-8, 8, weight.shape, dtype=torch.int8), torch.rand(rows, columns // 32).bfloat16()
        order = torch.randperm(columns, dtype=torch.int32) // 32
        parts = {
            "packed": pack_to_int32(codes, 4),
            "scale": scales,
            "shape": torch.tensor(weight.shape),
            "g_idx": order,
        }
        return {f"{name}_{part}": each for part, each in parts.items()}, codes * scales[:, order]

    group = {"targets": ["Linear"], "weights": GROUPS | {"num_bits": 4, "actorder": "group"}}
    method = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    assert_reads_as(tmp_path, quantize(build(tmp_path), method, convert))


def layer_to_pack(weight, bits, group_of):
    """A layer whose weights lie on a grid, with its scales and zeros as [output][group]."""
    grid = len(weight), int(group_of.max()) + 1
    scales, zeros = ((torch.rand(grid) + 1) * 0.3 / 2**bits).half(), torch.randint(1, 2**bits, grid)
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = (torch.randint(0, 2**bits, weight.shape) - zeros[:, group_of]) * scales[:, group_of].float()
    return layer, scales, zeros


def as_awq(folder):
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def convert(name, weight):
        layer, scales, zeros = layer_to_pack(weight, 4, torch.arange(weight.shape[1]) // 32)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
        meant = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
        return packed.state_dict(prefix=name.removesuffix("weight")), meant

    method = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    return quantize(folder, method, convert)


def as_gptq(folder, bits, size=32, shuffled=False, layout="gptq", listed=True):
    linear = importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def convert(name, weight):
        outputs, inputs = weight.shape
        group_of = ((torch.randperm if shuffled else torch.arange)(inputs) // (size if size > 0 else inputs)).int()
        layer, scales, zeros = layer_to_pack(weight, bits, group_of)
        packed = linear(bits, size, inputs, outputs, bias=True)
        packed.pack(layer, scales.float(), zeros.float(), group_of)
        packed.scales = packed.scales.half()
        meant = packed(torch.eye(inputs).half()).T
        if layout == "gptq_v2":
            second = linear(bits, size, inputs, outputs, bias=True)
            second.pack(layer, scales.float(), zeros.float() + 1, group_of)
            packed.qzeros = second.qzeros
        parts = packed.state_dict(prefix=name.removesuffix("weight"))
        return {key: each for key, each in parts.items() if listed or not key.endswith("g_idx")}, meant

    method = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": shuffled}
    return quantize(folder, method | {"checkpoint_format": layout}, convert)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "copy")


def test_awq(folder):
    assert_reads_as(folder, as_awq(folder))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("options", [{"shuffled": True}, {"size": -1}, {"listed": False}, {"layout": "gptq_v2"}])
def test_gptq(folder, bits, options):
    assert_reads_as(folder, as_gptq(folder, bits, **options))


@pytest.mark.parametrize("backend", BACKENDS)
def test_gptqs_empty_biases_keep_no_back_end_from_a_model(folder, backend):
    as_gptq(folder, 4)
    assert any(name.endswith(".bias") for name in load_file(folder / "model.safetensors"))
    assert_serves(folder, backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_quantized_experts_are_served(tmp_path, backend):
    as_awq(build(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32))
    assert_serves(tmp_path, backend)

"""Weights that are worked out as they load are split like any others."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from engine.ranks import ALONE
from tests.adapter_files import factors, write_adapter
from tests.engine.driving import TOLERANCE, error, in_chunks
from tests.engine.models.test_wrappers import build_wrapper
from tests.engine.parallel.test_splitting import FAMILIES, TOKENS, load
from tests.engine.parallel.threaded import on_ranks
from tests.engine.weights.quantizing import quantize
from tests.engine.weights.test_quantized import as_fp8
from tests.random_models import build

pytestmark = pytest.mark.slow


def assert_same_as_one_rank(folder, **options):
    def logits(ranks):
        backend = load(folder, ranks, backend="torch", **options)
        backend.allocate(16, states=4)
        return in_chunks(backend, TOKENS, (30, 1))

    assert error(on_ranks(2, logits)[0], logits(ALONE)) < TOLERANCE


def test_fp8_weights_are_split_within_their_tiles(tmp_path):
    as_fp8(build(tmp_path), weight_block_size=(32, 32))
    assert_same_as_one_rank(tmp_path)


def test_experts_in_mxfp4_are_split(tmp_path):
    def convert(name, weight):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)

    build(tmp_path, "gpt_oss", **FAMILIES["gpt_oss"])
    quantize(tmp_path, {"quant_method": "mxfp4"}, convert, lambda name: name.endswith("_proj"))
    assert_same_as_one_rank(tmp_path)


def test_an_adapter_is_merged_into_each_slice(tmp_path):
    tensors = factors() | factors("model.layers.1.mlp.down_proj", inputs=96)
    adapter = write_adapter(tmp_path / "adapter", tensors=tensors)
    (folder := tmp_path / "base").mkdir()
    assert_same_as_one_rank(build(folder), adapter=str(adapter))


@pytest.mark.parametrize("wrapper", ["mistral3", "gemma3", "qwen3_5_moe", "qwen3_vl_moe"])
def test_the_text_model_of_a_wrapper_is_split(tmp_path, wrapper):
    build_wrapper(tmp_path, wrapper)
    assert_same_as_one_rank(tmp_path)

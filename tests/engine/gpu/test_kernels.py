from dataclasses import replace

import pytest

pytest.importorskip("triton")

import torch

from engine.backend import BLOCK, Chunk, blocks_for
from engine.gpu import attention, checks, plain
from engine.gpu.batch import StepTensors, lay_out
from tests.engine.gpu.device import DEVICE, KERNEL_TOLERANCE, ON_GPU
from tests.engine.gpu.shapes import REAL, gemma, mixture, shape


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "model",
    [
        shape(heads=3, kv_heads=1, head_size=24, hidden=72, inner=2100, head_norms=True),
        slow(shape(heads=2, kv_heads=2, head_size=8)),
        slow(shape(heads=20, kv_heads=1)),
        slow(gemma(heads=2, kv_heads=1, head_size=256)),
        slow(mixture(hidden=200, inner=72)),
        slow(REAL["SmolLM2-135M"]),
        slow(REAL["Llama-3.1-8B"]),
    ],
)
def test_every_kernel_computes_what_plain_torch_does(model, monkeypatch):
    wide_heads = model.layers[0].attention.head_size >= 128
    if ON_GPU and wide_heads and torch.cuda.get_device_properties(0).shared_memory_per_block_optin < 120 * 1024:
        pytest.skip("in float32, attention over these heads needs more shared memory than this GPU has")
    monkeypatch.setattr(checks, "TOLERANCE", KERNEL_TOLERANCE)
    checks.check_kernels(model, DEVICE, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("model", [REAL["Qwen3-8B"], REAL["Gemma-3-1B"], mixture(hidden=256, inner=128)])
def test_rounding_to_bfloat16_is_well_within_the_start_up_tolerance(model, monkeypatch):
    monkeypatch.setattr(checks, "TOLERANCE", checks.TOLERANCE / 3)
    checks.check_kernels(model, DEVICE, torch.bfloat16)


@pytest.mark.parametrize(
    ("start", "count", "window"),
    [(4500, 1, 8192), (128, 1, 512), (400, 3, 130), (60, 70, 512), (100, 70, 5), (9, 9, 1)],
)
def test_attention_reads_its_own_keys_and_no_others(start, count, window):
    torch.manual_seed(0)
    spec, end = replace(shape(heads=2, kv_heads=1).layers[0].attention, window=window), start + count
    blocks = (1 + torch.randperm(blocks_for(end))).tolist()
    chunks = [Chunk([0] * count, start, blocks, 0)]
    cache = torch.full((2, len(blocks) + 1, 1, BLOCK, spec.head_size), torch.nan)
    for position in range(max(0, start - window + 1), end):
        cache[:, blocks[position // BLOCK], :, position % BLOCK] = torch.randn(2, 1, spec.head_size)
    qkv, cache = torch.randn(count + 1, 4, spec.head_size).to(DEVICE), cache.to(DEVICE)
    arrays = lay_out(chunks, attention.tile_rows(spec), padded_to=count + 1)
    batch = StepTensors(**{name: torch.from_numpy(array).to(DEVICE) for name, array in arrays.items()})
    got = attention.attend(spec, qkv, cache, batch)
    want = plain.attend(spec, qkv[:count, :2], cache.nan_to_num(), chunks)
    torch.testing.assert_close(got[:count], want, atol=KERNEL_TOLERANCE, rtol=KERNEL_TOLERANCE)
    assert not got[count].any()

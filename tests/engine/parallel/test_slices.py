"""A slice reads as the same part of the whole tensor does, whatever holds it."""

import gguf
import numpy as np
import pytest

from engine.weights.fp8 import Fp8Tensor
from engine.weights.slices import cut
from engine.weights.stored import StoredTensor

RANDOM = np.random.default_rng(0)


def stored(file, values, dtype, shape=None):
    file.write_bytes(b"head" + values.tobytes())
    return StoredTensor(file, dtype, shape or values.shape, 4, values.nbytes)


def assert_is_part(whole, axis, spans):
    part, want = cut(whole, axis, spans), whole.floats().take([at for span in spans for at in span], axis)
    assert part.shape == want.shape
    assert np.array_equal(part.floats(), want)
    assert np.array_equal(part.floats(1, 3), want[1:3])
    assert np.array_equal(part.floats(len(want) - 1, 10_000), want[-1:])
    return part


@pytest.mark.parametrize("shape", [(8, 8), (8, 2048), (8, 8, 8), (8, 8, 2048)])
def test_stretches_of_any_axis_are_joined_in_order(tmp_path, shape):
    whole = stored(tmp_path / "w", RANDOM.normal(size=shape).astype(np.float32), "F32")
    for axis, length in enumerate(shape):
        assert_is_part(whole, axis, [range(length // 4, length // 2), range(3 * length // 4, length)])


@pytest.mark.parametrize(("span", "dtype"), [(range(32, 96), "Q8_0"), (range(48, 96), "F32")])
def test_blocks_are_widened_only_if_a_cut_goes_through_one(tmp_path, span, dtype):
    blocks = gguf.quantize(RANDOM.normal(size=(6, 96)).astype(np.float32), gguf.GGMLQuantizationType.Q8_0)
    whole = stored(tmp_path / "w", blocks, "Q8_0", (6, 96))
    assert assert_is_part(whole, 1, [span]).dtype == dtype
    assert assert_is_part(whole, 0, [range(3, 6)]).dtype == "Q8_0"


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("tile", [(16, 16), (32, 32), (1, 96), (96, 96), (64, 64)])
def test_a_slice_of_fp8_weights_stays_in_8_bits(tmp_path, tile, axis):
    codes = stored(tmp_path / "codes", RANDOM.integers(0, 127, (96, 96), np.uint8), "F8_E4M3")
    scales = stored(tmp_path / "scales", RANDOM.random([-(-96 // side) for side in tile], np.float32), "F32")
    for span in (range(48), range(48, 96)):
        assert isinstance(assert_is_part(Fp8Tensor((96, 96), codes, scales, tile), axis, [span]), Fp8Tensor)

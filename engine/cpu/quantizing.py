"""Quantizes floats to Q8_0 or Q4_0 blocks, for `--quantize`.

The output is byte for byte that of `gguf.quantize`, which is too slow to run at every start. It must never change,
because resume tokens identify a quantized model only by its source weights and the type.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu.compiler import entry_point
from engine.cpu.quantized import BLOCK_WEIGHTS, QUANTIZED, Bytes


@entry_point
def _quantize_blocks(blocks: Floats, sizes: NDArray[np.int32], bits: int, scales: Floats, out: Bytes) -> None:
    one, half = np.float32(1), np.float32(0.5)
    for index in range(len(blocks)):
        # Compare magnitudes as integers: the order is the same, and NaN is largest, so a NaN ends up in the scale.
        most = np.int32(0)
        for i in range(BLOCK_WEIGHTS):
            most = max(most, np.int32(sizes[index, i] & 0x7FFFFFFF))
        first = 0
        while sizes[index, first] & 0x7FFFFFFF != most:
            first += 1
        peak = blocks[index, first]
        scales[index] = scale = abs(peak) / np.float32(127) if bits == 8 else peak / np.float32(-8)
        factor = one / scale if scale else np.float32(0)
        if bits == 8:
            for i in range(BLOCK_WEIGHTS):
                value = blocks[index, i] * factor
                whole = np.trunc(value)
                out[index, 2 + i] = np.int32(whole + np.trunc((value - whole) / half))
        else:
            for i in range(BLOCK_WEIGHTS // 2):
                low = np.int32(blocks[index, i] * factor + np.float32(8.5))
                high = np.int32(blocks[index, BLOCK_WEIGHTS // 2 + i] * factor + np.float32(8.5))
                out[index, 2 + i] = np.minimum(low, 15) | np.minimum(high, 15) << 4


def to_float16(values: Floats) -> NDArray[np.float16]:
    """Raises `OverflowError` unless all values stay finite, since the model would otherwise fail every request."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    if not np.isfinite(halves).all():
        raise OverflowError
    return halves


def quantize(rows: Floats, form: str) -> Bytes:
    """[row][depth] to [row][bytes]. A row is first padded with zeros to whole blocks. Raises `OverflowError`."""
    kind = QUANTIZED[form]
    if missing := -rows.shape[1] % BLOCK_WEIGHTS:
        rows = np.pad(rows, ((0, 0), (0, missing)))
    blocks = np.ascontiguousarray(rows).reshape(-1, BLOCK_WEIGHTS)
    scales, out = np.empty(len(blocks), np.float32), np.empty((len(blocks), kind.span_bytes), np.uint8)
    _quantize_blocks(blocks, blocks.view(np.int32), kind.bits, scales, out)
    out[:, :2].view(np.float16)[:, 0] = to_float16(scales)
    return out.reshape(len(rows), -1)

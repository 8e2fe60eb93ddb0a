# mypy: allow-untyped-decorators
"""Weight-only FP8: matrix products whose weights stay in 8 bits on the device.

Each weight is scaled and rounded to the model's type just before it is multiplied, so the result equals that of
dequantizing at load. `torch._scaled_mm` is not used, because it would need the activations in 8 bits too.

With few rows, a product is bound by reading the weights, and one kernel dequantizes them in registers. A matrix with
too few outputs to fill the GPU is also *split* along its inputs (split-K). With many rows, that kernel would dequantize
each weight again for every tile of rows, so the matrix is dequantized once into a scratch buffer for cuBLAS.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.gpu.fused import OPTIONS, PRECISION
from engine.gpu.matrix import MOST_DEPTH, Matrix, load_weights
from engine.gpu.reading import copy_rows
from engine.weights.fp8 import Fp8Tensor

# With more rows than this, cuBLAS multiplies.
MOST_ROWS = 512
ENOUGH_PROGRAMS, MOST_SPLITS, SHORTEST_SPLIT = 256, 8, 4 * MOST_DEPTH
# How many numbers one program takes when the splits are added up.
SHARE = 512


def common_tile(parts: Sequence[Fp8Tensor]) -> tuple[int, int]:
    """The largest tile within which the scale never changes, once the parts are stacked."""
    inputs = parts[0].shape[1]
    heights = [part.tile[0] for part in parts if part.tile[0] < part.shape[0]]
    widths = [part.tile[1] for part in parts if part.tile[1] < inputs]
    return math.gcd(*heights, *(part.shape[0] for part in parts)), math.gcd(*widths) or inputs


def held_bytes(parts: Sequence[Fp8Tensor]) -> int:
    (height, width), outputs, inputs = common_tile(parts), sum(part.shape[0] for part in parts), parts[0].shape[1]
    return outputs * inputs + 4 * (outputs // height) * math.ceil(inputs / width)


def stack(parts: Sequence[Fp8Tensor], device: str) -> Matrix:
    """Upload FP8 matrices as one, stacked by output. They have the same inputs, but their scale tiles may differ."""
    heights, inputs = [part.shape[0] for part in parts], parts[0].shape[1]
    height, width = common_tile(parts)
    codes, grids = torch.empty(sum(heights), inputs, dtype=torch.uint8, device=device), []
    for part, own in zip(parts, codes.split(heights), strict=True):
        copy_rows(part.codes, own)
        rows, columns = np.arange(0, len(own), height) // part.tile[0], np.arange(0, inputs, width) // part.tile[1]
        grids.append(part.scale_grid()[np.ix_(rows, columns)])
    scales = torch.from_numpy(np.concatenate(grids)).contiguous().to(device)
    return Matrix(codes.view(torch.float8_e4m3fn), scales, (height, width))


def product(
    x: Tensor, matrix: Matrix, bias: Tensor | None, scratch: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """[row][inputs] to [row][outputs], in `out` if that is given. Only a matrix in FP8 has a `scratch`."""
    if scratch is not None and len(x) <= MOST_ROWS:
        return multiply(x, matrix, bias, out)
    weight = matrix.values if scratch is None else widen(matrix, scratch)
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def widen(matrix: Matrix, scratch: Tensor) -> Tensor:
    """Returns [output][input], as a view of `scratch`."""
    (outputs, inputs), options = matrix.values.shape, matrix.launch_options(1, scratch.element_size())
    del options["ROWS"]
    grid = triton.cdiv(inputs, options["DEPTH"]), triton.cdiv(outputs, options["OUTPUTS"])
    out = scratch[: outputs * inputs].view(outputs, inputs)
    _widen[grid](matrix.values, matrix.scales, out, outputs, **options)
    return out


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """For at most `MOST_ROWS` rows. `x` and `out` are contiguous."""
    rows, (outputs, inputs) = len(x), matrix.values.shape
    out = x.new_empty(rows, outputs) if out is None else out
    options = matrix.launch_options(rows, x.element_size())
    tiles = triton.cdiv(outputs, options["OUTPUTS"])
    # The number of splits does not depend on the rows, so checking each tile size compiles all that serving needs.
    splits = max(1, min(MOST_SPLITS, ENOUGH_PROGRAMS // tiles, inputs // SHORTEST_SPLIT))
    parts = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    span = triton.cdiv(inputs, splits * MOST_DEPTH) * MOST_DEPTH
    # Programs that read the same weights are adjacent in the grid, so that all but the first find them in the cache.
    grid = triton.cdiv(rows, options["ROWS"]), tiles, splits
    _multiply[grid](x, matrix.values, matrix.scales, bias, parts, rows, outputs, SPAN=span, **options)
    if splits > 1:
        _add_splits[(triton.cdiv(out.numel(), SHARE),)](parts, out, rows, outputs, splits, SHARE, **OPTIONS)
    return out


@triton.jit
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first, output = tl.program_id(0) * DEPTH, tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    weights = load_weights(codes, scales, tl.minimum(output, outputs - 1), first, INPUTS, HEIGHT, WIDTH, DEPTH)
    row, column = output.to(tl.int64)[:, None], (first + tl.arange(0, DEPTH))[None, :]
    tl.store(out + row * INPUTS + column, weights.to(out.dtype.element_ty), mask=(row < outputs) & (column < INPUTS))


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes [split][row][output]."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[None, :]
    output, split = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(2)
    within = tl.minimum(output, outputs - 1)
    total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    for first in range(split * SPAN, tl.minimum((split + 1) * SPAN, INPUTS), DEPTH):
        column = (first + tl.arange(0, DEPTH))[:, None]
        given = tl.load(x + row * INPUTS + column, mask=(row < rows) & (column < INPUTS), other=0.0)
        weights = load_weights(codes, scales, within, first, INPUTS, HEIGHT, WIDTH, DEPTH)
        total = tl.dot(weights.to(given.dtype), given, total, input_precision=PRECISION)
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + within).to(tl.float32), 0.0)[:, None]
    place = (split * rows + row).to(tl.int64) * outputs + output[:, None]
    tl.store(out + place, total.to(out.dtype.element_ty), mask=(row < rows) & (output < outputs)[:, None])


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    parts: tl.tensor, out: tl.tensor, rows: tl.tensor, outputs: tl.tensor, SPLITS: tl.constexpr, SHARE: tl.constexpr
) -> None:
    place, count = tl.program_id(0) * SHARE + tl.arange(0, SHARE), rows * outputs
    total = tl.full([SHARE], 0.0, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * count + place, mask=place < count, other=0.0)
    tl.store(out + place, total.to(out.dtype.element_ty), mask=place < count)

# mypy: allow-untyped-decorators
"""A matrix of weights on the device, and how the kernels that multiply by it read it.

    values  [output][input]
    scales  [output // tile height][input // tile width]

The weights are a product's left operand, because Hopper's tensor cores take only that one from registers.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from engine.gpu.fused import OPTIONS

# Tile sizes: how many rows one program takes, and how many outputs go with that.
TILES = {16: 64, 64: 128, 128: 128}
# Each pass of a product's loop takes MOST_DEPTH inputs, or as many as fit in PASS_BYTES of shared memory.
MOST_DEPTH, PASS_BYTES = 128, 24 * 1024
STAGES = 4


@dataclass(frozen=True, slots=True)
class Matrix:
    # In the model's type, or in FP8 with a float32 scale for each tile.
    values: Tensor
    scales: Tensor | None = None
    tile: tuple[int, int] = (1, 1)

    def launch_options(self, rows: int, itemsize: int) -> dict[str, int]:
        """The kernel's tile sizes and launch options, for `rows` rows of activations with `itemsize` bytes each."""
        inputs, (height, width) = self.values.shape[1], self.tile
        each = min((tile for tile in TILES if rows <= tile), default=max(TILES))
        fits = PASS_BYTES // (each * itemsize + TILES[each] * self.values.element_size())
        depth = min(MOST_DEPTH, 1 << fits.bit_length() - 1)
        if self.scales is not None and width < inputs:
            # A pass that lies within one tile needs only one scale for each output.
            depth = max(16, math.gcd(width, depth))
        shape = {"INPUTS": inputs, "HEIGHT": height, "WIDTH": width, "OUTPUTS": TILES[each], "DEPTH": depth}
        return shape | OPTIONS | {"ROWS": each, "num_warps": TILES[each] // 16, "num_stages": STAGES}


@triton.jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    output: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[output][DEPTH inputs from `first`], with their scales applied. Past the last input they are zero."""
    column = (first + tl.arange(0, DEPTH))[None, :]
    weights = tl.load(values + output.to(tl.int64)[:, None] * INPUTS + column, mask=column < INPUTS, other=0.0)
    if scales is not None:
        own = scales + output // HEIGHT * ((INPUTS + WIDTH - 1) // WIDTH)
        if WIDTH == INPUTS:
            scale = tl.load(own)[:, None]
        elif WIDTH % DEPTH == 0:
            scale = tl.load(own + first // WIDTH)[:, None]
        else:
            scale = tl.load(own[:, None] + column // WIDTH, mask=column < INPUTS, other=0.0)
        weights = weights.to(tl.float32) * scale
    return weights

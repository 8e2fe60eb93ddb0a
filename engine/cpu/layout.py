"""The arrays that the kernels work on. Every width is padded with zeros to whole panels.

The KV cache is float32 or float16, `[block][layer][KV head]`, and each of those holds:

    keys    [head size][16 tokens]      16 columns of a strip, which are tokens, so scores are a tile
    values  [16 tokens][head size]      16 deep, so the weighted sum is a tile for each strip of columns
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu.host import PANEL
from engine.cpu.linear import Linears

Integers = NDArray[np.int64]

# The most queries (rows times heads of a group) that share one pass over a sequence's keys.
QUERIES = 24
# Where each of a layer's `Linear`s is among them, and how many there are.
QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN, LINEARS_PER_LAYER = range(8)


class Sizes(NamedTuple):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    padded_head: int
    # Where a row of `Work.qkv` has its keys and its values.
    keys_start: int
    values_start: int
    head_norms: bool
    # Whether any weights are quantized, so that activations must be rounded.
    rounds: bool
    epsilon: float


class PackedModel(NamedTuple):
    sizes: Sizes
    windows: Integers
    # [2 * layer] before attention, [2 * layer + 1] before the MLP, and the final one last.
    norms: Floats
    # [layer][queries, keys][head size]
    head_norms: Floats
    # For each layer, one for each of the roles above. Then the head, and the embedding if it is not the head.
    linears: Linears


class StepArrays(NamedTuple):
    # For each row: its token, its position, and where its sequence's blocks start in `blocks`.
    tokens: Integers
    positions: Integers
    tables: Integers
    blocks: Integers
    # Consecutive rows of one sequence attend together: [group][first row, rows, the sequence's first group, its groups]
    groups: Integers
    # [row][cosines, sines][head size / 2]
    rotations: Floats
    # The rows whose logits are wanted.
    wanted: Integers


class Work(NamedTuple):
    """One step's activations, a row for each token."""

    residual: Floats
    normed: Floats
    qkv: Floats
    attended: Floats
    inner: Floats
    logits: Floats
    # As `rounding.py` lays them out: `normed` or `attended`, whichever was last written, and `inner`.
    rounded: NDArray[np.int32]
    rounded_inner: NDArray[np.int32]
    # A row for each thread.
    scratch: Floats


def padded(size: int, unit: int = PANEL) -> int:
    return -(-size // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Starts on a cache line, so no vector straddles two. Pages that are never touched take no memory."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    zeros: NDArray[Any] = raw[start : start + size].view(dtype).reshape(shape)
    return zeros

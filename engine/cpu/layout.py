"""The arrays that the kernels work on. Every width is padded with zeros to whole panels.

The KV cache is float32 or float16, `[block][attention layer][KV head]`, and each of those holds:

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
# Indices into a layer's `projections`: the output projection of attention and of a delta layer, and an MLP's three.
OUTPUT, DELTA_OUTPUT = 3, 4
GATE, UP, DOWN, MLP_LINEARS = range(4)


class Sizes(NamedTuple):
    """The model's dimensions and switches, which are the same in every layer."""

    hidden: int
    # How many layers have attention. They all have the same shape.
    cached_layers: int
    heads: int
    kv_heads: int
    head_size: int
    padded_head: int
    # How many pairs of a head RoPE turns.
    pairs: int
    score_scale: float
    # Where a row of `Work.qkv` has its keys and its values.
    keys_start: int
    values_start: int
    head_norms: bool
    gated: bool
    output_norms: bool
    # Whether the activation is GELU, and not SiLU.
    gelu: bool
    experts: int
    chosen: int
    normalizes_chosen: bool
    # Which `Linear` gives the logits.
    head: int
    # Whether any weights are quantized, so that activations must be rounded.
    rounds: bool
    embedding_scale: float
    epsilon: float


class Layer(NamedTuple):
    # The index of the layer's first `Linear`.
    first: int
    # Whether it is a delta layer, and its index among the layers of its own kind.
    recurrent: int
    number: int
    window: int
    # Which of `StepArrays.rotations` it takes.
    rope: int
    has_experts: int


LAYER = np.dtype([(name, np.int64) for name in Layer._fields])


class DeltaSizes(NamedTuple):
    """See `delta.py`. The defaults are for a model with no delta layers."""

    layers: int = 0
    key_heads: int = 0
    # How many value heads read one key head.
    sharing: int = 0
    tiled: bool = False
    key_size: int = 0
    value_size: int = 0
    padded_key: int = 0
    padded_value: int = 0
    channels: int = 0
    taps: int = 0
    # How many floats of a slot one key head of one layer takes.
    head_state: int = 0
    # Offsets in a row of `Work.qkv`. These parts follow the convolution's inputs.
    gates_start: int = 0
    strengths_start: int = 0
    decays_start: int = 0
    row_width: int = 0
    epsilon: float = 0.0


class DeltaModel(NamedTuple):
    sizes: DeltaSizes
    # A row for each delta layer: [key head][tap][channel], two of [value head], and [padded value].
    convolutions: Floats
    rates: Floats
    decay_biases: Floats
    norms: Floats


class PackedModel(NamedTuple):
    sizes: Sizes
    # One `LAYER` record for each layer.
    layers: NDArray[Any]
    # `norms` has [2 * layer] before attention, [2 * layer + 1] before the MLP, and the final norm last. `output_norms`
    # has the norms that follow attention and the MLP, if the model has them.
    norms: Floats
    output_norms: Floats
    # [attention layer][queries, keys][head size]
    head_norms: Floats
    delta: DeltaModel
    # Each layer's projections. Then the head, and the embedding if it is not the head.
    linears: Linears


class StepArrays(NamedTuple):
    # For each row: its number, its token, its position, and where its sequence's blocks start in `blocks`.
    rows: Integers
    tokens: Integers
    positions: Integers
    tables: Integers
    blocks: Integers
    # Consecutive rows of one sequence attend together: [group][first row, rows, the sequence's first group, its groups]
    groups: Integers
    # [RoPE][row][cosines, sines][pair]
    rotations: Floats
    # For each layer, a single run of all rows, so that a dense MLP can use the experts' kernel `products.gate`.
    whole_runs: Integers
    # The rows whose logits are wanted.
    wanted: Integers


class Activations(NamedTuple):
    """The input of a matrix product, with a row for each token."""

    floats: Floats
    # The same in int8, for quantized weights. Room is reserved by row, but `rounding.py` gives the order within it.
    rounded: NDArray[np.int32]


class Work(NamedTuple):
    """One step's activations, a row for each token."""

    residual: Floats
    # With output norms: the output of attention or the MLP, until the next norm adds it to the residual.
    update: Floats
    normed: Activations
    qkv: Floats
    # The outputs of attention and of a delta layer. They are separate because their widths, and so their zero padding,
    # differ.
    attended: Activations
    recalled: Activations
    inner: Activations
    logits: Floats
    # A row for each thread.
    scratch: Floats


def padded(size: int, unit: int = PANEL) -> int:
    return -(-size // unit) * unit


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Zeros that start on a cache line, so that no vector straddles two.

    Pages take memory only once they are written.
    """
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    zeros: NDArray[Any] = raw[start : start + size].view(dtype).reshape(shape)
    return zeros

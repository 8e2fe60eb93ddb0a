# mypy: allow-untyped-decorators
"""Fused kernels for the small operations between a layer's matrix products: norms, RoPE and the activation.

Only the number of rows varies between steps, and no kernel is specialised on it, so none is compiled while serving.
"""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from engine.backend import BLOCK
from engine.gpu.batch import StepTensors
from engine.gpu.support import GELU
from engine.models.spec import AttentionSpec

# About how many numbers one program takes.
SHARE = 2048
# Triton's default for fusing a multiply with an add depends on its version, and it warns unless told.
OPTIONS = {"enable_fp_fusion": True}
# By default, tensor cores would round float32 inputs to TF32. This setting has no effect on 16-bit types.
PRECISION = tl.constexpr("ieee")


def add_and_norm(
    residual: Tensor, update: Tensor, update_weight: Tensor | None, weight: Tensor, epsilon: float
) -> Tensor:
    """Add `update` to `residual` in place, after an RMS norm if `update_weight` is given.

    Returns the sum's RMS norm.
    """
    rows, size = residual.shape
    out, width = residual.new_empty(rows, size), triton.next_power_of_2(size)
    each = max(1, SHARE // width)
    inputs = (residual, update, update_weight, weight, out, rows, epsilon)
    _add_and_norm[(triton.cdiv(rows, each),)](*inputs, SIZE=size, WIDTH=width, ROWS=each, num_warps=8, **OPTIONS)
    return out


def rotate_and_cache(
    spec: AttentionSpec,
    qkv: Tensor,
    cache: Tensor,
    batch: StepTensors,
    rotations: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> None:
    """Apply RoPE, to the queries in place, and write the keys and values to their slots.

    `rotations` is [position][cosine, sine][head size / 2]. `norms`, if heads are normed, is [query, key][head size].
    """
    vectors, width = len(qkv) * (spec.heads + 2 * spec.kv_heads), triton.next_power_of_2(spec.head_size // 2)
    each = max(1, SHARE // (2 * width))
    shape = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HALF": spec.head_size // 2, "BLOCK": BLOCK}
    inputs = (qkv, cache[0], cache[1], batch.positions, batch.slots, rotations, norms, vectors, epsilon)
    _rotate_and_cache[(triton.cdiv(vectors, each),)](*inputs, WIDTH=width, VECTORS=each, **shape, **OPTIONS)


def gate(joined: Tensor, activation: str) -> Tensor:
    """The activation of the left half of each row, times the right half."""
    rows, size = len(joined), joined.shape[1] // 2
    out, width = joined.new_empty(rows, size), min(SHARE, triton.next_power_of_2(size))
    each = SHARE // width
    _gate[triton.cdiv(rows, each), triton.cdiv(size, width)](
        joined, out, rows, GELU=activation == GELU, SIZE=size, WIDTH=width, ROWS=each, **OPTIONS
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    update_weight: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    place, live = row * SIZE + column, (row < rows) & (column < SIZE)
    x = tl.load(update + place, mask=live, other=0.0).to(tl.float32)
    if update_weight is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x *= tl.load(update_weight + column, mask=column < SIZE, other=0.0).to(tl.float32)
    x += tl.load(residual + place, mask=live, other=0.0).to(tl.float32)
    tl.store(residual + place, x.to(residual.dtype.element_ty), mask=live)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
    x *= tl.load(weight + column, mask=column < SIZE, other=0.0).to(tl.float32)
    tl.store(out + place, x.to(out.dtype.element_ty), mask=live)


@triton.jit(do_not_specialize=["vectors"])
def _rotate_and_cache(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotations: tl.tensor,
    norms: tl.tensor,
    vectors: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """A *vector* is one head of one row: a query, a key or a value. RoPE pairs its low half with its high half."""
    vector = (tl.program_id(0) * VECTORS + tl.arange(0, VECTORS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    row, head = vector // (HEADS + 2 * KV_HEADS), vector % (HEADS + 2 * KV_HEADS)
    live = (vector < vectors) & (column < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    source = qkv + vector.to(tl.int64) * (2 * HALF) + column
    given_low, given_high = tl.load(source, mask=live, other=0.0), tl.load(source + HALF, mask=live, other=0.0)

    low, high = given_low.to(tl.float32), given_high.to(tl.float32)
    if norms is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        weight = norms + tl.where(is_query, 0, 2 * HALF) + column
        low *= shrink * tl.load(weight, mask=live, other=0.0).to(tl.float32)
        high *= shrink * tl.load(weight + HALF, mask=live, other=0.0).to(tl.float32)
    rotation = rotations + tl.load(positions + row, mask=vector < vectors, other=0).to(tl.int64) * (2 * HALF) + column
    cosine, sine = tl.load(rotation, mask=live, other=0.0), tl.load(rotation + HALF, mask=live, other=0.0)
    turned_low = (low * cosine - high * sine).to(qkv.dtype.element_ty)
    turned_high = (high * cosine + low * sine).to(qkv.dtype.element_ty)
    tl.store(source, turned_low, mask=live & is_query)
    tl.store(source + HALF, turned_high, mask=live & is_query)

    slot = tl.load(slots + row, mask=vector < vectors, other=-1).to(tl.int64)
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    place = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * (2 * HALF) + column
    cached = live & (slot >= 0)
    tl.store(keys + place, turned_low, mask=cached & is_key)
    tl.store(keys + place + HALF, turned_high, mask=cached & is_key)
    tl.store(values + place, given_low, mask=cached & is_value)
    tl.store(values + place + HALF, given_high, mask=cached & is_value)


@triton.jit(do_not_specialize=["rows"])
def _gate(
    joined: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    live = (row < rows) & (column < SIZE)
    left = tl.load(joined + row * (2 * SIZE) + column, mask=live, other=0.0).to(tl.float32)
    right = tl.load(joined + row * (2 * SIZE) + SIZE + column, mask=live, other=0.0).to(tl.float32)
    # Both are x * sigmoid(z). In GELU's tanh form, z = 2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3).
    z = 1.5957691216057308 * (left + 0.044715 * left * left * left) if GELU else left
    active = left / (1 + tl.exp(tl.minimum(-z, 80.0)))
    tl.store(out + row * SIZE + column, (active * right).to(out.dtype.element_ty), mask=live)

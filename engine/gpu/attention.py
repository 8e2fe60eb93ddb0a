# mypy: allow-untyped-decorators
"""Paged attention as Triton kernels.

    qkv     [row][query heads, key heads, value heads][head size]
    cache   [keys, values][block][KV head][BLOCK][head size]

A program takes one tile of rows and one KV head. Its *lanes* are the tile's rows times the query heads that share that
KV head, so each key is read once for all of them. It loops over the keys, KEYS at a time, with an online softmax, while
the next keys and values are copied to shared memory.

Decoding has too few tiles to fill a GPU, so each sequence's keys are also *split* among several programs, as in flash
decoding, and a second kernel merges the results. The grid depends only on the number of tiles, as a CUDA graph needs.
"""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.backend import BLOCK
from engine.gpu.batch import StepTensors
from engine.gpu.fused import OPTIONS, PRECISION
from engine.models.spec import AttentionSpec

# Each pass of the loop takes as many keys as fit in KEY_BYTES, within the first two bounds.
FEWEST_KEYS, MOST_KEYS, KEY_BYTES = 16, 64, 16 * 1024
# Pipeline stages. On sm_90 this gives the keys and values 2 buffers when decoding, and 3 in prefill.
STAGES = 3
# The smallest side of a matrix product in Triton, and the height of Hopper's warp-group product.
DECODE_LANES, PREFILL_LANES = 16, 64
# Even a full batch is split, or one long sequence would hold up the step. A split with no keys ends at once.
FEWEST_SPLITS, MOST_SPLITS = 8, 32
ENOUGH_PROGRAMS = 2048
SHORTEST_SPLIT = 2 * MOST_KEYS


def tile_rows(spec: AttentionSpec) -> int:
    """How many rows a prefill tile has."""
    return max(1, PREFILL_LANES // (spec.heads // spec.kv_heads))


def attend(spec: AttentionSpec, qkv: Tensor, cache: Tensor, batch: StepTensors) -> Tensor:
    """Returns [row][heads * head size]. The batch's own keys and values are already in the cache."""
    out = qkv.new_empty(len(qkv), spec.heads * spec.head_size)
    group = triton.next_power_of_2(spec.heads // spec.kv_heads)
    width = max(16, triton.next_power_of_2(spec.head_size))
    keys = max(FEWEST_KEYS, min(MOST_KEYS, KEY_BYTES // (width * cache.element_size())))
    head = {"HEADS": spec.heads, "SIZE": spec.head_size, "WIDTH": width, **OPTIONS}
    shape = head | {"KV_HEADS": spec.kv_heads, "BLOCK": BLOCK, "KEYS": keys, "SHORTEST": SHORTEST_SPLIT}
    inputs = (qkv, cache[0], cache[1], batch.blocks, spec.window, math.log2(math.e) * spec.scale)
    if tiles := len(batch.prefill_tiles):
        # With heads wider than 128, a tile's results leave registers for the scores of only a few keys.
        own = shape | {"LANES": max(PREFILL_LANES, group), "KEYS": keys if width <= 128 else FEWEST_KEYS}
        _attend[tiles, spec.kv_heads, 1](batch.prefill_tiles, out, None, *inputs, num_stages=STAGES, **own)
    if tiles := len(batch.decode_tiles):
        splits = max(FEWEST_SPLITS, ENOUGH_PROGRAMS // (tiles * spec.kv_heads))
        splits = min(splits, MOST_SPLITS, triton.cdiv(spec.window, SHORTEST_SPLIT))
        parts = qkv.new_empty(tiles, spec.heads, splits, spec.head_size, dtype=torch.float32)
        masses = parts.new_empty(tiles, spec.heads, splits)
        _attend[tiles, spec.kv_heads, splits](
            batch.decode_tiles, parts, masses, *inputs, LANES=max(DECODE_LANES, group), num_stages=STAGES, **shape
        )
        _merge[tiles, spec.heads](batch.decode_tiles, parts, masses, out, splits, MOST=MOST_SPLITS, **head)
    return out


@triton.jit(do_not_specialize=["window"])
def _attend(
    tiles: tl.tensor,
    out: tl.tensor,
    masses: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SHORTEST: tl.constexpr,
) -> None:
    """With `masses`, writes one split's result and the log2 of its softmax's sum. Without, writes the output."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    table, start = blocks + tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)

    lane, column = tl.arange(0, LANES), tl.arange(0, WIDTH)[None, :]
    offset = lane // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + lane % (HEADS // KV_HEADS)
    row, position = (first_row + offset).to(tl.int64), (start + offset)[:, None]
    live = (offset < count)[:, None] & (column < SIZE)
    query = tl.load(qkv + (row * (HEADS + 2 * KV_HEADS) + head)[:, None] * SIZE + column, mask=live, other=0.0)

    oldest = tl.maximum(start - window + 1, 0)
    span = tl.maximum((start + count - oldest + splits * KEYS - 1) // (splits * KEYS) * KEYS, SHORTEST)
    begin = oldest + split * span
    end = tl.minimum(begin + span, start + count)

    # The running maximum starts finite, so that a lane with no visible key yet does not compute inf - inf.
    peak = tl.full([LANES], -1e30, tl.float32)
    total = tl.full([LANES], 0.0, tl.float32)
    mixed = tl.full([LANES, WIDTH], 0.0, tl.float32)
    # The block table is read one pass ahead. Triton divides its pipeline stages among dependent loads within a pass,
    # which would leave the keys and values a single buffer, and so no prefetching.
    key = begin + tl.arange(0, KEYS)
    block = tl.load(table + key // BLOCK, mask=key < end, other=0)
    for first_key in range(begin, end, KEYS):
        key = first_key + tl.arange(0, KEYS)
        # Slots past the end are masked on load, because another sequence may have left NaN there, and 0 * NaN is NaN.
        held = key < end
        place = ((block.to(tl.int64) * KV_HEADS + kv_head) * BLOCK + key % BLOCK)[:, None] * SIZE + column
        block = tl.load(table + (key + KEYS) // BLOCK, mask=key + KEYS < end, other=0)
        there = held[:, None] & (column < SIZE)
        scores = (
            tl.dot(query, tl.trans(tl.load(keys + place, mask=there, other=0.0)), input_precision=PRECISION) * scale
        )
        seen = held[None, :] & (key[None, :] <= position) & (key[None, :] > position - window)
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        value = tl.load(values + place, mask=there, other=0.0)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * shrink[:, None], input_precision=PRECISION)
        total = total * shrink + tl.sum(weights, 1)
        peak = new_peak

    divisor = tl.where(total == 0, 1.0, total)
    mixed = mixed / divisor[:, None]
    if masses is None:
        tl.store(out + (row * HEADS + head)[:, None] * SIZE + column, mixed.to(out.dtype.element_ty), mask=live)
    else:
        part = (tile.to(tl.int64) * HEADS + head) * splits + split
        tl.store(masses + part, tl.where(total == 0, float("-inf"), peak + tl.log2(divisor)), mask=offset < count)
        tl.store(out + part[:, None] * SIZE + column, mixed, mask=live & (total != 0)[:, None])


@triton.jit(do_not_specialize=["splits"])
def _merge(
    tiles: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """One head of one row: the mean of its splits, each weighted by its share of the softmax."""
    tile, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    split, column = tl.arange(0, MOST), tl.arange(0, WIDTH)
    part = (tile * HEADS + head) * splits + split
    mass = tl.load(masses + part, mask=split < splits, other=float("-inf"))
    written = (mass != float("-inf"))[:, None] & (column < SIZE)[None, :]
    results = tl.load(parts + part[:, None] * SIZE + column[None, :], mask=written, other=0.0)
    weights = tl.exp2(mass - tl.maximum(tl.max(mass, 0), -1e30))
    total = tl.sum(weights, 0)
    mixed = tl.sum(results * weights[:, None], 0) / tl.where(total == 0, 1.0, total)
    row = tl.load(tiles + 4 * tile).to(tl.int64)
    tl.store(out + (row * HEADS + head) * SIZE + column, mixed.to(out.dtype.element_ty), mask=column < SIZE)

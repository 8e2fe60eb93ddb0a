"""Paged attention with grouped queries and a sliding window.

It is batch invariant because sums always run over whole blocks, aligned to their positions in the sequence, and a
masked token has a weight of exactly zero.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.backend import BLOCK, Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import inline_kernel, kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, next_phase
from engine.cpu.functions import copy_padded, soften, times_sigmoid
from engine.cpu.host import STRIP
from engine.cpu.layout import Layer, Sizes, StepArrays
from engine.cpu.tiles import add_cache_product, element_bytes, store_in_cache
from engine.cpu.vectors import LANES, Pointer, at

# Of float32, or of uint16 for float16.
Cache = NDArray[Any]
# How many blocks' keys make a strip.
STRIP_BLOCKS = STRIP // BLOCK
# How many blocks ahead the KV cache is prefetched.
LOOK_AHEAD = 4


class Group(NamedTuple):
    """One item of attention: consecutive rows of one sequence, and one KV head."""

    first_row: int
    rows: int
    kv_head: int
    position: int
    table: Pointer
    # The blocks that its rows attend to.
    first_block: int
    last_block: int
    # Where this layer's and this head's keys are in the cache's first block, and the size of a block.
    keys: Pointer
    block_stride: int


@inline_kernel
def _group(item: int, sizes: Sizes, layer: int, window: int, batch: StepArrays, cache: Cache) -> Group:
    """Items are ordered by sequence and then by head, so that consecutive items read the same or adjacent memory."""
    first, count = batch.groups[item // sizes.kv_heads, 2], batch.groups[item // sizes.kv_heads, 3]
    kv_head, index = divmod(item - first * sizes.kv_heads, count)
    first_row, rows = batch.groups[first + index, 0], batch.groups[first + index, 1]
    position, table = batch.positions[first_row], at(batch.blocks, batch.tables[first_row])
    first_block, last_block = max(0, position + 1 - window) // BLOCK, (position + rows - 1) // BLOCK
    head_stride = 2 * BLOCK * sizes.padded_head
    keys = at(cache, (layer * sizes.kv_heads + kv_head) * head_stride)
    block_stride = sizes.cached_layers * sizes.kv_heads * head_stride
    return Group(first_row, rows, kv_head, position, table, first_block, last_block, keys, block_stride)


@inline_kernel
def _keys(group: Group, block: int) -> Pointer:
    """Where a block's keys start. Its values follow them. `block` is clamped to the group's last block."""
    return at(group.keys, group.table[min(block, group.last_block)] * group.block_stride)


@inline_kernel
def _ahead(group: Group, following: Group, block: int, wide: int) -> Pointer:
    """The address to prefetch. Past the last key it moves on to the values, and then to the next group's keys."""
    blocks, count = group.last_block + 1 - group.first_block, block + LOOK_AHEAD - group.first_block
    if count < blocks:
        return _keys(group, group.first_block + count)
    if count < 2 * blocks:
        return at(_keys(group, group.first_block + count - blocks), BLOCK * wide)
    return _keys(following, following.first_block + count - 2 * blocks)


@inline_kernel
def _rotation(sizes: Sizes, layer: Layer, batch: StepArrays, row: int) -> Pointer:
    return at(batch.rotations, (layer.rope * len(batch.rows) + row) * 2 * sizes.pairs)


@kernel
def _rotate(head: Pointer, sizes: Sizes, norm: Pointer, rotation: Pointer) -> None:
    size, half = sizes.head_size, sizes.pairs
    if sizes.head_norms:
        squares = np.float32(0)
        for i in range(size):
            squares += head[i] * head[i]
        scale = np.float32(1 / math.sqrt(squares / size + sizes.epsilon))
        for i in range(size):
            head[i] = head[i] * scale * norm[i]
    whole = half // LANES * LANES
    for i in range(0, whole, LANES):
        firsts, seconds = v.load(at(head, i)), v.load(at(head, half + i))
        cosines, sines = v.load(at(rotation, i)), v.load(at(rotation, half + i))
        v.store(at(head, i), v.subtract(v.multiply(firsts, cosines), v.multiply(seconds, sines)))
        v.store(at(head, half + i), v.add(v.multiply(seconds, cosines), v.multiply(firsts, sines)))
    for i in range(whole, half):
        first, second = head[i], head[half + i]
        head[i] = first * rotation[i] - second * rotation[half + i]
        head[half + i] = second * rotation[i] + first * rotation[half + i]


@kernel
def remember(
    turn: Turn, sizes: Sizes, layer: Layer, norms: Pointer, batch: StepArrays, qkv: Floats, cache: Cache
) -> Turn:
    """Apply RoPE to each row's keys, and write its keys and values to the KV cache."""
    size, wide, items = sizes.head_size, sizes.padded_head, len(batch.groups) * sizes.kv_heads
    item = claim(turn, items)
    while item >= 0:
        if begin_commit(turn, item):
            group = _group(item, sizes, layer.number, 1, batch, cache)
            # Prefetch the next item's whole block: a token's keys are a column, so they touch every cache line.
            following = _group(min(item + 1, items - 1), sizes, layer.number, 1, batch, cache)
            for i in range(0, BLOCK * wide, 64 // element_bytes(group.keys)):
                v.prefetch(at(_keys(following, following.last_block), i))
            for row in range(group.first_row, group.first_row + group.rows):
                heads = at(qkv, row * qkv.shape[1] + group.kv_head * size)
                key, value = at(heads, sizes.keys_start), at(heads, sizes.values_start)
                _rotate(key, sizes, at(norms, size), _rotation(sizes, layer, batch, row))
                block, slot = divmod(batch.positions[row], BLOCK)
                keys = _keys(group, block)
                for i in range(0, size, LANES):
                    store_in_cache(at(keys, i * BLOCK + slot), BLOCK, at(key, i))
                    store_in_cache(at(keys, (BLOCK + slot) * wide + i), 1, at(value, i))
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)


@inline_kernel
def _attend_item(
    turn: Turn,
    item: int,
    sizes: Sizes,
    layer: Layer,
    norm: Pointer,
    group: Group,
    following: Group,
    batch: StepArrays,
    qkv: Floats,
    out: Floats,
    own: Pointer,
) -> None:
    size, wide, sharing = sizes.head_size, sizes.padded_head, sizes.heads // sizes.kv_heads
    count, first_block, last_block = group.rows * sharing, group.first_block, group.last_block
    origin, span = first_block * BLOCK, (last_block + 1 - first_block) * BLOCK
    # Buffers are padded because a strip may overhang the last block, or a head. A row of scores is also an odd number
    # of vectors long, or the rows of a long sequence would all map to the same CPU cache sets.
    stride, room = (span + STRIP - LANES) | LANES, wide + STRIP - LANES
    queries, mixed, scores = own, at(own, count * wide), at(own, count * (wide + room))
    sums = at(scores, count * stride)

    scale, head_stride = v.splat(sizes.score_scale), 2 * size if sizes.gated else size
    for query in range(count):
        row, head = group.first_row + query // sharing, group.kv_head * sharing + query % sharing
        source, target = at(qkv, row * qkv.shape[1] + head * head_stride), at(queries, query * wide)
        for i in range(0, size, LANES):
            v.store(at(target, i), v.load(at(source, i)))
        _rotate(target, sizes, norm, _rotation(sizes, layer, batch, row))
        for i in range(0, size, LANES):
            v.store(at(target, i), v.multiply(v.load(at(target, i)), scale))
    for i in range(0, count * (room + stride), LANES):
        v.store(at(mixed, i), v.splat(0))

    for block in range(first_block, last_block + 1, STRIP_BLOCKS):
        keys = _keys(group, block), _keys(group, block + 1)
        ahead = _ahead(group, following, block, wide), _ahead(group, following, block + 1, wide)
        add_cache_product(count, at(scores, block * BLOCK - origin), stride, queries, wide, size, keys, BLOCK, ahead)

    for query in range(count):
        last = group.position + query // sharing
        sums[query] = soften(at(scores, query * stride), span, max(0, last + 1 - layer.window) - origin, last - origin)

    for block in range(first_block, last_block + 1):
        values, weights = at(_keys(group, block), BLOCK * wide), at(scores, block * BLOCK - origin)
        upcoming = _ahead(group, following, block + span // BLOCK, wide)
        # Stop at the last token: later slots may hold NaN from an earlier sequence, and zero times NaN is NaN.
        depth = min(BLOCK, group.position + group.rows - block * BLOCK)
        for i in range(0, wide, STRIP):
            second = min(i + LANES, wide - LANES)
            columns, ahead = (
                (at(values, i), at(values, second)),
                (at(upcoming, i * BLOCK), at(upcoming, second * BLOCK)),
            )
            add_cache_product(count, at(mixed, i), room, weights, stride, depth, columns, wide, ahead)

    if not begin_commit(turn, item):
        return
    for query in range(count):
        row, head = group.first_row + query // sharing, group.kv_head * sharing + query % sharing
        result, share = at(mixed, query * room), v.splat(np.float32(1) / sums[query])
        gates = at(qkv, row * qkv.shape[1] + head * head_stride + size)
        for i in range(0, size, LANES):
            mean = v.multiply(v.load(at(result, i)), share)
            v.store(at(result, i), times_sigmoid(mean, v.load(at(gates, i))) if sizes.gated else mean)
        copy_padded(at(out, row * out.shape[1] + head * size), size, result, size)
    end_commit(turn, item)


@kernel
def attend(
    turn: Turn,
    sizes: Sizes,
    layer: Layer,
    norm: Pointer,
    batch: StepArrays,
    qkv: Floats,
    cache: Cache,
    out: Floats,
    own: Pointer,
) -> Turn:
    items = len(batch.groups) * sizes.kv_heads
    item = claim(turn, items)
    while item >= 0:
        group = _group(item, sizes, layer.number, layer.window, batch, cache)
        following = _group(min(item + 1, items - 1), sizes, layer.number, layer.window, batch, cache)
        _attend_item(turn, item, sizes, layer, norm, group, following, batch, qkv, out, own)
        item = claim(turn, items)
    return next_phase(turn)

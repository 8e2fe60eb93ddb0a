"""Paged attention with grouped queries and a sliding window.

Sums run over whole blocks at their places in the sequence, and a masked token weighs exactly zero. So a row's result
has the same bits whichever rows it is grouped with.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import BLOCK
from engine.cpu import vectors as v
from engine.cpu.compiler import kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, next_phase
from engine.cpu.host import PANEL
from engine.cpu.layout import Sizes, StepArrays, Work
from engine.cpu.tiles import add_cache_product, store_in_cache
from engine.cpu.vectors import LANES, Pointer, at

# Of float32, or of uint16 for float16.
Cache = NDArray[Any]
# How many blocks' keys make a panel.
PAIR = PANEL // BLOCK


@kernel
def _keys_of(cache: Cache, sizes: Sizes, block: int, layer: int, kv_head: int) -> Pointer:
    """The block's values follow its keys."""
    return at(cache, ((block * sizes.layers + layer) * sizes.kv_heads + kv_head) * 2 * BLOCK * sizes.padded_head)


@kernel
def _rotate(head: Pointer, sizes: Sizes, norm: Pointer, rotation: Pointer) -> None:
    size, half = sizes.head_size, sizes.head_size // 2
    if sizes.head_norms:
        squares = np.float32(0)
        for i in range(size):
            squares += head[i] * head[i]
        scale = np.float32(1 / math.sqrt(squares / size + sizes.epsilon))
        for i in range(size):
            head[i] = head[i] * scale * norm[i]
    for i in range(half):
        first, second = head[i], head[half + i]
        head[i] = first * rotation[i] - second * rotation[half + i]
        head[half + i] = second * rotation[i] + first * rotation[half + i]


@kernel
def remember(turn: Turn, sizes: Sizes, layer: int, norms: Pointer, batch: StepArrays, work: Work, cache: Cache) -> Turn:
    """Rotate each row's queries and keys, and put its keys and values in the cache."""
    size, group = sizes.head_size, sizes.heads // sizes.kv_heads
    items = len(batch.groups) * sizes.kv_heads
    item = claim(turn, items)
    while item >= 0:
        if begin_commit(turn, item):
            kv_head, index = divmod(item, len(batch.groups))
            for row in range(batch.groups[index, 0], batch.groups[index, 0] + batch.groups[index, 1]):
                heads, rotation = at(work.qkv, row * work.qkv.shape[1]), at(batch.rotations, row * size)
                for head in range(kv_head * group, (kv_head + 1) * group):
                    _rotate(at(heads, head * size), sizes, norms, rotation)
                key = at(heads, sizes.keys_start + kv_head * size)
                value = at(heads, sizes.values_start + kv_head * size)
                _rotate(key, sizes, at(norms, size), rotation)
                block, slot = divmod(batch.positions[row], BLOCK)
                keys = _keys_of(cache, sizes, batch.blocks[batch.tables[row] + block], layer, kv_head)
                values = at(keys, (BLOCK + slot) * sizes.padded_head)
                for i in range(0, size, LANES):
                    store_in_cache(at(keys, i * BLOCK + slot), BLOCK, at(key, i))
                    store_in_cache(at(values, i), 1, at(value, i))
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)


@kernel
def _soften(scores: Pointer, span: int, first: int, last: int) -> np.float32:
    """Make scores first..last softmax weights, yet to be divided by the sum that is returned, and the rest 0."""
    for i in range(first):
        scores[i] = -np.inf
    for i in range(last + 1, span):
        scores[i] = -np.inf
    peaks = v.splat(-np.inf)
    for i in range(0, span, LANES):
        peaks = v.maximum(peaks, v.load(at(scores, i)))
    peak, sums = v.splat(v.largest(peaks)), v.splat(0)
    for i in range(0, span, LANES):
        weights = v.exp(v.subtract(v.load(at(scores, i)), peak))
        v.store(at(scores, i), weights)
        sums = v.add(sums, weights)
    return np.float32(v.total(sums))


@kernel
def _attend_item(
    turn: Turn,
    item: int,
    sizes: Sizes,
    layer: int,
    window: int,
    batch: StepArrays,
    work: Work,
    cache: Cache,
    own: Pointer,
) -> None:
    kv_head, index = divmod(item, len(batch.groups))
    size, wide, group = sizes.head_size, sizes.padded_head, sizes.heads // sizes.kv_heads
    first_row, rows = batch.groups[index, 0], batch.groups[index, 1]
    count, position, table = rows * group, batch.positions[first_row], at(batch.blocks, batch.tables[first_row])
    end = position + rows
    first_block, last_block = max(0, position + 1 - window) // BLOCK, (end - 1) // BLOCK
    origin, span = first_block * BLOCK, (last_block + 1 - first_block) * BLOCK
    # An odd number of vectors, or the rows of a long sequence would all fall in the same cache sets.
    # A panel may overhang the last block, or a head.
    stride, room = (span + PANEL - LANES) | LANES, wide + PANEL - LANES
    queries, mixed, scores = own, at(own, count * wide), at(own, count * (wide + room))
    sums = at(scores, count * stride)

    scale = np.float32(1 / math.sqrt(size))
    for query in range(count):
        source = at(
            work.qkv, (first_row + query // group) * work.qkv.shape[1] + (kv_head * group + query % group) * size
        )
        for i in range(size):
            queries[query * wide + i] = source[i] * scale
    for i in range(0, count * (room + stride), LANES):
        v.store(at(mixed, i), v.splat(0))

    # The keys of block b are at start + table[b] * apart.
    start, apart, to_values = (
        _keys_of(cache, sizes, 0, layer, kv_head),
        sizes.layers * sizes.kv_heads * 2 * BLOCK * wide,
        BLOCK * wide,
    )
    for block in range(first_block, last_block + 1, PAIR):
        keys = at(start, table[block] * apart), at(start, table[min(block + 1, last_block)] * apart)
        following, part = (block + PAIR, 0) if block + PAIR <= last_block else (first_block, to_values)
        ahead = (
            at(start, table[following] * apart + part),
            at(start, table[min(following + 1, last_block)] * apart + part),
        )
        add_cache_product(count, at(scores, block * BLOCK - origin), stride, queries, wide, size, keys, BLOCK, ahead)

    for query in range(count):
        last = position + query // group
        sums[query] = _soften(at(scores, query * stride), span, max(0, last + 1 - window) - origin, last - origin)

    for block in range(first_block, last_block + 1):
        values = at(start, table[block] * apart + to_values)
        upcoming = at(start, table[min(block + PAIR, last_block)] * apart + to_values)
        weights = at(scores, block * BLOCK - origin)
        # Slots past the end hold whatever an earlier sequence left, and zero times NaN is not zero.
        depth = min(BLOCK, end - block * BLOCK)
        for i in range(0, wide, PANEL):
            second = min(i + LANES, wide - LANES)
            columns, ahead = (
                (at(values, i), at(values, second)),
                (at(upcoming, i * BLOCK), at(upcoming, second * BLOCK)),
            )
            add_cache_product(count, at(mixed, i), room, weights, stride, depth, columns, wide, ahead)

    if not begin_commit(turn, item):
        return
    for query in range(count):
        row, head = first_row + query // group, kv_head * group + query % group
        target, share = at(work.attended, row * work.attended.shape[1] + head * size), np.float32(1) / sums[query]
        for i in range(size):
            target[i] = mixed[query * room + i] * share
    end_commit(turn, item)


@kernel
def attend(
    turn: Turn, sizes: Sizes, layer: int, window: int, batch: StepArrays, work: Work, cache: Cache, own: Pointer
) -> Turn:
    items = len(batch.groups) * sizes.kv_heads
    item = claim(turn, items)
    while item >= 0:
        _attend_item(turn, item, sizes, layer, window, batch, work, cache, own)
        item = claim(turn, items)
    return next_phase(turn)

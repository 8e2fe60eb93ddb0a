"""The gated delta rule of hybrid models. It runs token by token, so a state does not depend on the chunking.

An item is one chunk and one key head, with the value heads that share that key head. The item's *channels* are the
head's query, key and values, each padded with zeros. A state slot is [layer][key head], and each of those holds:

    history   [taps - 1][channels]                      the convolution's last inputs, oldest first
    memory    [value head][strip][key size][32 values]  a strip stays in the first cache between its two passes
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, next_phase
from engine.cpu.functions import copy_padded, dot, times_sigmoid
from engine.cpu.layout import DeltaModel, DeltaSizes, Integers
from engine.cpu.vectors import LANES, Pointer, at

STRIP = 2 * LANES
# Added under the square root when queries and keys are normalized.
LENGTH_EPSILON = 1e-6


class States(NamedTuple):
    # The scheduler's slots, and then one extra slot that stays all zeros.
    slots: Floats
    # [chunk][first row, rows, the slot that it reads, its first save, the end of its saves]
    chunks: Integers
    # [save][after how many rows, slot]
    saves: Integers


@kernel
def _value_head(sizes: DeltaSizes, key_head: int, index: int) -> int:
    return key_head + index * sizes.key_heads if sizes.tiled else key_head * sizes.sharing + index


@kernel
def _take_channels(sizes: DeltaSizes, key_head: int, row: Pointer, channels: Pointer) -> None:
    keys, wide = sizes.key_heads * sizes.key_size, sizes.padded_key
    for part in range(2):
        copy_padded(at(channels, part * wide), wide, at(row, part * keys + key_head * sizes.key_size), sizes.key_size)
    for index in range(sizes.sharing):
        values = at(row, 2 * keys + _value_head(sizes, key_head, index) * sizes.value_size)
        copy_padded(at(channels, 2 * wide + index * sizes.padded_value), sizes.padded_value, values, sizes.value_size)


@kernel
def _convolve(sizes: DeltaSizes, weights: Pointer, channels: Pointer, before: Pointer, after: Pointer) -> None:
    """Replace the channels by the convolution's results, and shift the history by one token."""
    width, last = sizes.channels, sizes.taps - 1
    for i in range(0, width, LANES):
        newer = v.load(at(channels, i))
        total = v.multiply(newer, v.load(at(weights, last * width + i)))
        for tap in range(last - 1, -1, -1):
            older = v.load(at(before, tap * width + i))
            v.store(at(after, tap * width + i), newer)
            total, newer = v.fma(older, v.load(at(weights, tap * width + i)), total), older
        v.store(at(channels, i), times_sigmoid(total, total))


@kernel
def _set_length(head: Pointer, width: int, length: float) -> None:
    scale = v.splat(length / math.sqrt(dot(head, head, width) + LENGTH_EPSILON))
    for i in range(0, width, LANES):
        v.store(at(head, i), v.multiply(v.load(at(head, i)), scale))


@kernel
def _update(
    sizes: DeltaSizes, query: Pointer, values: Pointer, decay: float, strength: float, before: Pointer, after: Pointer
) -> None:
    """Advance one head's state by a token, and overwrite `values` with the output. The key is stored after `query`."""
    key, size = at(query, sizes.padded_key), sizes.key_size
    kept, taken, overlap = v.splat(decay), v.splat(strength), v.splat(dot(query, key, sizes.padded_key))
    for strip in range(0, sizes.padded_value, STRIP):
        old, new, ahead = at(before, strip * size), at(after, strip * size), at(before, (strip + STRIP) * size)
        key_left = key_right = query_left = query_right = v.splat(0)
        for i in range(size):
            v.prefetch(at(ahead, i * LANES))
            left, right = v.load(at(old, i * STRIP)), v.load(at(old, i * STRIP + LANES))
            by_key, by_query = v.splat(key[i]), v.splat(query[i])
            key_left, key_right = v.fma(by_key, left, key_left), v.fma(by_key, right, key_right)
            query_left, query_right = v.fma(by_query, left, query_left), v.fma(by_query, right, query_right)
        left = v.multiply(taken, v.subtract(v.load(at(values, strip)), v.multiply(kept, key_left)))
        right = v.multiply(taken, v.subtract(v.load(at(values, strip + LANES)), v.multiply(kept, key_right)))
        # The query's product with the updated state, computed without a third pass over the state.
        v.store(at(values, strip), v.fma(overlap, left, v.multiply(kept, query_left)))
        v.store(at(values, strip + LANES), v.fma(overlap, right, v.multiply(kept, query_right)))
        for i in range(size):
            v.prefetch(at(ahead, (size + i) * LANES))
            by_key, place = v.splat(key[i]), i * STRIP
            v.store(at(new, place), v.fma(by_key, left, v.multiply(kept, v.load(at(old, place)))))
            v.store(at(new, place + LANES), v.fma(by_key, right, v.multiply(kept, v.load(at(old, place + LANES)))))


@kernel
def _token(
    model: DeltaModel,
    layer: int,
    key_head: int,
    row: Pointer,
    before: Pointer,
    after: Pointer,
    out: Pointer,
    channels: Pointer,
) -> None:
    sizes = model.sizes
    size, wide, gates = sizes.value_size, sizes.padded_value, at(channels, sizes.channels)
    _take_channels(sizes, key_head, row, channels)
    weights = at(model.convolutions, (layer * sizes.key_heads + key_head) * sizes.taps * sizes.channels)
    _convolve(sizes, weights, channels, before, after)
    _set_length(channels, sizes.padded_key, 1 / math.sqrt(sizes.key_size))
    _set_length(at(channels, sizes.padded_key), sizes.padded_key, 1.0)
    for index in range(sizes.sharing):
        head, values = _value_head(sizes, key_head, index), at(channels, 2 * sizes.padded_key + index * wide)
        step = np.float64(row[sizes.decays_start + head] + model.decay_biases[layer, head])
        softplus = step if step > 20 else math.log1p(math.exp(step))
        decay = math.exp(-model.rates[layer, head] * softplus)
        strength = 1 / (1 + math.exp(-np.float64(row[sizes.strengths_start + head])))
        memory = (sizes.taps - 1) * sizes.channels + index * sizes.key_size * wide
        _update(sizes, channels, values, decay, strength, at(before, memory), at(after, memory))
        copy_padded(gates, wide, at(row, sizes.gates_start + head * size), size)
        scale = v.splat(1 / math.sqrt(dot(values, values, wide) / size + sizes.epsilon))
        for i in range(0, wide, LANES):
            normed = v.multiply(v.multiply(v.load(at(values, i)), scale), v.load(at(model.norms, layer * wide + i)))
            v.store(at(values, i), v.multiply(normed, times_sigmoid(v.load(at(gates, i)), v.load(at(gates, i)))))
        copy_padded(at(out, head * size), size, values, size)


@kernel
def recall(turn: Turn, model: DeltaModel, layer: int, states: States, x: Floats, out: Floats, own: Pointer) -> Turn:
    """Run one delta layer. States change in place, so an item is committed before its work and is never redone."""
    sizes, saves, stride = model.sizes, states.saves, states.slots.shape[1]
    items = len(states.chunks) * sizes.key_heads
    item = claim(turn, items)
    while item >= 0:
        if begin_commit(turn, item):
            index, key_head = divmod(item, sizes.key_heads)
            chunk = states.chunks[index]
            slots = at(states.slots, (layer * sizes.key_heads + key_head) * sizes.head_state)
            before, save, end = at(slots, chunk[2] * stride), chunk[3], chunk[4]
            for count in range(1, chunk[1] + 1):
                # Update the state in the slot where it will next be saved, or else in the thread's scratch.
                after, row = at(slots, saves[save, 1] * stride) if save < end else own, chunk[0] + count - 1
                source, target = at(x, row * x.shape[1]), at(out, row * out.shape[1])
                _token(model, layer, key_head, source, before, after, target, at(own, sizes.head_state))
                before = after
                while save < end and saves[save, 0] == count:
                    if save > chunk[3] and saves[save - 1, 0] == count:
                        copy_padded(at(slots, saves[save, 1] * stride), sizes.head_state, after, sizes.head_state)
                    save += 1
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)

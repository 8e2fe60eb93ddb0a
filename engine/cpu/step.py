"""A whole forward pass, as every thread runs it."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.attention import attend, remember
from engine.cpu.compiler import TILE_ROWS, entry_point, kernel
from engine.cpu.crew import Turn, claim, finish
from engine.cpu.layout import Batch, Integers, Matrix, Model, Sizes, Work
from engine.cpu.tiles import add_product, element_bytes
from engine.cpu.vectors import LANES, Pointer, at

PHASES_PER_LAYER, FINAL_PHASES = 8, 2
# How far ahead of a lone tile the weights are fetched.
PREFETCH_BYTES = 2048


@kernel
def _normalize(turn: Turn, sizes: Sizes, weights: Pointer, rows: Integers, work: Work) -> Turn:
    """RMSNorm of the given rows of the residual, into the first rows of `normed`."""
    width, done = work.residual.shape[1], 0
    item = claim(turn, len(rows))
    while item >= 0:
        source, target = at(work.residual, rows[item] * width), at(work.normed, item * width)
        squares = v.splat(0)
        for i in range(0, width, LANES):
            squares = v.fma(v.load(at(source, i)), v.load(at(source, i)), squares)
        scale = v.splat(1 / math.sqrt(v.total(squares) / sizes.hidden + sizes.epsilon))
        for i in range(0, width, LANES):
            v.store(at(target, i), v.multiply(v.multiply(v.load(at(source, i)), scale), v.load(at(weights, i))))
        item, done = claim(turn, len(rows)), done + 1
    return finish(turn, done, len(rows))


@kernel
def _apply_panel(
    matrix: Matrix, layer: int, index: int, x: Floats, rows: int, out: Pointer, stride: int, adds: np.bool_
) -> None:
    """16 columns of x @ matrix + bias, written to `out` or added to it."""
    _, panels, depth, line = matrix.panels.shape
    panel = at(matrix.panels, (layer * panels + index) * depth * line)
    bias = v.load(at(matrix.bias, (layer * panels + index) * LANES))
    for row in range(rows):
        place = at(out, row * stride)
        v.store(place, v.add(v.load(place), bias) if adds else bias)
    ahead = at(panel, depth * line if rows > TILE_ROWS else PREFETCH_BYTES // element_bytes(panel))
    add_product(rows, out, stride, at(x, 0), x.shape[1], panel, line, depth, ahead)


@kernel
def _project(turn: Turn, matrix: Matrix, layer: int, x: Floats, rows: int, out: Floats, adds: np.bool_) -> Turn:
    items, done = matrix.panels.shape[1], 0
    item = claim(turn, items)
    while item >= 0:
        _apply_panel(matrix, layer, item, x, rows, at(out, item * LANES), out.shape[1], adds)
        item, done = claim(turn, items), done + 1
    return finish(turn, done, items)


@kernel
def _gate(turn: Turn, matrix: Matrix, layer: int, rows: int, work: Work) -> Turn:
    """inner = silu(normed @ gate) * (normed @ up)"""
    own = at(work.scratch, turn.thread * work.scratch.shape[1])
    items, done = matrix.panels.shape[1] // 2, 0
    item = claim(turn, items)
    while item >= 0:
        for half in range(2):
            _apply_panel(
                matrix, layer, 2 * item + half, work.normed, rows, at(own, half * LANES), 2 * LANES, np.bool_(0)
            )
        for row in range(rows):
            gate, up = v.load(at(own, 2 * row * LANES)), v.load(at(own, (2 * row + 1) * LANES))
            silu = v.divide(gate, v.add(v.splat(1), v.exp(v.subtract(v.splat(0), gate))))
            v.store(at(work.inner, row * work.inner.shape[1] + item * LANES), v.multiply(silu, up))
        item, done = claim(turn, items), done + 1
    return finish(turn, done, items)


@entry_point
def run_step(
    thread: int,
    threads: int,
    board: NDArray[np.int32],
    model: Model,
    batch: Batch,
    work: Work,
    cache: Floats,
    every_row: Integers,
) -> None:
    turn = Turn(at(board, 0), thread, threads)
    sizes, rows, width = model.sizes, len(every_row), model.norms.shape[1]
    # Typed values, since numba would compile a function anew for each literal.
    writes, adds, only = np.bool_(0), np.bool_(1), int(np.intp(0))
    for layer in range(sizes.layers):
        turn = _normalize(turn, sizes, at(model.norms, 2 * layer * width), every_row, work)
        turn = _project(turn, model.qkv, layer, work.normed, rows, work.qkv, writes)
        turn = remember(turn, sizes, layer, at(model.head_norms, 2 * layer * sizes.head_size), batch, work, cache)
        turn = attend(turn, sizes, layer, model.windows[layer], batch, work, cache)
        turn = _project(turn, model.mix, layer, work.attended, rows, work.residual, adds)
        turn = _normalize(turn, sizes, at(model.norms, (2 * layer + 1) * width), every_row, work)
        turn = _gate(turn, model.gate_up, layer, rows, work)
        turn = _project(turn, model.down, layer, work.inner, rows, work.residual, adds)
    if len(batch.wanted):
        turn = _normalize(turn, sizes, at(model.norms, 2 * sizes.layers * width), batch.wanted, work)
        _project(turn, model.head, only, work.normed, len(batch.wanted), work.logits, writes)

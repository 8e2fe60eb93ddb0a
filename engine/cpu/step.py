"""A whole forward pass, as every thread runs it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.attention import attend, remember
from engine.cpu.compiler import entry_point, kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, first_phase, next_phase
from engine.cpu.host import PANEL
from engine.cpu.layout import (
    DOWN,
    GATE,
    LINEARS_PER_LAYER,
    OUTPUT,
    QUERY,
    VALUE,
    Integers,
    PackedModel,
    Sizes,
    StepArrays,
    Work,
)
from engine.cpu.linear import Linears, apply_panel, look_up
from engine.cpu.rounding import round_block, round_row
from engine.cpu.vectors import LANES, Pointer, at

PHASES_PER_LAYER, OTHER_PHASES = 9, 3


@kernel
def _embed(turn: Turn, linears: Linears, tokens: Integers, work: Work) -> Turn:
    table, width = linears.table[len(linears.table) - 1], work.residual.shape[1]
    item = claim(turn, len(tokens))
    while item >= 0:
        if begin_commit(turn, item):
            look_up(linears, table, tokens[item], at(work.residual, item * width))
            for i in range(table.depth, width):
                work.residual[item, i] = 0
            end_commit(turn, item)
        item = claim(turn, len(tokens))
    return next_phase(turn)


@kernel
def _round(turn: Turn, x: Floats, rows: int, rounded: Pointer) -> Turn:
    item = claim(turn, rows)
    while item >= 0:
        if begin_commit(turn, item):
            round_row(at(x, item * x.shape[1]), x.shape[1], rounded, item, rows)
            end_commit(turn, item)
        item = claim(turn, rows)
    return next_phase(turn)


@kernel
def _normalize(turn: Turn, sizes: Sizes, weights: Pointer, rows: Integers, work: Work) -> Turn:
    """RMSNorm of the given rows of the residual, into the first rows of `normed` and of `rounded`."""
    width = work.residual.shape[1]
    item = claim(turn, len(rows))
    while item >= 0:
        if begin_commit(turn, item):
            source, target = at(work.residual, rows[item] * width), at(work.normed, item * width)
            squares = v.splat(0)
            for i in range(0, width, LANES):
                squares = v.fma(v.load(at(source, i)), v.load(at(source, i)), squares)
            scale = v.splat(1 / math.sqrt(v.total(squares) / sizes.hidden + sizes.epsilon))
            for i in range(0, width, LANES):
                v.store(at(target, i), v.multiply(v.multiply(v.load(at(source, i)), scale), v.load(at(weights, i))))
            if sizes.rounds:
                round_row(target, width, at(work.rounded, 0), item, len(rows))
            end_commit(turn, item)
        item = claim(turn, len(rows))
    return next_phase(turn)


@kernel
def _project(
    turn: Turn,
    linears: Linears,
    first: int,
    last: int,
    x: Floats,
    rounded: Pointer,
    rows: int,
    out: Floats,
    adds: np.bool_,
    own: Pointer,
) -> Turn:
    """Apply the `Linear`s from first to last to x. Their results go side by side in `out`, or are added to it."""
    table = linears.table
    items = table[first].panels
    for index in range(first + 1, last + 1):
        items += table[index].panels
    item = claim(turn, items)
    while item >= 0:
        index, panel = first, item
        while panel >= table[index].panels:
            index, panel = index + 1, panel - table[index].panels
        apply_panel(linears, table[index], panel, x, rounded, rows, own)
        if begin_commit(turn, item):
            for row in range(rows):
                for i in range(0, PANEL, LANES):
                    place, result = at(out, row * out.shape[1] + item * PANEL + i), v.load(at(own, row * PANEL + i))
                    v.store(place, v.add(v.load(place), result) if adds else result)
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)


@kernel
def _gate(turn: Turn, linears: Linears, base: int, rows: int, work: Work, own: Pointer) -> Turn:
    """inner = silu(gates(normed)) * ups(normed). A panel is as wide as a block, so it can be rounded at once."""
    items, rounds = linears.table[base + GATE].panels, linears.table[base + DOWN].rounds
    item = claim(turn, items)
    while item >= 0:
        for half in range(2):
            out = at(own, half * rows * PANEL)
            apply_panel(linears, linears.table[base + GATE + half], item, work.normed, at(work.rounded, 0), rows, out)
        if begin_commit(turn, item):
            for row in range(rows):
                target = at(own, row * PANEL) if rounds else at(work.inner, row * work.inner.shape[1] + item * PANEL)
                for i in range(0, PANEL, LANES):
                    gate, up = v.load(at(own, row * PANEL + i)), v.load(at(own, (rows + row) * PANEL + i))
                    silu = v.divide(gate, v.add(v.splat(1), v.exp(v.subtract(v.splat(0), gate))))
                    v.store(at(target, i), v.multiply(silu, up))
                if rounds:
                    round_block(target, at(work.rounded_inner, 0), item, row, rows)
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)


@entry_point
def run_step(
    thread: int,
    threads: int,
    board: NDArray[np.int32],
    model: PackedModel,
    batch: StepArrays,
    work: Work,
    cache: NDArray[Any],
    every_row: Integers,
) -> None:
    sizes, linears, rows, width = model.sizes, model.linears, len(every_row), model.norms.shape[1]
    turn = first_phase(board, sizes.layers * PHASES_PER_LAYER + OTHER_PHASES, thread, threads, rows)
    own = at(work.scratch, thread * work.scratch.shape[1])
    rounded, rounded_inner = at(work.rounded, 0), at(work.rounded_inner, 0)
    # Typed values, since numba would compile a function anew for each literal.
    writes, adds = np.bool_(0), np.bool_(1)
    turn = _embed(turn, linears, batch.tokens, work)
    for layer in range(sizes.layers):
        base = layer * LINEARS_PER_LAYER
        output, down = base + OUTPUT, base + DOWN
        turn = _normalize(turn, sizes, at(model.norms, 2 * layer * width), every_row, work)
        turn = _project(turn, linears, base + QUERY, base + VALUE, work.normed, rounded, rows, work.qkv, writes, own)
        head_norms = at(model.head_norms, 2 * layer * sizes.head_size)
        turn = remember(turn, sizes, layer, head_norms, batch, work, cache)
        turn = attend(turn, sizes, layer, model.windows[layer], head_norms, batch, work, cache, own)
        if sizes.rounds:
            turn = _round(turn, work.attended, rows, rounded)
        turn = _project(turn, linears, output, output, work.attended, rounded, rows, work.residual, adds, own)
        turn = _normalize(turn, sizes, at(model.norms, (2 * layer + 1) * width), every_row, work)
        turn = _gate(turn, linears, base, rows, work, own)
        turn = _project(turn, linears, down, down, work.inner, rounded_inner, rows, work.residual, adds, own)
    if len(batch.wanted):
        head = sizes.layers * LINEARS_PER_LAYER
        turn = _normalize(turn, sizes, at(model.norms, 2 * sizes.layers * width), batch.wanted, work)
        _project(turn, linears, head, head, work.normed, rounded, len(batch.wanted), work.logits, writes, own)

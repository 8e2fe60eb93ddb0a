"""The whole forward pass, as one kernel that every thread runs. `crew.py` explains how the threads share its work."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu import experts
from engine.cpu import vectors as v
from engine.cpu.attention import attend, remember
from engine.cpu.compiler import entry_point, kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, first_phase, next_phase
from engine.cpu.delta import States, recall
from engine.cpu.experts import Mixture, add_experts
from engine.cpu.functions import dot
from engine.cpu.layout import DELTA_OUTPUT, DOWN, OUTPUT, Activations, Integers, PackedModel, Sizes, StepArrays, Work
from engine.cpu.linear import Linears, look_up
from engine.cpu.products import gate, project
from engine.cpu.rounding import round_row
from engine.cpu.vectors import LANES, Pointer, at

MOST_PHASES_PER_LAYER, OTHER_PHASES = 7 + experts.PHASES, 3


@kernel
def _embed(turn: Turn, linears: Linears, scale: float, tokens: Integers, residual: Floats) -> Turn:
    table, width = linears.table[len(linears.table) - 1], residual.shape[1]
    item = claim(turn, len(tokens))
    while item >= 0:
        if begin_commit(turn, item):
            row = at(residual, item * width)
            look_up(linears, table, tokens[item], row)
            for i in range(table.depth, width):
                row[i] = 0
            for i in range(0, width, LANES):
                v.store(at(row, i), v.multiply(v.load(at(row, i)), v.splat(scale)))
            end_commit(turn, item)
        item = claim(turn, len(tokens))
    return next_phase(turn)


@kernel
def _round(turn: Turn, x: Activations, rows: int) -> Turn:
    item, width = claim(turn, rows), x.floats.shape[1]
    while item >= 0:
        if begin_commit(turn, item):
            round_row(at(x.floats, item * width), width, at(x.rounded, 0), item, rows)
            end_commit(turn, item)
        item = claim(turn, rows)
    return next_phase(turn)


@kernel
def _norm(sizes: Sizes, source: Pointer, weights: Pointer, width: int, target: Pointer, adds: np.bool_) -> None:
    scale = v.splat(1 / math.sqrt(dot(source, source, width) / sizes.hidden + sizes.epsilon))
    for i in range(0, width, LANES):
        normed = v.multiply(v.multiply(v.load(at(source, i)), scale), v.load(at(weights, i)))
        v.store(at(target, i), v.add(v.load(at(target, i)), normed) if adds else normed)


@kernel
def _normalize(turn: Turn, model: PackedModel, index: int, rows: Integers, work: Work) -> Turn:
    """Apply norm `index` to those rows of the residual, into the first rows of `normed`.

    Adds any pending update first.
    """
    sizes, width = model.sizes, work.residual.shape[1]
    item = claim(turn, len(rows))
    while item >= 0:
        if begin_commit(turn, item):
            residual, normed = at(work.residual, rows[item] * width), at(work.normed.floats, item * width)
            if sizes.output_norms and index:
                update, weights = at(work.update, rows[item] * width), at(model.output_norms, (index - 1) * width)
                _norm(sizes, update, weights, width, residual, np.bool_(1))
            _norm(sizes, residual, at(model.norms, index * width), width, normed, np.bool_(0))
            if sizes.rounds:
                round_row(normed, width, at(work.normed.rounded, 0), item, len(rows))
            end_commit(turn, item)
        item = claim(turn, len(rows))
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
    states: States | None,
    mixture: Mixture | None,
) -> None:
    """`states` and `mixture` are None for a model with no delta layers or experts, whose kernels are then left out."""
    sizes, linears, rows, depth = model.sizes, model.linears, len(batch.tokens), len(model.layers)
    turn = first_phase(board, depth * MOST_PHASES_PER_LAYER + OTHER_PHASES, thread, threads, rows)
    own = at(work.scratch, thread * work.scratch.shape[1])
    # Typed values, since numba would compile a function anew for each literal.
    writes, adds = np.bool_(0), np.bool_(not sizes.output_norms)
    out = work.residual if adds else work.update
    turn = _embed(turn, linears, sizes.embedding_scale, batch.tokens, work.residual)
    for index in range(depth):
        layer = model.layers[index]
        output = layer.first + (DELTA_OUTPUT if layer.recurrent else OUTPUT)
        mixed, mlp = work.recalled if layer.recurrent else work.attended, output + 1
        turn = _normalize(turn, model, 2 * index, batch.rows, work)
        turn = project(turn, linears, layer.first, output - 1, work.normed, rows, work.qkv, writes, own)
        if states is not None and layer.recurrent:
            turn = recall(turn, model.delta, layer.number, states, work.qkv, mixed.floats, own)
        else:
            norms = at(model.head_norms, 2 * layer.number * sizes.head_size)
            turn = remember(turn, sizes, layer, norms, batch, work.qkv, cache)
            turn = attend(turn, sizes, layer, norms, batch, work.qkv, cache, mixed.floats, own)
        if sizes.rounds:
            turn = _round(turn, mixed, rows)
        turn = project(turn, linears, output, output, mixed, rows, out, adds, own)
        turn = _normalize(turn, model, 2 * index + 1, batch.rows, work)
        if mixture is not None and layer.has_experts:
            turn = add_experts(turn, sizes, linears, index, mlp, work.normed, rows, mixture, out, own)
        else:
            turn = gate(turn, linears, batch.whole_runs[index : index + 1], sizes.gelu, work.normed, work.inner, own)
            turn = project(turn, linears, mlp + DOWN, mlp + DOWN, work.inner, rows, out, adds, own)
    if len(batch.wanted):
        turn = _normalize(turn, model, 2 * depth, batch.wanted, work)
        project(turn, linears, sizes.head, sizes.head, work.normed, len(batch.wanted), work.logits, writes, own)

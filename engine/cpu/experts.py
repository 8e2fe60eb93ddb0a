"""The mixture-of-experts layer. A *pick* is one (row, chosen expert) pair.

The picks are sorted by expert into *runs*, so that each expert's weights are read once for all its rows. A row sums its
picks in order of router score, which keeps the result batch invariant.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, next_phase
from engine.cpu.functions import copy_padded, soften
from engine.cpu.layout import GATE, MLP_LINEARS, UP, Activations, Integers, Sizes
from engine.cpu.linear import Linears
from engine.cpu.products import gate, project, project_runs, rounded_from
from engine.cpu.rounding import round_row
from engine.cpu.vectors import LANES, Pointer, at

PHASES = 7


class ExpertWork(NamedTuple):
    # [row][expert]
    scores: Floats
    # All are [row][choice]. `picked` holds the expert, and after sorting the pick's run. `places` holds the pick's
    # index among the sorted picks.
    picked: Integers
    places: Integers
    weights: Floats
    # For each expert: how many picks it has, and after sorting, the index of its run.
    tally: Integers
    # A row for each sorted pick.
    inputs: Activations
    inner: Activations
    outputs: Floats


class Mixture(NamedTuple):
    work: ExpertWork
    # [layer][run], as `products.gate` takes them, and how many runs each layer has. They fix a phase's number of items,
    # so each layer of each step has its own: a thread that has fallen behind must not read a later one's.
    runs: Integers
    counts: Integers


@kernel
def _choose(turn: Turn, sizes: Sizes, rows: int, work: ExpertWork) -> Turn:
    row = claim(turn, rows)
    while row >= 0:
        if begin_commit(turn, row):
            scores = at(work.scores, row * work.scores.shape[1])
            everyone, chosen = soften(scores, work.scores.shape[1], 0, sizes.experts - 1), np.float32(0)
            for pick in range(sizes.chosen):
                # A chosen expert's score is set below zero. NaN fails this test, so a row of NaN still gets valid
                # experts.
                best = -1
                for expert in range(sizes.experts):
                    if not scores[expert] < 0 and (best < 0 or scores[expert] > scores[best]):
                        best = expert
                work.picked[row, pick], work.weights[row, pick] = best, scores[best]
                chosen += scores[best]
                scores[best] = -1
            for pick in range(sizes.chosen):
                work.weights[row, pick] /= chosen if sizes.normalizes_chosen else everyone
            end_commit(turn, row)
        row = claim(turn, rows)
    return next_phase(turn)


@kernel
def _sort(turn: Turn, sizes: Sizes, layer: int, first_expert: int, rows: int, mixture: Mixture) -> Turn:
    work = mixture.work
    while claim(turn, 1) >= 0:
        if begin_commit(turn, 0):
            tally, runs, count, place = work.tally, mixture.runs[layer], 0, 0
            for expert in range(sizes.experts):
                tally[expert] = 0
            for row in range(rows):
                for pick in range(sizes.chosen):
                    work.places[row, pick] = tally[work.picked[row, pick]]
                    tally[work.picked[row, pick]] += 1
            for expert in range(sizes.experts):
                picks = tally[expert]
                if picks:
                    runs[count, 0], runs[count, 1], runs[count, 2] = first_expert + expert * MLP_LINEARS, place, picks
                    tally[expert], count, place = count, count + 1, place + picks
            for row in range(rows):
                for pick in range(sizes.chosen):
                    work.picked[row, pick] = tally[work.picked[row, pick]]
                    work.places[row, pick] += runs[work.picked[row, pick], 1]
            mixture.counts[layer] = count
            end_commit(turn, 0)
    return next_phase(turn)


@kernel
def _gather(turn: Turn, sizes: Sizes, linears: Linears, runs: Integers, x: Floats, rows: int, work: ExpertWork) -> Turn:
    width = x.shape[1]
    item = claim(turn, rows * sizes.chosen)
    while item >= 0:
        if begin_commit(turn, item):
            row, pick = divmod(item, sizes.chosen)
            run, place, source = work.picked[row, pick], work.places[row, pick], at(x, row * width)
            base, first = runs[run, 0], runs[run, 1]
            rounding = linears.table[base + GATE].rounds + linears.table[base + UP].rounds
            if rounding:
                round_row(source, width, rounded_from(work.inputs, first), place - first, runs[run, 2])
            if rounding < 2:
                copy_padded(at(work.inputs.floats, place * width), width, source, width)
            end_commit(turn, item)
        item = claim(turn, rows * sizes.chosen)
    return next_phase(turn)


@kernel
def _add_up(turn: Turn, sizes: Sizes, rows: int, work: ExpertWork, residual: Floats) -> Turn:
    width = residual.shape[1]
    row = claim(turn, rows)
    while row >= 0:
        if begin_commit(turn, row):
            for i in range(0, width, LANES):
                total, place = v.splat(0), at(residual, row * width + i)
                for pick in range(sizes.chosen):
                    output = v.load(at(work.outputs, work.places[row, pick] * width + i))
                    total = v.fma(output, v.splat(work.weights[row, pick]), total)
                v.store(place, v.add(v.load(place), total))
            end_commit(turn, row)
        row = claim(turn, rows)
    return next_phase(turn)


@kernel
def add_experts(
    turn: Turn,
    sizes: Sizes,
    linears: Linears,
    layer: int,
    router: int,
    x: Activations,
    rows: int,
    mixture: Mixture,
    residual: Floats,
    own: Pointer,
) -> Turn:
    """Add the experts' output to `residual`. In `linears`, the experts' matrices follow the router's."""
    work = mixture.work
    turn = project(turn, linears, router, router, x, rows, work.scores, np.bool_(0), own)
    turn = _choose(turn, sizes, rows, work)
    turn = _sort(turn, sizes, layer, router + 1, rows, mixture)
    runs = mixture.runs[layer][: mixture.counts[layer]]
    turn = _gather(turn, sizes, linears, runs, x.floats, rows, work)
    turn = gate(turn, linears, runs, sizes.gelu, work.inputs, work.inner, own)
    turn = project_runs(turn, linears, runs, work.inner, work.outputs, own)
    return _add_up(turn, sizes, rows, work, residual)

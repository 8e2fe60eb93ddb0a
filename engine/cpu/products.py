"""The phases that multiply by weights. An item is one panel of one `Linear`."""

from __future__ import annotations

import math

import numpy as np

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import inline_kernel, kernel
from engine.cpu.crew import Turn, begin_commit, claim, end_commit, next_phase
from engine.cpu.functions import times_sigmoid
from engine.cpu.host import PANEL
from engine.cpu.layout import DOWN, GATE, Activations, Integers
from engine.cpu.linear import Linears, apply_panel
from engine.cpu.rounding import round_block
from engine.cpu.vectors import LANES, Pointer, at

# GELU in its tanh form is x * sigmoid(x * (a + b * x * x)).
GELU_A = 2 * math.sqrt(2 / math.pi)
GELU_B = GELU_A * 0.044715


@inline_kernel
def _put_panel(out: Pointer, stride: int, panel: Pointer, rows: int, adds: np.bool_) -> None:
    for row in range(rows):
        for i in range(0, PANEL, LANES):
            place, result = at(out, row * stride + i), v.load(at(panel, row * PANEL + i))
            v.store(place, v.add(v.load(place), result) if adds else result)


@kernel
def project(
    turn: Turn,
    linears: Linears,
    first: int,
    last: int,
    x: Activations,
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
        apply_panel(linears, table[index], panel, x.floats, at(x.rounded, 0), rows, own)
        if begin_commit(turn, item):
            _put_panel(at(out, item * PANEL), out.shape[1], own, rows, adds)
            end_commit(turn, item)
        item = claim(turn, items)
    return next_phase(turn)


@inline_kernel
def rounded_from(x: Activations, row: int) -> Pointer:
    """The int8 activations of the run of rows that starts at `row`."""
    return at(x.rounded, row * x.rounded.shape[1])


@kernel
def gate(
    turn: Turn, linears: Linears, runs: Integers, gelu: bool, x: Activations, inner: Activations, own: Pointer
) -> Turn:
    """inner = activation(gates(x)) * ups(x). A panel is as wide as a quantized block, so it is rounded to int8 here.

    Each run of rows has its own MLP, all of one width. `runs` is [run][the MLP's first `Linear`, first row, rows].
    """
    panels = linears.table[runs[0, 0] + GATE].panels
    item = claim(turn, len(runs) * panels)
    while item >= 0:
        run, panel = divmod(item, panels)
        base, first, rows = runs[run, 0], runs[run, 1], runs[run, 2]
        for half in range(2):
            linear, out = linears.table[base + GATE + half], at(own, half * rows * PANEL)
            apply_panel(linears, linear, panel, x.floats[first:], rounded_from(x, first), rows, out)
        if begin_commit(turn, item):
            rounds, stride = linears.table[base + DOWN].rounds, inner.floats.shape[1]
            for row in range(rows):
                target = at(own, row * PANEL) if rounds else at(inner.floats, (first + row) * stride + panel * PANEL)
                for i in range(0, PANEL, LANES):
                    gates, ups = v.load(at(own, row * PANEL + i)), v.load(at(own, (rows + row) * PANEL + i))
                    of = gates
                    if gelu:
                        of = v.multiply(gates, v.fma(v.multiply(gates, gates), v.splat(GELU_B), v.splat(GELU_A)))
                    v.store(at(target, i), v.multiply(times_sigmoid(gates, of), ups))
                if rounds:
                    round_block(target, rounded_from(inner, first), panel, row, rows)
            end_commit(turn, item)
        item = claim(turn, len(runs) * panels)
    return next_phase(turn)


@kernel
def project_runs(turn: Turn, linears: Linears, runs: Integers, inner: Activations, out: Floats, own: Pointer) -> Turn:
    """out = downs(inner), for the same runs."""
    panels, stride = linears.table[runs[0, 0] + DOWN].panels, out.shape[1]
    item = claim(turn, len(runs) * panels)
    while item >= 0:
        run, panel = divmod(item, panels)
        linear, first, rows = linears.table[runs[run, 0] + DOWN], runs[run, 1], runs[run, 2]
        apply_panel(linears, linear, panel, inner.floats[first:], rounded_from(inner, first), rows, own)
        if begin_commit(turn, item):
            _put_panel(at(out, first * stride + panel * PANEL), stride, own, rows, np.bool_(0))
            end_commit(turn, item)
        item = claim(turn, len(runs) * panels)
    return next_phase(turn)

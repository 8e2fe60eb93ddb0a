"""The one matrix product by weights. Each `Linear` has a type of its own, so types may be mixed within a model.

A kernel cannot loop over objects of different types, so a `Linear` is a row of numbers that points into a *store*: an
array that holds every panel of one type, in the order in which a step reads them. The step is compiled for the stores
that the model has, so a type that it does not use costs neither compiling nor a branch.

    bfloat16 store   | query | key | output | gate 0, up 0, gate 1, up 1, ... | down | query | ...
    float32 store    | value | value | ...                                  had the values been stored that way
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import literal_unroll
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import PANEL, TILE_ROWS, inline_kernel
from engine.cpu.tiles import add_weights_product, element_bytes
from engine.cpu.vectors import LANES, Pointer, at

# How far ahead of a lone tile the weights are fetched.
PREFETCH_BYTES = 128 * PANEL


class Linear(NamedTuple):
    """x @ weights + bias. Its columns are padded with zeros to whole panels."""

    panels: int
    depth: int
    # An index into `Linears.stores`.
    store: int
    # In bytes: where its first panel is in the store, how far each is from the next, and one step of depth in a panel.
    start: int
    stride: int
    line: int
    # Where its bias starts in `Linears.biases`.
    bias: int


RECORD = np.dtype([(name, np.int64) for name in Linear._fields])


class Linears(NamedTuple):
    # A `RECORD` for each `Linear`.
    table: NDArray[Any]
    # The type of a store's elements tells a tile how to widen them.
    stores: tuple[NDArray[Any], ...]
    biases: Floats


@inline_kernel
def apply_panel(linears: Linears, linear: Linear, index: int, x: Floats, rows: int, out: Pointer) -> None:
    """out[rows, PANEL] = one panel's columns of x @ weights + bias"""
    bias = at(linears.biases, linear.bias + index * PANEL)
    for row in range(rows):
        for i in range(0, PANEL, LANES):
            v.store(at(out, row * PANEL + i), v.load(at(bias, i)))
    stores, number = linears.stores, 0
    for store in literal_unroll(stores):
        if number == linear.store:
            size = element_bytes(at(store, 0))
            panel = at(store, (linear.start + index * linear.stride) // size)
            ahead = at(panel, (linear.depth * linear.line if rows > TILE_ROWS else PREFETCH_BYTES) // size)
            add_weights_product(rows, out, PANEL, at(x, 0), x.shape[1], panel, linear.line // size, linear.depth, ahead)
        number += 1  # noqa: SIM113, since numba cannot unroll an `enumerate`

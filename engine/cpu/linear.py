"""The linear layer of the CPU kernels. Each `Linear` has its own form, so a model may mix weight types.

A numba kernel cannot loop over objects of different types, so a `Linear` is a record of integers: where its panels are,
and the addresses of its form's routines. One array, the *store*, holds all panels in the order that a step reads them:

    | query | key | value | output | gate 0, up 0, gate 1, up 1, ... | down | query | ...
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from engine.backend import Floats
from engine.cpu import vectors as v
from engine.cpu.compiler import inline_kernel
from engine.cpu.host import PANEL
from engine.cpu.vectors import LANES, Pointer, at, instruction


class Linear(NamedTuple):
    """x @ weights + bias. Its columns are padded with zeros to whole panels."""

    panels: int
    depth: int
    # In bytes: where its first panel is in the store, and how far each is from the next.
    start: int
    stride: int
    # Where its bias starts in `Linears.biases`. That array begins with a panel of zeros, for layers with no bias.
    bias: int
    # The addresses of `forms.Routines`.
    product: int
    look_up: int
    # Whether its form is quantized, and so reads rounded activations.
    rounds: int


RECORD = np.dtype([(name, np.int64) for name in Linear._fields])


class Linears(NamedTuple):
    # A `RECORD` for each `Linear`.
    table: NDArray[Any]
    store: NDArray[np.uint8]
    biases: Floats


def _emit_call(builder: Any, address: Any, *values: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)


_call_product, _call_look_up = (instruction(types.void, *[None] * count)(_emit_call) for count in (8, 5))


@inline_kernel
def apply_panel(
    linears: Linears, linear: Linear, index: int, x: Floats, rounded: Pointer, rows: int, out: Pointer
) -> None:
    """out[rows, PANEL] = one panel's columns of x @ weights + bias. A quantized form reads `rounded` in place of x."""
    bias = at(linears.biases, linear.bias + index * PANEL if linear.bias else 0)
    for row in range(rows):
        for i in range(0, PANEL, LANES):
            v.store(at(out, row * PANEL + i), v.load(at(bias, i)))
    panel = at(linears.store, linear.start + index * linear.stride)
    _call_product(linear.product, rows, out, at(x, 0), x.shape[1], rounded, panel, linear.depth)


@inline_kernel
def look_up(linears: Linears, linear: Linear, column: int, out: Pointer) -> None:
    """Copy one column's weights to out[depth]. In an embedding table, a column is one token's embedding."""
    panel = at(linears.store, linear.start + column // PANEL * linear.stride)
    _call_look_up(linear.look_up, out, panel, column % PANEL, linear.depth)

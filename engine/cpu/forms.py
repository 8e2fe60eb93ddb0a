"""The *forms* (types) in which weights are kept: how to pack a panel in each, and the two routines that read it.

Each form's routines are compiled and cached separately, so a model compiles only the types that it uses.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from engine.cpu.compiler import routine
from engine.cpu.host import HOST, PANEL, STRIP
from engine.cpu.integer_tiles import IntegerProduct
from engine.cpu.quantized import BLOCK_WEIGHTS, QUANTIZED, Bytes, Quantized
from engine.cpu.tiles import BFLOAT16_ORDER, add_weights_product, copy_column
from engine.cpu.unpacking import emit_look_up
from engine.cpu.vectors import Pointer, at, instruction
from engine.weights.stored import DTYPES

# The pointer type that tells the float tiles which form they are reading.
_AS_SEEN_BY_TILES = {"BF16": types.uint32, "F16": types.uint16, "F32": types.float32}
_FLOATS, _WORDS, _SIZE = types.CPointer(types.float32), types.CPointer(types.int32), types.int64


@dataclass(frozen=True, slots=True)
class Routines:
    # (rows, out, x, x's stride, x rounded, panel, depth): out[rows, PANEL] += x[rows, depth] @ panel[depth, PANEL]
    product: Any
    # (out, panel, column, depth): out[depth] = that column of the panel
    look_up: Any


def stored_depth(form: str, depth: int) -> int:
    """A quantized row is padded with zeros to whole blocks."""
    return -(-depth // BLOCK_WEIGHTS) * BLOCK_WEIGHTS if form in QUANTIZED else depth


def panel_bytes(form: str, depth: int) -> int:
    if kind := QUANTIZED.get(form):
        return stored_depth(form, depth) // (kind.blocks * BLOCK_WEIGHTS) * kind.span_bytes * PANEL
    return depth * np.dtype(DTYPES[form]).itemsize * PANEL


def fill(form: str, panels: Bytes, rows: NDArray[Any]) -> None:
    """Pack weights into `panels`, which is [panel][bytes].

    `rows` has one output's weights a row, and is zero-padded.
    """
    if missing := len(panels) * PANEL - len(rows):
        rows = np.pad(rows, ((0, missing), (0, 0)))
    rows = rows.reshape(len(panels), PANEL // STRIP, STRIP, -1)
    for index, strips in enumerate(np.hsplit(panels, PANEL // STRIP)):
        if kind := QUANTIZED.get(form):
            kind.fill(strips, rows[:, index])
        else:
            ordered = rows[:, index][:, BFLOAT16_ORDER] if form == "BF16" else rows[:, index]
            strips.view(rows.dtype).reshape(len(panels), -1, STRIP)[...] = ordered.swapaxes(1, 2)


def _for_floats() -> tuple[Callable[..., None], Callable[..., None]]:
    def product(rows: int, out: Pointer, x: Pointer, stride: int, rounded: Pointer, panel: Pointer, depth: int) -> None:
        add_weights_product(rows, out, x, stride, panel, depth)

    def look_up(out: Pointer, panel: Pointer, column: int, depth: int) -> None:
        copy_column(out, panel, column, depth)

    return product, look_up


def _for_integers(kind: Quantized) -> tuple[Callable[..., None], Callable[..., None]]:
    multiply = instruction(types.void, *[None] * 5)(lambda to, *given: IntegerProduct(to, HOST, kind).emit(*given))
    copy = instruction(types.void, *[None] * 4)(lambda to, *given: emit_look_up(to, HOST, kind, *given))
    span, span_bytes = kind.blocks * BLOCK_WEIGHTS, kind.span_bytes

    def product(rows: int, out: Pointer, x: Pointer, stride: int, rounded: Pointer, panel: Pointer, depth: int) -> None:
        for column in range(0, PANEL, STRIP):
            multiply(rows, at(out, column), rounded, at(panel, depth // span * span_bytes * column), depth)

    def look_up(out: Pointer, panel: Pointer, column: int, depth: int) -> None:
        copy(out, at(panel, depth // span * span_bytes * (column - column % STRIP)), column % STRIP, depth)

    return product, look_up


@cache
def routines(form: str) -> Routines:
    product, look_up = _for_integers(QUANTIZED[form]) if form in QUANTIZED else _for_floats()
    weights = types.CPointer(_AS_SEEN_BY_TILES.get(form, types.uint8))
    return Routines(
        routine(f"product_{form}", product, _SIZE, _FLOATS, _FLOATS, _SIZE, _WORDS, weights, _SIZE),
        routine(f"look_up_{form}", look_up, _FLOATS, weights, _SIZE, _SIZE),
    )

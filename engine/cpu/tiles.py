"""The one matrix product that everything else is made of.

A *panel* is 16 columns of a matrix, stored depth first, so that a tile reads it once from front to back:

    depth 0: c0 c1 c2 ... c15 | depth 1: c0 c1 c2 ... c15 | ...            float32 and float16
    depth 0: c0 c8 c1 c9 ... c7 c15 | ...                                  bfloat16

In the bfloat16 order a 32-bit lane holds two columns, and a shift and a mask widen them. A *tile* multiplies a few rows
by one panel. Each output is one chain of multiply-adds in order of depth, so its bits do not depend on which other rows
share the tile.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.compiler import TILE_ROWS, kernel
from engine.cpu.vectors import (
    FLOAT,
    I8,
    I32,
    I64,
    LANES,
    VECTOR,
    Pointer,
    at,
    constant,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
    shuffle,
)

BFLOAT16_ORDER = [column for lane in range(LANES // 2) for column in (lane, lane + LANES // 2)]


def _emit_widen(builder: Any, weights: Any) -> Any:
    """The pointer's type names the format: float32, uint32 for a pair of bfloat16, uint16 for float16."""
    if weights.type.pointee == FLOAT:
        return emit_load(builder, weights)
    if weights.type.pointee == I32:
        pairs = emit_load(builder, weights, ir.VectorType(I32, LANES // 2))
        low = builder.shl(pairs, constant(16, I32, LANES // 2))
        high = builder.and_(pairs, constant(0xFFFF0000, I32, LANES // 2))
        return builder.bitcast(shuffle(builder, low, high, list(range(LANES))), VECTOR)
    return builder.fpext(emit_load(builder, weights, ir.VectorType(ir.HalfType(), LANES)), VECTOR)


def emit_tile(
    builder: Any,
    rows: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    panel_stride: Any,
    ahead: Any,
    ahead_bytes: Any,
    depth: Any,
    most_rows: int = TILE_ROWS,
) -> None:
    """One loop for each number of rows, so that every row's sums have registers of their own."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, most_rows + 1):
        case = builder.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        sums = [cgutils.alloca_once_value(builder, constant(0.0)) for _ in range(count)]
        inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(count)]
        upcoming = builder.bitcast(ahead, I8.as_pointer())
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, builder.gep(upcoming, [builder.mul(loop.index, ahead_bytes)]))
            weights = _emit_widen(builder, builder.gep(panel, [builder.mul(loop.index, panel_stride)]))
            for row, running in zip(inputs, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(row, [loop.index])))
                builder.store(emit_fma(builder, value, weights, builder.load(running)), running)
        for index, running in enumerate(sums):
            place = builder.gep(out, [builder.mul(out_stride, I64(index))])
            emit_store(builder, place, builder.fadd(emit_load(builder, place), builder.load(running)))
        builder.branch(done)
    builder.position_at_end(done)


_tile = instruction(types.void, types.int64, *[None, types.int64] * 4, types.int64)(emit_tile)


@instruction(types.int64, None)
def element_bytes(builder: Any, pointer: Any) -> Any:
    return I64(getattr(pointer.type.pointee, "width", 32) // 8)


@kernel
def add_product(
    rows: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    panel_stride: int,
    depth: int,
    ahead: Pointer,
) -> None:
    """out[rows, 16] += x[rows, depth] @ panel[depth, 16], while a panel's worth of memory at `ahead` is fetched.

    The tiles share that fetching, so memory stays busy while the later ones work from the cache.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    size = element_bytes(panel)
    line = LANES * 4 if size == 4 and panel_stride >= LANES else LANES * 2
    share = (line + tiles - 1) // tiles
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        place, source = at(out, row * out_stride), at(x, row * x_stride)
        upcoming = at(ahead, tile * depth * share // size)
        _tile(count, place, out_stride, source, x_stride, panel, panel_stride, upcoming, share, depth)
        row += count

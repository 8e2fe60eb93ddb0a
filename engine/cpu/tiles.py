"""The one matrix product that everything else is made of.

A *panel* is 16 columns of a matrix, or 32 of the weights where the host has registers for that. It is stored depth
first, so that a tile reads it once from front to back:

    depth 0: c0 c1 c2 ... c15 | depth 1: c0 c1 c2 ... c15 | ...            float32 and float16
    depth 0: c0 c8 c1 c9 ... c7 c15 | ...                                  bfloat16

In the bfloat16 order a 32-bit lane holds two columns, and a shift and a mask widen them. A *tile* multiplies a few rows
by one panel. Each output is one chain of multiply-adds in order of depth, so its bits do not depend on which other rows
share the tile.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.compiler import PANEL, TILE_ROWS, kernel
from engine.cpu.vectors import (
    FLOAT,
    I8,
    I32,
    I64,
    LANES,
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

BFLOAT16_ORDER = [column for lane in range(PANEL // 2) for column in (lane, lane + PANEL // 2)]


def _emit_widen(builder: Any, weights: Any, columns: int) -> Any:
    """The pointer's type names the format: float32, uint32 for a pair of bfloat16, uint16 for float16."""
    floats = ir.VectorType(FLOAT, columns)
    if weights.type.pointee == FLOAT:
        return emit_load(builder, weights, floats)
    if weights.type.pointee == I32:
        pairs = emit_load(builder, weights, ir.VectorType(I32, columns // 2))
        low = builder.shl(pairs, constant(16, I32, columns // 2))
        high = builder.and_(pairs, constant(0xFFFF0000, I32, columns // 2))
        return builder.bitcast(shuffle(builder, low, high, list(range(columns))), floats)
    return builder.fpext(emit_load(builder, weights, ir.VectorType(ir.HalfType(), columns)), floats)


def _keep_rolled(module: Any, back_edge: Any) -> None:
    """LLVM would unroll a wide tile for some processors, and run out of registers. A loop's note must name itself."""
    note = ir.MDValue(module, [], str(len(module.metadata)))
    note.operands = (note, module.add_metadata(["llvm.loop.unroll.disable"]))
    back_edge.set_metadata("llvm.loop", note)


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
    most_rows: int,
    columns: int,
) -> None:
    """One loop for each number of rows, so that every row's sums have registers of their own."""
    done = builder.append_basic_block("done")
    switch = builder.switch(rows, done)
    for count in range(1, most_rows + 1):
        case = builder.append_basic_block(f"rows{count}")
        switch.add_case(I64(count), case)
        builder.position_at_end(case)
        sums = [cgutils.alloca_once_value(builder, constant(0.0, lanes=columns)) for _ in range(count)]
        inputs = [builder.gep(x, [builder.mul(x_stride, I64(row))]) for row in range(count)]
        upcoming = builder.bitcast(ahead, I8.as_pointer())
        with cgutils.for_range(builder, depth) as loop:
            emit_prefetch(builder, builder.gep(upcoming, [builder.mul(loop.index, ahead_bytes)]))
            weights = _emit_widen(builder, builder.gep(panel, [builder.mul(loop.index, panel_stride)]), columns)
            for row, running in zip(inputs, sums, strict=True):
                value = emit_splat(builder, builder.load(builder.gep(row, [loop.index])), columns)
                builder.store(emit_fma(builder, value, weights, builder.load(running)), running)
            last = builder.block
        if columns > LANES:
            _keep_rolled(builder.module, last.terminator)
        for index, running in enumerate(sums):
            place = builder.gep(out, [builder.mul(out_stride, I64(index))])
            emit_store(
                builder, place, builder.fadd(emit_load(builder, place, running.type.pointee), builder.load(running))
            )
        builder.branch(done)
    builder.position_at_end(done)


@instruction(types.int64, None)
def element_bytes(builder: Any, pointer: Any) -> Any:
    return I64(getattr(pointer.type.pointee, "width", 32) // 8)


def _product(columns: int) -> Callable[[int, Pointer, int, Pointer, int, Pointer, int, int, Pointer], None]:
    @instruction(types.void, types.int64, *[None, types.int64] * 4, types.int64)
    def run_tile(builder: Any, *values: Any) -> None:
        emit_tile(builder, *values, most_rows=TILE_ROWS, columns=columns)  # type: ignore[misc]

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
        """out[rows, columns] += x[rows, depth] @ panel[depth, columns], while a panel's worth at `ahead` is fetched.

        The tiles share that fetching, so memory stays busy while the later ones work from the cache.
        """
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        size = element_bytes(panel)
        share = (min(panel_stride * size, columns * 4) + tiles - 1) // tiles
        row = 0
        for tile in range(tiles):
            count = (rows - row) // (tiles - tile)
            place, source = at(out, row * out_stride), at(x, row * x_stride)
            upcoming = at(ahead, tile * depth * share // size)
            run_tile(count, place, out_stride, source, x_stride, panel, panel_stride, upcoming, share, depth)
            row += count

    return add_product


# The cache's panels are one vector wide on every host.
add_cache_product, add_weights_product = _product(LANES), _product(PANEL)

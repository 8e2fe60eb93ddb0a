"""The product of floats by floats, for 16-bit and 32-bit weights and for attention.

A *strip* is 16 columns of a matrix, or 32 where the host has registers for that. It is stored depth first, so that a
tile reads it once from front to back:

    depth 0: c0 c1 c2 ... c15 | depth 1: c0 c1 c2 ... c15 | ...            float32 and float16
    depth 0: c0 c8 c1 c9 ... c7 c15 | ...                                  bfloat16

In the bfloat16 order a 32-bit lane holds two columns, and a shift and a mask widen them. A *tile* multiplies a few rows
by one strip. Each output is one chain of multiply-adds in order of depth, so its bits do not depend on which other rows
share the tile.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from engine.cpu.compiler import kernel
from engine.cpu.halves import emit_from_half, emit_to_half
from engine.cpu.host import HOST, PANEL, STRIP, TILE_ROWS, Host
from engine.cpu.vectors import (
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Pointer,
    at,
    constant,
    each_count,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
    instruction,
    keep_rolled,
    shuffle,
    step,
)

BFLOAT16_ORDER = [column for lane in range(STRIP // 2) for column in (lane, lane + STRIP // 2)]
# How far ahead the weights are prefetched when there is only one tile.
PREFETCH_BYTES = 8192


def _emit_widen(builder: Any, host: Host, weights: Any, columns: int) -> Any:
    """The pointer's type names the format: float32, uint32 for a pair of bfloat16, uint16 for float16."""
    floats = ir.VectorType(FLOAT, columns)
    if weights.type.pointee == FLOAT:
        return emit_load(builder, weights, floats)
    if weights.type.pointee == I32:
        pairs = emit_load(builder, weights, ir.VectorType(I32, columns // 2))
        low = builder.shl(pairs, constant(16, I32, columns // 2))
        high = builder.and_(pairs, constant(0xFFFF0000, I32, columns // 2))
        return builder.bitcast(shuffle(builder, low, high, range(columns)), floats)
    return emit_from_half(builder, host, emit_load(builder, weights, ir.VectorType(I16, columns)))


def emit_tile(
    builder: Any,
    host: Host,
    rows: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    depth: Any,
    strip_stride: Any,
    ahead_bytes: Any,
    *pieces: Any,
) -> None:
    """`pieces` has the start of each part of the strip, from left to right, and then a prefetch address for each."""
    parts, aheads, columns = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :], host.strip
    for count in each_count(builder, rows, host.rows):
        sums = [cgutils.alloca_once_value(builder, constant(0.0, lanes=columns)) for _ in range(count)]
        inputs = [step(builder, x, x_stride, row) for row in range(count)]
        with cgutils.for_range(builder, depth) as loop:
            for ahead in aheads:
                emit_prefetch(
                    builder,
                    step(builder, builder.bitcast(ahead, I8.as_pointer()), builder.mul(loop.index, ahead_bytes)),
                )
            line = builder.mul(loop.index, strip_stride)
            loaded = [_emit_widen(builder, host, step(builder, part, line), columns // len(parts)) for part in parts]
            weights = shuffle(builder, loaded[0], loaded[-1], range(columns))
            for row, running in zip(inputs, sums, strict=True):
                value = emit_splat(builder, builder.load(step(builder, row, loop.index)), columns)
                builder.store(emit_fma(builder, value, weights, builder.load(running)), running)
            last = builder.block
        if columns > LANES:
            keep_rolled(last)
        for index, running in enumerate(sums):
            place = step(builder, out, out_stride, index)
            emit_store(
                builder, place, builder.fadd(emit_load(builder, place, running.type.pointee), builder.load(running))
            )


_TILE = (types.int64, None, types.int64, None, *[types.int64] * 4)


@instruction(types.void, *_TILE, None, None)
def _weights_tile(builder: Any, *values: Any) -> None:
    emit_tile(builder, HOST, *values)


@instruction(types.void, *_TILE, None, None, None, None)
def _cache_tile(builder: Any, *values: Any) -> None:
    *common, left, right, ahead_left, ahead_right = values
    pieces = (left, right, ahead_left, ahead_right) if STRIP > LANES else (left, ahead_left)
    emit_tile(builder, HOST, *common, *pieces)


@instruction(types.int64, None)
def element_bytes(builder: Any, pointer: Any) -> Any:
    return I64(getattr(pointer.type.pointee, "width", 32) // 8)


@instruction(types.int64, None)
def _line_elements(builder: Any, strip: Any) -> Any:
    return I64(STRIP // 2 if strip.type.pointee == I32 else STRIP)


@instruction(types.float32, None, types.int64)
def _weight(builder: Any, line: Any, column: Any) -> Any:
    return builder.extract_element(_emit_widen(builder, HOST, line, STRIP), column)


@instruction(types.void, None, types.int64, None)
def store_in_cache(builder: Any, target: Any, stride: Any, source: Any) -> None:
    """One vector from `source`, in the cache's type, with its elements `stride` apart."""
    values = emit_load(builder, source)
    if target.type.pointee == I16:
        values = emit_to_half(builder, HOST, values)
    for lane in range(LANES):
        builder.store(builder.extract_element(values, I32(lane)), step(builder, target, stride, lane))


@kernel
def add_weights_product(rows: int, out: Pointer, x: Pointer, x_stride: int, panel: Pointer, depth: int) -> None:
    """out[rows, PANEL] += x[rows, depth] @ panel[depth, PANEL], while prefetching the weights that follow.

    Each tile prefetches a share, so memory stays busy while later tiles read from the cache.
    """
    tiles, size, line = (rows + TILE_ROWS - 1) // TILE_ROWS, element_bytes(panel), _line_elements(panel)
    near, share = PREFETCH_BYTES // size, (line * size + tiles - 1) // tiles
    for column in range(0, PANEL, STRIP):
        strip, row = at(panel, column // STRIP * depth * line), 0
        ahead = at(strip, depth * line if tiles > 1 else near)
        for tile in range(tiles):
            count, upcoming = (rows - row) // (tiles - tile), at(ahead, tile * depth * share // size)
            place, source = at(out, row * PANEL + column), at(x, row * x_stride)
            _weights_tile(count, place, PANEL, source, x_stride, depth, line, share, strip, upcoming)
            row += count


@kernel
def copy_column(out: Pointer, panel: Pointer, column: int, depth: int) -> None:
    for i in range(depth):
        out[i] = _weight(at(panel, (column // STRIP * depth + i) * _line_elements(panel)), column % STRIP)


@kernel
def add_cache_product(
    rows: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    depth: int,
    strip: tuple[Pointer, Pointer],
    strip_stride: int,
    ahead: tuple[Pointer, Pointer],
) -> None:
    """As `add_weights_product`, for a strip of the KV cache. That comes in two parts of 16 columns, or in one."""
    tiles, size = (rows + TILE_ROWS - 1) // TILE_ROWS, element_bytes(strip[0])
    share, row = (LANES * size + tiles - 1) // tiles, 0
    for tile in range(tiles):
        count, done = (rows - row) // (tiles - tile), tile * depth * share // size
        place, source = at(out, row * out_stride), at(x, row * x_stride)
        left, right = at(ahead[0], done), at(ahead[1], done)
        _cache_tile(
            count, place, out_stride, source, x_stride, depth, strip_stride, share, strip[0], strip[1], left, right
        )
        row += count

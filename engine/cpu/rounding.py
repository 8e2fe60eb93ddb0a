"""Quantizes activations for the integer tiles: each block of 32 is rounded to int8, with its own scale.

Each row is rounded separately, which keeps results batch invariant. A rounded block is one cache line:

    32 bytes | scale | scale * sum | for each type with a zero, and each of its parts: -zero * sum

The sums correct for the weights' zero point or minimum, since weights are stored unsigned. The lines are ordered
[stretch][row][block], as the tiles read them. A *stretch* is eight blocks of depth.
"""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from llvmlite import ir
from numba import types

from engine.cpu.compiler import inline_kernel, kernel
from engine.cpu.quantized import BLOCK_WEIGHTS, QUADS, QUANTIZED
from engine.cpu.vectors import (
    FLOAT,
    I8,
    I32,
    I64,
    Pointer,
    at,
    constant,
    emit_fma,
    emit_fold,
    emit_load,
    emit_splat,
    emit_store,
    instruction,
    like,
    shuffle,
)

STRETCH, LINE_WORDS = 8, 16
# Which word of a line holds what.
SCALE, SCALED_SUM = QUADS, QUADS + 1
_WITH_ZERO = [kind for kind in QUANTIZED.values() if kind.zero is not None]
OFFSETS = dict(zip(_WITH_ZERO, accumulate((kind.parts for kind in _WITH_ZERO), initial=QUADS + 2), strict=False))


def rounded_words(rows: int, depth: int) -> int:
    return -(-depth // (STRETCH * BLOCK_WEIGHTS)) * rows * STRETCH * LINE_WORDS


def emit_round(builder: Any, source: Any, line: Any) -> None:
    def put(word: int, value: Any) -> None:
        emit_store(builder, builder.gep(line, [I64(word)]), value)

    def larger(a: Any, b: Any) -> Any:
        return builder.select(builder.icmp_signed(">", a, b), a, b)

    x = emit_load(builder, source, ir.VectorType(FLOAT, BLOCK_WEIGHTS))
    # Compare magnitudes as integers: the order is the same, and NaN is largest, so a NaN reaches the logits.
    sizes = builder.and_(builder.bitcast(x, like(x, I32)), constant(0x7FFFFFFF, I32, BLOCK_WEIGHTS))
    peak = emit_fold(builder, sizes, larger)
    least = builder.bitcast(FLOAT(1e-30), I32)
    factor = emit_splat(builder, builder.fdiv(FLOAT(127), builder.bitcast(larger(peak, least), FLOAT)), BLOCK_WEIGHTS)
    # Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
    shift = constant(12582912.0, FLOAT, BLOCK_WEIGHTS)
    shifted = emit_fma(builder, x, factor, shift)
    whole = builder.sub(builder.bitcast(shifted, sizes.type), builder.bitcast(shift, sizes.type))
    halves = [emit_fold(builder, shuffle(builder, whole, whole, range(i, i + 16)), builder.add) for i in (0, 16)]
    total, scale = builder.add(*halves), builder.fmul(builder.bitcast(peak, FLOAT), FLOAT(1 / 127))
    put(0, builder.trunc(whole, like(x, I8)))
    put(SCALE, scale)
    put(SCALED_SUM, builder.fmul(scale, builder.sitofp(total, FLOAT)))
    for kind, first in OFFSETS.items():
        for word, part in enumerate(halves if kind.parts == 2 else [total], start=first):
            put(word, builder.neg(builder.mul(part, I32(kind.zero))))


_round = instruction(types.void, None, None)(emit_round)


@inline_kernel
def round_block(source: Pointer, rounded: Pointer, block: int, row: int, rows: int) -> None:
    _round(source, at(rounded, ((block // STRETCH * rows + row) * STRETCH + block % STRETCH) * LINE_WORDS))


@kernel
def round_row(source: Pointer, depth: int, rounded: Pointer, row: int, rows: int) -> None:
    for block in range(depth // BLOCK_WEIGHTS):
        round_block(at(source, block * BLOCK_WEIGHTS), rounded, block, row, rows)

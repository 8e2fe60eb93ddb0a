"""The matrix product of int8 activations and quantized weights. Everything here emits LLVM instructions.

A strip is processed one *stretch* (eight blocks of depth) at a time, which stays in the L1 cache while every tile of
rows passes over it. Sums within a block are integers, and so exact. Each is then scaled and added to its output, in
order of depth. So the result depends neither on the other rows nor on which instruction multiplies.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from engine.cpu.host import PANEL, Host
from engine.cpu.quantized import BLOCK_WEIGHTS, ONES, QUADS, Quantized
from engine.cpu.rounding import LINE_WORDS, OFFSETS, SCALE, SCALED_SUM, STRETCH
from engine.cpu.tiles import PREFETCH_BYTES
from engine.cpu.unpacking import Columns
from engine.cpu.vectors import (
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    call,
    constant,
    each_count,
    emit_fma,
    emit_load,
    emit_min,
    emit_prefetch,
    emit_splat,
    emit_store,
    keep_rolled,
    like,
    step,
)

ROW_WORDS = STRETCH * LINE_WORDS


class IntegerProduct:
    def __init__(self, builder: Any, host: Host, kind: Quantized) -> None:
        self._builder, self._host, self._kind = builder, host, kind
        self._registers = [
            Columns(builder, host, kind, first, host.lanes) for first in range(0, host.strip, host.lanes)
        ]
        self._words, self._floats = ir.VectorType(I32, host.lanes), ir.VectorType(FLOAT, host.lanes)
        self._block_bytes = kind.span_bytes * host.strip // kind.blocks
        # Only VNNI can multiply by a full unsigned byte. Elsewhere, 8-bit weights are made signed first.
        self._signed = kind.bits == 8 and host.dot != "vnni"
        self._scales_a_block = kind.parts + (kind.zero is None)
        # A K type's scales are slow to unpack, so they are unpacked once for all tiles.
        self._scales = cgutils.alloca_once(builder, self._floats, STRETCH * self._scales_a_block * len(self._registers))

    def emit(self, rows: Any, out: Any, rounded: Any, strip: Any, depth: Any) -> None:
        """out[rows, columns] += rounded[rows, depth] @ strip[depth, columns], where a row of `out` is a panel wide."""
        builder, most = self._builder, self._host.integer_rows
        blocks, tiles = (
            builder.udiv(depth, I64(BLOCK_WEIGHTS)),
            builder.udiv(builder.add(rows, I64(most - 1)), I64(most)),
        )
        # Each tile prefetches a share of the next stretch, so memory stays busy while later tiles read from the cache.
        share = builder.udiv(builder.add(tiles, I64(self._block_bytes - 1)), tiles)
        with cgutils.for_range_slice(builder, I64(0), blocks, I64(STRETCH)) as (first, _):
            count = emit_min(builder, builder.sub(blocks, first), I64(STRETCH))
            weights = step(builder, strip, first, self._block_bytes)
            lines = step(builder, rounded, builder.mul(first, rows), LINE_WORDS)
            ahead = step(builder, weights, PREFETCH_BYTES)
            if self._kind.blocks > 1:
                self._keep_scales(weights)
            with cgutils.for_range(builder, tiles) as tile:
                row = builder.mul(tile.index, I64(most))
                target, source = step(builder, out, row, PANEL), step(builder, lines, row, ROW_WORDS)
                upcoming = step(builder, ahead, builder.mul(tile.index, builder.mul(share, count)))
                for height in each_count(builder, emit_min(builder, builder.sub(rows, row), I64(most)), most):
                    with cgutils.for_range(builder, count) as block:
                        self._fetch(step(builder, upcoming, builder.mul(block.index, share)), share)
                        self._block(
                            height, target, step(builder, source, block.index, LINE_WORDS), weights, block.index
                        )
                        last = builder.block
                    keep_rolled(last)

    def _fetch(self, start: Any, size: Any) -> None:
        lines = -(-self._block_bytes // 64)
        gap = self._builder.udiv(size, I64(lines))
        for line in range(lines):
            emit_prefetch(self._builder, step(self._builder, start, gap, line), self._host.hints_single_use)

    def _keep_scales(self, span: Any) -> None:
        for register, columns in enumerate(self._registers):
            for index, scale in enumerate(columns.scales(span)):
                self._builder.store(scale, step(self._builder, self._scales, index * len(self._registers) + register))

    def _scale(self, weights: Any, block: Any, index: int) -> list[Any]:
        builder, count = self._builder, len(self._registers)
        if self._kind.blocks == 1:
            return [columns.scales(step(builder, weights, block, self._block_bytes))[0] for columns in self._registers]
        kept = step(builder, self._scales, block, self._scales_a_block * count)
        return [builder.load(step(builder, kept, index * count + register)) for register in range(count)]

    def _block(self, rows: int, out: Any, lines: Any, weights: Any, block: Any) -> None:
        builder, kind, host = self._builder, self._kind, self._host
        stride = self._block_bytes if kind.blocks == 1 else 4 * kind.bits * host.strip
        quads = step(builder, step(builder, weights, block, stride), kind.header_bytes * host.strip)

        def word(row: int, index: int, element: Any = I32) -> Any:
            return emit_splat(
                builder, emit_load(builder, step(builder, lines, row * ROW_WORDS + index), element), host.lanes
            )

        for part in range(kind.parts):
            sums = [[_Sum(builder, host, kind) for _ in self._registers] for _ in range(rows)]
            if kind.zero is not None and not self._signed:
                for row in range(rows):
                    offset = word(row, OFFSETS[kind] + part)
                    for each in sums[row]:
                        each.start = offset
            for index in range(part * QUADS // kind.parts, (part + 1) * QUADS // kind.parts):
                vectors = [columns.quad(quads, index) for columns in self._registers]
                if self._signed:
                    vectors = [builder.xor(vector, constant(ONES << 7, I32, host.lanes)) for vector in vectors]
                for row in range(rows):
                    x = word(row, index)
                    for each, vector in zip(sums[row], vectors, strict=True):
                        each.add(vector, x)
                _fence(builder)
            scales = self._scale(weights, block, part)
            minimums = self._scale(weights, block, 1) if kind.zero is None else None
            for row in range(rows):
                factor = word(row, SCALE, FLOAT)
                for register, each in enumerate(sums[row]):
                    place = step(builder, out, row * PANEL + register * host.lanes)
                    total = builder.load(builder.bitcast(place, self._floats.as_pointer()), align=4)
                    if minimums:
                        total = emit_fma(builder, builder.fneg(minimums[register]), word(row, SCALED_SUM, FLOAT), total)
                    scaled = builder.fmul(builder.sitofp(each.total(), self._floats), scales[register])
                    emit_store(builder, place, emit_fma(builder, scaled, factor, total))


def _fence(builder: Any) -> None:
    """A compiler barrier. Without it, LLVM hoists loads for which there are no registers."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


class _Sum:
    """One register's running sum of quads times activations."""

    def __init__(self, builder: Any, host: Host, kind: Quantized) -> None:
        self._builder, self._host, self._signed = builder, host, kind.bits == 8
        self.start: Any = constant(0, I32, host.lanes)
        self._sum: Any = None
        # `vpmaddubsw` leaves two products in 16 bits, and this many of those can be added before they might overflow.
        self._room = 32767 // (2 * 127 * min(2**kind.bits - 1, 128))
        self._short: Any = None
        self._held = 0

    def add(self, quad: Any, x: Any) -> None:
        builder, lanes = self._builder, self._host.lanes
        words, octets = quad.type, ir.VectorType(I8, 4 * lanes)
        quad, x = builder.bitcast(quad, octets), builder.bitcast(x, octets)
        before = self.start if self._sum is None else self._sum
        match self._host.dot:
            case "vnni":
                self._sum = self._pinned(
                    call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", words, before, quad, x)
                )
            case "sdot":
                self._sum = self._pinned(call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, before, quad, x))
            case "pairs":
                self._add_pairs(quad, x)
            case "plain":
                products = builder.mul(builder.sext(quad, like(quad, I16)), builder.sext(x, like(x, I16)))
                for byte in range(4):
                    picked = builder.shuffle_vector(
                        products, products, ir.Constant(words, list(range(byte, 4 * lanes, 4)))
                    )
                    before = builder.add(before, builder.sext(picked, words))
                self._sum = before

    def total(self) -> Any:
        if self._host.dot != "pairs":
            return self._sum
        return self._builder.add(self._widened() if self._held else self._sum, self.start)

    def _add_pairs(self, quad: Any, x: Any) -> None:
        builder, lanes = self._builder, self._host.lanes
        if self._signed:
            # The first factor must be unsigned, so the weight's sign moves to the activation.
            negative = builder.icmp_signed("<", quad, constant(0, I8, 4 * lanes))
            if lanes == 8:
                x = call(builder, "llvm.x86.avx2.psign.b", x.type, x, quad)
            else:
                x = builder.select(negative, builder.neg(x), x)
            quad = builder.select(negative, builder.neg(quad), quad)
        name = "avx2.pmadd.ub.sw" if lanes == 8 else "avx512.pmaddubs.w.512"
        pairs = call(builder, f"llvm.x86.{name}", ir.VectorType(I16, 2 * lanes), quad, x)
        self._short, self._held = self._pinned(builder.add(self._short, pairs)) if self._held else pairs, self._held + 1
        if self._held == self._room:
            self._sum = self._widened()

    def _widened(self) -> Any:
        builder, lanes, self._held = self._builder, self._host.lanes, 0
        name = "avx2.pmadd.wd" if lanes == 8 else "avx512.pmaddw.d.512"
        wide = call(builder, f"llvm.x86.{name}", self.start.type, self._short, constant(1, I16, 2 * lanes))
        return wide if self._sum is None else self._pinned(builder.add(self._sum, wide))

    def _pinned(self, value: Any) -> Any:
        """Hide a value from the optimizer, which would reorder the sum into a tree and run out of registers."""
        return self._builder.asm(
            ir.FunctionType(value.type, [value.type]),
            "",
            "=v,0" if self._host.x86 else "=w,0",
            [value],
            side_effect=True,
        )

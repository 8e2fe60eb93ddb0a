"""Reads scales and weights from a quantized strip, laid out as in `quantized.py`. All of it emits LLVM instructions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from engine.cpu.halves import emit_from_half
from engine.cpu.host import Host
from engine.cpu.quantized import BLOCK_WEIGHTS, NIBBLES, ONES, QUADS, Quantized
from engine.cpu.vectors import FLOAT, I8, I16, I32, I64, constant, emit_load, emit_splat, emit_store, like, step


@dataclass(frozen=True)
class Columns:
    """Some neighbouring columns of a strip, one in each lane. A place in the strip is a pointer to bytes."""

    builder: Any
    host: Host
    kind: Quantized
    first: Any
    lanes: int

    def scales(self, span: Any) -> list[Any]:
        """For each block of the span, the scale of each of its parts and then its minimum, if it has one."""
        builder, kind = self.builder, self.kind
        scale = self._half(span, 0)
        if kind.blocks == 1:
            return [scale]
        if kind.zero is not None:
            factors = (self._field(span, 2 + index, I8) for index in range(kind.blocks * kind.parts))
            return [builder.fmul(scale, builder.sitofp(factor, scale.type)) for factor in factors]
        # The first four blocks' 6-bit factors are the low bits of one byte each. The last four blocks have their top 2
        # bits in the rest of those bytes, and their low nibbles in the third word.
        shared, found = self._field(span, 12, I32), []
        for index, base in enumerate((scale, self._half(span, 2))):
            own = self._field(span, 4 + 4 * index, I32)
            later = builder.or_(self._bits(shared, 4 * index, NIBBLES), self._bits(own, 2, 0x30 * ONES))
            factors = (self._bits(word, 8 * byte, 63) for word in (own, later) for byte in range(4))
            found.append([builder.fmul(base, builder.sitofp(factor, scale.type)) for factor in factors])
        return [value for pair in zip(*found, strict=True) for value in pair]

    def quad(self, block: Any, index: int) -> Any:
        if self.kind.bits == 8:
            return self._field(block, 4 * index, I32)
        low = self._bits(self._field(block, 4 * (index // 2), I32), 4 * (index % 2), NIBBLES)
        if not (extra := self.kind.bits - 4):
            return low
        line, place = divmod(index, QUADS // extra)
        top = self._bits(self._field(block, 16 + 4 * line, I32), extra * place - 4, (2**extra - 1) * ONES << 4)
        return self.builder.or_(low, top)

    def _field(self, place: Any, offset: int, element: Any) -> Any:
        """`offset` is the bytes that come before the field in one column."""
        line = self.builder.bitcast(step(self.builder, place, offset * self.host.strip), element.as_pointer())
        return emit_load(self.builder, step(self.builder, line, self.first), ir.VectorType(element, self.lanes))

    def _half(self, span: Any, offset: int) -> Any:
        return emit_from_half(self.builder, self.host, self._field(span, offset, I16))

    def _bits(self, word: Any, down: int, mask: int) -> Any:
        shift = self.builder.lshr if down >= 0 else self.builder.shl
        return self.builder.and_(shift(word, constant(abs(down), I32, self.lanes)), constant(mask, I32, self.lanes))


def emit_look_up(builder: Any, host: Host, kind: Quantized, out: Any, strip: Any, column: Any, depth: Any) -> None:
    """out[depth] = one column of the strip"""
    columns, weights = Columns(builder, host, kind, column, 1), kind.blocks * BLOCK_WEIGHTS
    with cgutils.for_range(builder, builder.udiv(depth, I64(weights))) as spans:
        span, target = (
            step(builder, strip, spans.index, kind.span_bytes * host.strip),
            step(builder, out, spans.index, weights),
        )
        scales = [emit_splat(builder, builder.extract_element(scale, I32(0)), 4) for scale in columns.scales(span)]
        for number in range(kind.blocks):
            block = step(builder, span, (kind.header_bytes + number * 4 * kind.bits) * host.strip)
            own = scales[number * len(scales) // kind.blocks :]
            for index in range(QUADS):
                quad = builder.bitcast(columns.quad(block, index), ir.VectorType(I8, 4))
                whole = builder.sub(builder.zext(quad, like(quad, I32)), constant(kind.zero or 0, I32, 4))
                values = builder.fmul(own[index * kind.parts // QUADS], builder.sitofp(whole, like(quad, FLOAT)))
                values = builder.fsub(values, own[1]) if kind.zero is None else values
                emit_store(builder, step(builder, target, number * BLOCK_WEIGHTS + 4 * index), values)

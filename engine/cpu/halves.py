"""Conversions between float16 and float32, as LLVM instructions. A float16 is held as a 16-bit integer.

On a host with no conversion instruction, LLVM would call a runtime function that this process lacks. So there the
conversion is done with integer arithmetic, which gives the same bits.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from engine.cpu.host import Host
from engine.cpu.vectors import FLOAT, I16, I32, constant, like


def emit_from_half(builder: Any, host: Host, bits: Any) -> Any:
    if host.converts_float16:
        return builder.fpext(builder.bitcast(bits, like(bits, ir.HalfType())), like(bits, FLOAT))
    lanes, words = bits.type.count, builder.zext(bits, like(bits, I32))

    def number(value: int) -> Any:
        return constant(value, I32, lanes)

    size = builder.and_(words, number(0x7FFF))
    # Exponents are biased by 15 and by 127. Infinities and NaNs have the highest of either.
    bias = builder.select(builder.icmp_unsigned(">=", size, number(0x7C00)), number(224 << 23), number(112 << 23))
    normal = builder.add(builder.shl(size, number(13)), bias)
    tiny = builder.fmul(builder.sitofp(size, like(bits, FLOAT)), constant(2.0**-24, FLOAT, lanes))
    wide = builder.select(builder.icmp_unsigned("<", size, number(0x400)), builder.bitcast(tiny, words.type), normal)
    sign = builder.shl(builder.and_(words, number(0x8000)), number(16))
    return builder.bitcast(builder.or_(wide, sign), like(bits, FLOAT))


def emit_to_half(builder: Any, host: Host, floats: Any) -> Any:
    """Round to nearest, with ties to even. Values that are too large become infinite."""
    if host.converts_float16:
        return builder.bitcast(builder.fptrunc(floats, like(floats, ir.HalfType())), like(floats, I16))
    lanes, words = floats.type.count, builder.bitcast(floats, like(floats, I32))

    def number(value: int) -> Any:
        return constant(value, I32, lanes)

    size = builder.and_(words, number(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, number(13)), number(1))
    half = builder.lshr(builder.add(builder.sub(size, number((112 << 23) - 0xFFF)), odd), number(13))
    # Subnormals: adding 0.5 makes float32's last place equal to a subnormal float16's, so the addition rounds.
    shifted = builder.fadd(builder.bitcast(size, floats.type), constant(0.5, FLOAT, lanes))
    tiny = builder.sub(builder.bitcast(shifted, words.type), number(0x3F000000))
    half = builder.select(builder.icmp_unsigned("<", size, number(113 << 23)), tiny, half)
    half = builder.select(builder.icmp_unsigned(">=", size, number(143 << 23)), number(0x7C00), half)
    half = builder.select(builder.icmp_unsigned(">", size, number(0x7F800000)), number(0x7E00), half)
    sign = builder.and_(builder.lshr(words, number(16)), number(0x8000))
    return builder.trunc(builder.or_(half, sign), like(floats, I16))

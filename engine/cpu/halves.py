"""float16 to float32 and back, as LLVM instructions. A float16 is held as its 16 bits.

Where the host has no instruction for this, LLVM would call a function that the process does not have. The arithmetic
that takes its place gives the same bits.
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
    """To the nearest, and to the even one of two. What is too large becomes infinite."""
    if host.converts_float16:
        return builder.bitcast(builder.fptrunc(floats, like(floats, ir.HalfType())), like(floats, I16))
    lanes, words = floats.type.count, builder.bitcast(floats, like(floats, I32))

    def number(value: int) -> Any:
        return constant(value, I32, lanes)

    size = builder.and_(words, number(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, number(13)), number(1))
    half = builder.lshr(builder.add(builder.sub(size, number((112 << 23) - 0xFFF)), odd), number(13))
    # Beside 0.5, a float32's last place is worth what a tiny float16's is.
    shifted = builder.fadd(builder.bitcast(size, floats.type), constant(0.5, FLOAT, lanes))
    tiny = builder.sub(builder.bitcast(shifted, words.type), number(0x3F000000))
    half = builder.select(builder.icmp_unsigned("<", size, number(113 << 23)), tiny, half)
    half = builder.select(builder.icmp_unsigned(">=", size, number(143 << 23)), number(0x7C00), half)
    half = builder.select(builder.icmp_unsigned(">", size, number(0x7F800000)), number(0x7E00), half)
    sign = builder.and_(builder.lshr(words, number(16)), number(0x8000))
    return builder.trunc(builder.or_(half, sign), like(floats, I16))

"""Pointer and SIMD primitives for the kernels, written as LLVM intrinsics.

A vector is 16 float32 on every host. LLVM maps it to one AVX-512 register, two AVX2 ones or four NEON ones. So each
host uses its widest instructions, but all hosts sum in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

# These have no Python type: they exist only inside compiled code.
Pointer = Any
Vector = Any

I8, I16, I32, I64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("stopline.vector")


_vector = _VectorType()
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `emit(builder, *values)` callable from kernels. An argument type of None stands for any type."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def typer(_: Any, *given: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                triples = zip(cgutils.unpack_tuple(builder, values[0]), given, arguments, strict=True)
                cast = [context.cast(builder, value, has, wants or has) for value, has, wants in triples]
                value = emit(builder, *cast)
                return context.get_dummy_value() if value is None else value

            return result(types.StarArgTuple.from_types(given)), lower

        typer.__name__ = emit.__name__
        defined: Callable[..., Any] = intrinsic(typer)
        return defined

    return define


def _at(_: Any, base: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(base)(context, builder, values[0]).data if array else values[0]
        return builder.gep(start, [context.cast(builder, values[1], offset, types.int64)])

    array = isinstance(base, types.Array)
    return types.CPointer(base.dtype)(base, offset), lower


# at(array or pointer, offset) points to the element that many places in.
at: Callable[[Any, int], Pointer] = intrinsic(_at)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def constant(value: float, element: Any = FLOAT, lanes: int = LANES) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    picked = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picked)), picked))


def like(vector: Any, element: Any) -> Any:
    """The type with as many lanes, of another element."""
    return ir.VectorType(element, vector.type.count)


def step(builder: Any, pointer: Any, count: Any, times: int = 1) -> Any:
    """The pointer `count * times` elements further on. `count` is a Python int or an LLVM value."""
    return builder.gep(pointer, [I64(count * times) if isinstance(count, int) else builder.mul(count, I64(times))])


def each_count(builder: Any, count: Any, most: int) -> Iterator[int]:
    """Emit a switch on `count`, yielding in each case from 1 to `most`, so that each tile height gets its own code."""
    done = builder.append_basic_block("done")
    switch = builder.switch(count, done)
    for value in range(1, most + 1):
        case = builder.append_basic_block(f"case{value}")
        switch.add_case(I64(value), case)
        builder.position_at_end(case)
        yield value
        builder.branch(done)
    builder.position_at_end(done)


def keep_rolled(last_block: Any) -> None:
    """Stop LLVM from unrolling a loop, which for a wide tile runs out of registers on some processors."""
    module = last_block.module
    # LLVM requires a loop's metadata node to refer to itself.
    note = ir.MDValue(module, [], str(len(module.metadata)))
    note.operands = (note, module.add_metadata(["llvm.loop.unroll.disable"]))
    last_block.terminator.set_metadata("llvm.loop", note)


def emit_load(builder: Any, pointer: Any, kind: Any = VECTOR) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=2)


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), ir.Undefined), value, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_prefetch(builder: Any, pointer: Any, single_use: bool = False) -> None:
    """Ask for a cache line to be read. Any address will do: a prefetch cannot fault."""
    address, locality = builder.bitcast(pointer, I8.as_pointer()), I32(0 if single_use else 3)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), locality, I32(1))


def emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_fold(builder: Any, value: Any, join: Callable[[Any, Any], Any]) -> Any:
    while half := value.type.count // 2:
        low, high = (shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
        value = join(low, high)
    return builder.extract_element(value, I32(0))


def _emit_exp(builder: Any, x: Any) -> Any:
    """e^x = 2^n e^r, with |r| <= ln(2) / 2 and e^r from its series. Below -87 it is exactly 0; NaN stays NaN."""
    tiny = builder.fcmp_ordered("<", x, constant(-87.0))
    x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    # Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits.
    rounded = emit_fma(builder, x, constant(1.4426950408889634), constant(12582912.0))
    n = builder.fsub(rounded, constant(12582912.0))
    # ln 2 is split in two. The first part has so few bits that its product with n is exact.
    r = emit_fma(builder, n, constant(-1.4286068203094173e-06), emit_fma(builder, n, constant(-0.693145751953125), x))
    series = constant(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(builder, series, r, constant(1 / factorial))
    exponent = builder.add(builder.bitcast(rounded, ir.VectorType(I32, LANES)), constant(127, I32))
    power = builder.bitcast(builder.shl(exponent, constant(23, I32)), VECTOR)
    return builder.select(tiny, constant(0.0), builder.fmul(series, power))


_binary = instruction(_vector, _vector, _vector)
_fold = instruction(types.float32, _vector)

load = instruction(_vector, None)(emit_load)
store = instruction(types.void, None, _vector)(emit_store)
splat = instruction(_vector, types.float32)(emit_splat)
prefetch = instruction(types.void, None)(emit_prefetch)
fma = instruction(_vector, _vector, _vector, _vector)(emit_fma)
exp = instruction(_vector, _vector)(_emit_exp)
add = _binary(lambda builder, a, b: builder.fadd(a, b))
subtract = _binary(lambda builder, a, b: builder.fsub(a, b))
multiply = _binary(lambda builder, a, b: builder.fmul(a, b))
divide = _binary(lambda builder, a, b: builder.fdiv(a, b))
maximum = _binary(_emit_max)
total = _fold(lambda builder, value: emit_fold(builder, value, builder.fadd))
largest = _fold(lambda builder, value: emit_fold(builder, value, lambda a, b: _emit_max(builder, a, b)))

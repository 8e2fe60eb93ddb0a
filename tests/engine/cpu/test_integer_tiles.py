"""Each quantized type's kernels against the gguf package's weights, on every instruction that this host can run."""

import ctypes
from functools import cache

import gguf
import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir

from engine.cpu import halves, rounding
from engine.cpu.host import HOST, PANEL, describe
from engine.cpu.integer_tiles import IntegerProduct
from engine.cpu.quantized import QUANTIZED
from engine.cpu.unpacking import emit_look_up
from engine.cpu.vectors import FLOAT, I8, I16, I32, I64, at, emit_load, emit_store

DEPTH, COLUMNS = 768, 32
FEATURES = {
    "plain": "",
    "avx2": "+avx2 +fma +f16c",
    "avx-vnni": "+avx2 +fma +f16c +avxvnni",
    "avx512": "+avx2 +fma +f16c +avx512f +avx512bw",
    "avx512-vnni": "+avx2 +fma +f16c +avx512f +avx512bw +avx512vnni",
    "sdot": "+dotprod",
}
OWN = set(llvm.get_host_cpu_features().flatten().split(",")) | ({"+dotprod"} if HOST.dot == "sdot" else set())
HOSTS = {name: describe(HOST.x86, wanted.split()) for name, wanted in FEATURES.items() if set(wanted.split()) <= OWN}
# The high byte of each float16 in a span.
SCALES = {"Q4_K": [1, 3], "Q5_K": [1, 3], "Q6_K": [209]}


def compiled(emit, *kinds):
    """A function of arrays and whole numbers."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), "emitted")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), ",".join(sorted(OWN)), opt=1, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    engine.finalize_object()

    def run(*values):
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(kinds))(engine.get_function_address("emitted"))
        call(*(value if isinstance(value, int) else value.ctypes.data for value in values))

    return run


@cache
def product_routine(host, form):
    def emit(builder, *values):
        IntegerProduct(builder, HOSTS[host], QUANTIZED[form]).emit(*values)

    return compiled(emit, I64, FLOAT.as_pointer(), I32.as_pointer(), I8.as_pointer(), I64)


@numba.njit
def round_rows(x, rounded):
    for row in range(len(x)):
        rounding.round_row(at(x, row * x.shape[1]), x.shape[1], at(rounded, 0), row, len(x))


def random_rows(form, fill=None, depth=DEPTH):
    """As a file has them: any bits at all, or one byte throughout, under finite scales of either sign."""
    kind, random = QUANTIZED[form], np.random.default_rng(0)
    spans = random.integers(0, 256, (COLUMNS, depth // 32 // kind.blocks, kind.span_bytes), np.uint8)
    scales = spans[..., SCALES.get(form, [1])] & 0x87 | 0x20
    spans[...] = spans if fill is None else fill
    spans[..., SCALES.get(form, [1])] = scales
    return spans.reshape(COLUMNS, -1)


def strips_of(host, form, rows):
    rows = rows.reshape(-1, HOSTS[host].strip, rows.shape[1])
    strips = np.zeros((len(rows), rows[0].size), np.uint8)
    QUANTIZED[form].fill(strips, rows)
    return strips


def product(host, form, rows, x):
    rounded = np.zeros(rounding.rounded_words(*x.shape), np.int32)
    round_rows(x, rounded)
    outs = []
    for strip in strips_of(host, form, rows):
        outs.append(np.zeros((len(x), PANEL), np.float32))
        product_routine(host, form)(len(x), outs[-1], rounded, strip, x.shape[1])
    return np.hstack([out[:, : HOSTS[host].strip] for out in outs])


def weights_of(form, rows):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[form])


def whole_steps(count, depth=DEPTH):
    """Activations that rounding leaves as they are: each block is whole multiples of its own power of two."""
    random = np.random.default_rng(count)
    blocks = random.integers(-127, 128, (count, depth // 32, 32))
    np.put_along_axis(blocks, random.integers(0, 32, (count, depth // 32, 1)), -127, axis=2)
    return (blocks * 2.0 ** random.integers(-9, -4, (count, depth // 32, 1))).reshape(count, -1).astype(np.float32)


def assert_is_product(got, x, weights):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (np.abs(got - x @ weights.T) <= 1e-6 * (np.abs(x) @ np.abs(weights).T)).all()


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize("host", HOSTS)
def test_the_product_is_that_of_the_gguf_packages_weights_with_the_same_bits_in_any_batch_on_any_host(host, form):
    rows, x = random_rows(form), whole_steps(35)
    want = product("plain", form, rows, x)
    assert_is_product(want, x, weights_of(form, rows))
    for count in (*range(1, 10), 16, 35):
        assert product(host, form, rows, x[-count:]).tobytes() == want[-count:].tobytes()


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize("host", HOSTS)
def test_the_largest_weights_and_activations_overflow_nothing(host, form):
    x = np.repeat(np.float32([[1], [-1]] * 17), DEPTH, axis=1)
    for fill in (0x00, 0x7F, 0x80, 0xFF):
        rows = random_rows(form, fill)
        assert_is_product(product(host, form, rows, x), x, weights_of(form, rows))


@pytest.mark.parametrize("depth", [32, 224, 288])
def test_the_last_stretch_may_be_short(depth):
    rows, x = random_rows("Q4_0", depth=depth), whole_steps(35, depth)
    assert_is_product(product(list(HOSTS)[-1], "Q4_0", rows, x), x, weights_of("Q4_0", rows))


def test_an_activation_is_rounded_to_the_nearest_of_its_own_blocks_steps():
    random = np.random.default_rng(0)
    x = (random.normal(size=(40, 32)) * 10.0 ** random.integers(-20, 20, (40, 1))).astype(np.float32)
    x[0] = 0
    identity = gguf.quantize(127 * np.eye(32, dtype=np.float32), gguf.GGMLQuantizationType.Q8_0)
    half_steps = np.abs(x).max(axis=1, keepdims=True) / 254
    assert (np.abs(product("plain", "Q8_0", identity, x) / 127 - x) <= 1.001 * half_steps).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_and_no_other(value):
    x = whole_steps(3)
    x[1, 77] = value
    assert np.isfinite(product("plain", "Q4_0", random_rows("Q4_0"), x)).any(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("form", QUANTIZED)
def test_an_embedding_is_exactly_the_gguf_packages_row(form):
    def emit(builder, *values):
        emit_look_up(builder, HOSTS["plain"], QUANTIZED[form], *values)

    look_up, rows = compiled(emit, FLOAT.as_pointer(), I8.as_pointer(), I64, I64), random_rows(form)
    got, strips = np.zeros((COLUMNS, DEPTH), np.float32), strips_of("plain", form, rows)
    for column in range(COLUMNS):
        look_up(got[column], strips[column // 16], column % 16, DEPTH)
    assert np.array_equal(got, weights_of(form, rows))


@pytest.mark.parametrize("host", dict.fromkeys(["plain", list(HOSTS)[-1]]))
def test_float16_converts_as_numpys_does_with_or_without_an_instruction_for_it(host):
    def converted(emit_one, element, source, dtype):
        def emit(builder, out, given):
            emit_store(
                builder, out, emit_one(builder, HOSTS[host], emit_load(builder, given, ir.VectorType(element, 64)))
            )

        run, out = compiled(emit, I8.as_pointer(), I8.as_pointer()), np.zeros(len(source), dtype)
        for start in range(0, len(source), 64):
            run(out[start:], source[start:])
        return out

    def bits(values):
        """Zero has a sign, but one NaN is as good as another."""
        return np.where(np.isnan(values), np.nan, values).tobytes()

    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    wide = every.astype(np.float32)
    assert bits(converted(halves.emit_from_half, I16, every, np.float32)) == bits(wide)
    with np.errstate(over="ignore", invalid="ignore"):
        ties = (wide + np.roll(wide, 1)) / 2
        floats = np.concatenate([wide, wide * 3, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        want = floats.astype(np.float16)
    assert bits(converted(halves.emit_to_half, FLOAT, floats, np.float16)) == bits(want)

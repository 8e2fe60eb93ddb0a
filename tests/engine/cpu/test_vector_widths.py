"""The tiles, compiled for hosts that the tests may never run on."""

import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from engine.cpu import tiles
from engine.cpu.host import describe
from engine.cpu.integer_tiles import IntegerProduct
from engine.cpu.quantized import QUADS, QUANTIZED
from engine.cpu.vectors import FLOAT, I8, I16, I32, I64

X86, ARM, AVX512 = "x86_64-linux-gnu", "aarch64-linux-gnu", "+avx512f +avx512bw +f16c"
# The triple, the processor, its features, and at full width a multiply-add of floats and a product of bytes.
TARGETS = {
    "avx2": (X86, "haswell", "+avx2 +f16c", r"vfmadd\w+ps.*ymm", "vpmaddubsw.*ymm"),
    "avx-vnni": (X86, "alderlake", "+avx2 +avxvnni +f16c", r"vfmadd\w+ps.*ymm", "vpdpbusd.*ymm"),
    "avx512": (X86, "skylake-avx512", AVX512, r"vfmadd\w+ps.*zmm", "vpmaddubsw.*zmm"),
    "avx512-vnni": (X86, "znver4", f"{AVX512} +avx512vnni", r"vfmadd\w+ps.*zmm", "vpdpbusd.*zmm"),
    "neon": (ARM, "neoverse-n1", "+neon +dotprod", r"fmla\s.*\.4s", r"sdot\s"),
}
WEIGHTS = {"bfloat16": I32, "float16": I16, "float32": FLOAT}


def host_of(target):
    return describe(TARGETS[target][0] == X86, TARGETS[target][2].split())


def inner_loops(target, emit, *arguments):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, processor = TARGETS[target][:2]
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    parsed = llvm.parse_assembly(str(module))
    parsed.triple, parsed.data_layout = triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    text = machine.emit_assembly(parsed)
    return [match[2] for match in re.finditer(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", text, re.M | re.S)]


def integer_loops(target, form):
    def emit(builder, *values):
        IntegerProduct(builder, host_of(target), QUANTIZED[form]).emit(*values)

    return inner_loops(target, emit, I64, FLOAT.as_pointer(), I32.as_pointer(), I8.as_pointer(), I64)


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("target", ["avx2", "avx512", "avx512-vnni", "neon"])
def test_the_tile_uses_the_full_width_and_keeps_its_sums_in_registers(target, weights):
    host, floats, panel = host_of(target), FLOAT.as_pointer(), WEIGHTS[weights].as_pointer()
    arguments = (I64, floats, I64, floats, *[I64] * 4, panel, panel)
    loops = inner_loops(target, lambda builder, *values: tiles.emit_tile(builder, host, *values), *arguments)
    assert host.rows * host.strip // host.lanes in {len(re.findall(TARGETS[target][3], loop)) for loop in loops}
    # With 12 rows a few addresses may come from the stack, but never a sum or a weight.
    on_stack = [line for loop in loops for line in loop.splitlines() if re.search(r"\(%rsp\)|\[sp\b", line)]
    assert [line for line in on_stack if "avx512" not in target or "mm" in line] == []


@pytest.mark.parametrize("form", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("target", TARGETS)
def test_the_integer_tile_takes_one_instruction_for_each_quad_of_each_register(target, form):
    host = host_of(target)
    counts = {len(re.findall(TARGETS[target][4], loop)) for loop in integer_loops(target, form)}
    assert max(counts) == host.integer_rows * QUADS * host.strip // host.lanes

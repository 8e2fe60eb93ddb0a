"""The tile, compiled for hosts that the tests may never run on."""

import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from engine.cpu import tiles
from engine.cpu.compiler import tile_shape
from engine.cpu.vectors import FLOAT, I32, I64

# The triple, the processor, its features, a multiply-add at full width, and how many of those make one vector.
TARGETS = {
    "avx2": ("x86_64-linux-gnu", "haswell", "+avx2", r"vfmadd\w+ps.*ymm", 2),
    "avx512-intel": ("x86_64-linux-gnu", "skylake-avx512", "+avx512f", r"vfmadd\w+ps.*zmm", 1),
    "avx512-amd": ("x86_64-linux-gnu", "znver4", "+avx512f", r"vfmadd\w+ps.*zmm", 1),
    "neon": ("aarch64-linux-gnu", "neoverse-n1", "+neon", r"fmla\s.*\.4s", 4),
}
WEIGHTS = {"bfloat16": I32, "float16": ir.IntType(16), "float32": FLOAT}


def assembly(source, triple, processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=3)
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def tile_source(weight, rows, columns):
    module, floats, weights = ir.Module(), FLOAT.as_pointer(), weight.as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [I64, floats, I64, floats, I64, weights, I64, weights, I64, I64])
    function = ir.Function(module, kind, "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tiles.emit_tile(builder, *function.args, most_rows=rows, columns=columns)
    builder.ret_void()
    return str(module)


def inner_loops(text):
    return [match[2] for match in re.finditer(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\s\1$", text, re.M | re.S)]


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("target", TARGETS)
def test_the_tile_uses_the_full_width_and_keeps_its_sums_in_registers(target, weights):
    triple, processor, feature, multiply_add, parts = TARGETS[target]
    rows, columns = tile_shape([feature])
    loops = inner_loops(assembly(tile_source(WEIGHTS[weights], rows, columns), triple, processor))
    assert rows * parts * columns // 16 in {len(re.findall(multiply_add, loop)) for loop in loops}
    # With 12 rows a few addresses may come from the stack, but never a sum or a weight.
    on_stack = [line for loop in loops for line in loop.splitlines() if re.search(r"\(%rsp\)|\[sp\b", line)]
    assert [line for line in on_stack if "avx512" not in target or "mm" in line] == []

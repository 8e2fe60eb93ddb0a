"""What Triton's compiler makes of the kernels, in real models' shapes. It needs no GPU."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.engine.gpu.shapes import REAL

# What a block may use, by compute capability. No GPU from Ampere on has less than 8.9 does.
SHARED_MEMORY = {89: 99 * 1024, 90: 227 * 1024}
PRODUCTS = {"_attend", "_multiply", "_multiply_pairs"}
CASES = [
    *((name, 90, "bfloat16") for name in REAL),
    ("Llama-3.1-8B", 90, "float16"),
    ("Llama-3.1-8B", 89, "bfloat16", "tensor"),
    ("Qwen3-8B", 90, "bfloat16", "tiles"),
    ("Gemma-3-12B", 89, "bfloat16"),
    ("Gemma-3-27B", 90, "bfloat16", "rows"),
    ("Qwen3-30B-A3B", 89, "bfloat16", "tiles"),
    ("Qwen3-30B-A3B", 90, "bfloat16", "tiles"),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    @cache
    def kernels(*case):
        command = [sys.executable, "-m", "tests.engine.gpu.compile_kernels", *map(str, case)]
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))

    return kernels


@each_case
def test_each_kernel_fits_in_shared_memory_and_registers(case, compiled):
    for kernel in compiled(*case):
        assert kernel["shared"] <= SHARED_MEMORY[case[1]], kernel
        # Without Hopper's products, a prompt's attention is a few registers short.
        assert kernel["stack"] <= (0 if case[1] == 90 else 32), kernel
        assert kernel["wide_loads"] or kernel["name"] == "_list_pairs", kernel


@each_case
def test_serving_launches_no_kernel_that_the_start_up_checks_did_not(case, compiled):
    assert not [kernel for kernel in compiled(*case) if not kernel["checked"]]


@each_case
def test_keys_values_and_weights_are_fetched_while_earlier_ones_are_multiplied(case, compiled):
    products = [kernel for kernel in compiled(*case) if kernel["name"] in PRODUCTS]
    for kernel in products:
        # Keys and values, or weights and rows.
        assert [buffers >= 2 for _, buffers in kernel["prefetched"]] == [True, True], kernel
        assert kernel["in_flight"] >= 2, kernel
    decode_and_prefill = sorted(kernel["products"] for kernel in products if kernel["name"] == "_attend")
    assert decode_and_prefill == [["mma"], ["wgmma" if case[1] == 90 else "mma"]]


def test_float32_fits_on_hopper_with_the_widest_heads(compiled):
    for kernel in compiled("Gemma-3-1B", 90, "float32"):
        assert kernel["shared"] <= SHARED_MEMORY[90], kernel
        assert kernel["checked"], kernel

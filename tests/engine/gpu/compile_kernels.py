"""`python -m tests.engine.gpu.compile_kernels MODEL`: compile for sm_90 all that the model's steps launch.

It is a process of its own because a kernel is defined either for the interpreter or for the compiler. The launches
are the back end's own, on tensors without data, so Triton specialises them as it would on a GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backend import Chunk
from engine.gpu.attention import tile_rows
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.model import DeviceModel
from engine.gpu.staging import Staging
from tests.engine.gpu.shapes import REAL


def main(model):
    target, compiled, run = GPUTarget("cuda", 90, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    def read(weight):
        return torch.empty(weight.shape, device="meta")

    triton.JITFunction.run = compile_only
    weights, staging = DeviceModel(model, read, "meta", torch.bfloat16), Staging(1 << 20, "meta")
    weights.allocate(512)
    for counts in ([1], [1] * 16, [3] * 85, [2048], [1, 17, 333]):
        chunks = [Chunk([0] * count, 5, range(200), 1) for count in counts]
        weights.run(StepTensors(**staging.send([lay_out(chunks, tile_rows(model.layers[0].attention))])[0]))
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    main(REAL[sys.argv[1]])

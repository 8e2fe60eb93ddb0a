"""`python -m tests.engine.gpu.compile_kernels MODEL CAPABILITY DTYPE [SCALES]`: compile all that a model launches.

It is a process of its own because a kernel is defined either for the interpreter or for the compiler. The launches
are the back end's own, on tensors without data, so Triton specialises them as it would on a GPU.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backend import Chunk
from engine.gpu import checks, fp8
from engine.gpu.attention import tile_rows
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.loader import ALL_WIDENED, Loader, find_fp8
from engine.gpu.model import DeviceModel
from engine.gpu.staging import Staging
from engine.weights.fp8 import Fp8Tensor
from tests.engine.gpu.shapes import REAL


class Empty(checks.Random):
    def __init__(self, device, dtype):
        self.device, self.dtype, self._generator = device, dtype, None


def main(name, capability, dtype, scales=None):
    model, dtype = REAL[name], getattr(torch, dtype)
    target, compiled, run = GPUTarget("cuda", int(capability), 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    def read(weight):
        return torch.empty(weight.shape, device="meta")

    triton.JITFunction.run = compile_only
    checks.require_close = fp8.copy_rows = lambda *_: None
    checks.Random = Empty
    narrow = find_fp8(model, in_fp8(model, scales)) if scales else ALL_WIDENED
    checks.check_kernels(model, "meta", dtype)
    checks.check_fp8(model, Loader(read, "meta", dtype, narrow), Loader(read, "meta", dtype))
    checked = set(compiled)

    weights = DeviceModel(replace(model, context=4096), read, "meta", dtype, narrow=narrow)
    weights.allocate(512)
    staging = Staging(1 << 20, "cpu")
    for counts in ([1], [1] * 16, [1] * 48, [3] * 85, [2048], [1, 17, 333]):
        chunks = [Chunk([0] * count, 5, range(200), 1) for count in counts]
        weights.run(StepTensors(**staging.send([lay_out(chunks, tile_rows(model.attentions[0]))])[0]))
    print(json.dumps([describe(kernel) | {"checked": key in checked} for key, kernel in compiled.items()]))


def in_fp8(model, scales):
    tensors = {weight.name: None for weight in model.weights()}
    for weight in (projection.weight for layer in model.layers for projection in layer.projections):
        rows, columns = weight.shape
        tile = {"tiles": (128, 128), "rows": (1, columns), "tensor": (rows, columns)}[scales]
        ones = np.ones(math.ceil(rows / tile[0]) * math.ceil(columns / tile[1]), np.float32)
        tensors[weight.name] = Fp8Tensor(weight.shape, None, SimpleNamespace(floats=ones.view), tile)
    return tensors


def prefetched(ttgir):
    """For each 2-D tile that a loop copies to shared memory without waiting: its type, and how many buffers it has."""
    copies = re.findall(r"(%[\w.]+) = ttg.memdesc_index (%[\w.]+)\[.* : !ttg.memdesc<(\d+)x\d+x\d+x(\w+)", ttgir)
    in_loop = ttgir[ttgir.find("scf.for") :]
    targets = set(re.findall(r"async_copy_global_to_local %[\w.]+, (%[\w.]+)", in_loop))
    return sorted({ring: (kind, int(count)) for view, ring, count, kind in copies if view in targets}.values())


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
        "prefetched": prefetched(kernel.asm["ttgir"]),
        # The most groups of copies that any wait leaves in flight.
        "in_flight": max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel.asm["ptx"])), default=0),
        "wide_loads": bool(re.search(r"ld\.global\.v4|cp\.async\.cg", kernel.asm["ptx"])),
    }


if __name__ == "__main__":
    main(*sys.argv[1:])

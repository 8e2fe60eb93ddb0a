"""`python -m tests.engine.gpu.compile_sampling VOCABULARY`: as `compile_kernels`, for the sampler's kernels."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.choosing import SamplingTask
from engine.gpu.sampling import DeviceSampler, settings_to_check
from engine.interface import Constraint, Scoring
from tests.engine.gpu.compile_kernels import describe


def main(vocabulary):
    target, compiled, run = GPUTarget("cuda", 90, 32), {}, triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    sampler = DeviceSampler(vocabulary, 4, "cpu")
    for count, settings in enumerate(settings_to_check(0), 1):
        constraints = (Constraint(b"\xff" if count % 2 else None),)
        tasks = [SamplingTask(1, (), [1], 0, constraints, 1, settings, Scoring()) for _ in range(count)]
        sampler.launch(torch.zeros(count, vocabulary, dtype=torch.bfloat16), tasks)
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))

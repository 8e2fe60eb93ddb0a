"""Checks the Triton kernels on this device, and then loads a model on them.

The checks are collectives, so every rank makes them in the same order: whether the kernels work, whether FP8 works, and
whether the weights fit.
"""

from __future__ import annotations

from functools import partial

import torch

from engine import machine
from engine.backend import CannotServe, Report, gigabytes
from engine.gpu.backend import TritonBackend, free_on
from engine.gpu.checks import check_fp8, check_kernels
from engine.gpu.fallback import failure, fp8_news, require_fp8
from engine.gpu.loader import ALL_WIDENED, Fp8Weights, Loader, Read, device_bytes, find_fp8
from engine.gpu.model import DeviceModel
from engine.gpu.reading import read_stored
from engine.gpu.support import FailedCheck
from engine.models.spec import ModelSpec
from engine.ranks import ALONE, Ranks
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import Tensors


def open_backend(
    spec: ModelSpec,
    tensors: Tensors,
    device: str,
    step_tokens: int,
    max_running: int,
    report: Report,
    dtype: torch.dtype = torch.bfloat16,
    ranks: Ranks = ALONE,
) -> TritonBackend:
    """`device` must be torch's current device.

    Raises `FailedCheck` on every rank if the kernels fail on any, and `CannotServe` if the weights do not fit or the
    model cannot use `dtype`.
    """
    if dtype == torch.float16 and any(layer.output_norms for layer in spec.layers):
        raise CannotServe("--dtype is float16, which Gemma 3's activations overflow: use bfloat16 or float32")
    report("checking the Triton kernels (a first start also compiles them)")
    if cause := failure(partial(check_kernels, spec, device, dtype), ranks):
        raise FailedCheck(f"the Triton kernels failed their check ({cause})")

    read = partial(read_stored, tensors, device=device, dtype=dtype)
    narrow = find_fp8(spec, tensors)
    if cause := failure(partial(_try_fp8, spec, read, device, dtype, narrow), ranks):
        narrow = ALL_WIDENED
    size = device_bytes(spec, dtype, narrow)
    _report_forms(spec, tensors, narrow, cause, dtype, size, report)

    free = free_on(device)
    if not ranks.all_agree(size <= free):
        way_out = "use a smaller model"
        machine.require_memory("the weights need", size, free, way_out)
        raise CannotServe(f"too little memory for the weights on another rank: {way_out}")
    report(f"loading weights for the Triton kernels, on {device}")
    return TritonBackend(DeviceModel(spec, read, device, dtype, ranks, narrow), step_tokens, max_running, report)


def _try_fp8(spec: ModelSpec, read: Read, device: str, dtype: torch.dtype, narrow: Fp8Weights) -> None:
    if narrow.tensors:
        require_fp8(device)
        check_fp8(spec, Loader(read, device, dtype, narrow), Loader(read, device, dtype))


def _report_forms(
    spec: ModelSpec,
    tensors: Tensors,
    narrow: Fp8Weights,
    cause: str | None,
    dtype: torch.dtype,
    size: int,
    report: Report,
) -> None:
    sources = {weight: tensors[weight.name] for weight in spec.weights()}
    if any(source.in_blocks for source in sources.values()):
        packed = gigabytes(sum(source.nbytes for source in sources.values()))
        sizes = f"from {packed} to {gigabytes(size)}"
        report(f"warning: on a GPU quantized weights are widened to {8 * dtype.itemsize} bits, {sizes}")
    if stored := sum(isinstance(source, Fp8Tensor) for source in sources.values()):
        report(fp8_news(stored, stored - len(narrow.tensors), cause, dtype, size))

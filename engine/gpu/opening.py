"""From a spec and its tensors to a Triton back end whose kernels have passed their check."""

from __future__ import annotations

from functools import partial

import torch

from engine import machine
from engine.backend import Report, gigabytes
from engine.gpu.backend import TritonBackend, first_line, free_on
from engine.gpu.checks import check_kernels
from engine.gpu.model import DeviceModel, read_stored
from engine.gpu.support import FailedCheck
from engine.models.spec import ModelSpec
from engine.ranks import ALONE, Ranks
from engine.weights import stored as weights


def open_backend(
    spec: ModelSpec,
    tensors: weights.Tensors,
    device: str,
    step_tokens: int,
    max_running: int,
    report: Report,
    dtype: torch.dtype = torch.bfloat16,
    ranks: Ranks = ALONE,
) -> TritonBackend:
    """Raises `FailedCheck` if the kernels do not work on this device."""
    report("checking the Triton kernels (a first start also compiles them)")
    try:
        check_kernels(spec, device, dtype)
    except Exception as error:
        raise FailedCheck(f"the Triton kernels failed their check ({first_line(error)})") from error
    size = 2 * sum(stored.count for stored in tensors.values())
    if any(stored.in_blocks for stored in tensors.values()):
        packed = gigabytes(sum(stored.nbytes for stored in tensors.values()))
        report(f"warning: on a GPU quantized weights are widened to 16 bits, from {packed} to {gigabytes(size)}")
    machine.require_memory("the weights need", size, free_on(device), "use a smaller model")
    report(f"loading weights for the Triton kernels, on {device}")
    model = DeviceModel(spec, partial(read_stored, tensors), device, dtype, ranks)
    return TritonBackend(model, step_tokens, max_running, report)

"""Copies a checkpoint's tensors to the device. The host holds one slab of rows at a time, however large a tensor is."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from engine.models.spec import Rope, Weight
from engine.weights.stored import Tensors, TensorSource

# The elements in one slab.
SLAB = 1 << 22


def read_stored(tensors: Tensors, weight: Weight, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
    """Read a matrix in `dtype`, or a vector in float32, because a norm's weights must not be rounded."""
    source = tensors[weight.name]
    out = torch.empty(source.shape, dtype=dtype if len(source.shape) > 1 else torch.float32, device=device)
    copy_rows(source, out)
    return out


def copy_rows(source: TensorSource, out: Tensor) -> None:
    each = max(1, SLAB * len(out) // out.numel())
    for first in range(0, len(out), each):
        end = min(first + each, len(out))
        values = source.floats(first, end) if source.in_blocks else source.read(first, end)
        slab = torch.from_numpy(np.require(values, requirements=("C", "W")))
        # Moved before it is converted, or torch would convert it on the host.
        out[first:end] = (slab.view(torch.bfloat16) if source.dtype == "BF16" else slab).to(out.device)


def make_rotations(rope: Rope, positions: int, device: str) -> Tensor:
    out = torch.empty(positions, 2, len(rope.frequencies), dtype=torch.float32, device=device)
    each = max(1, SLAB // out[0].numel())
    for first in range(0, positions, each):
        end = min(first + each, positions)
        out[first:end] = torch.from_numpy(rope.rotations(np.arange(first, end, dtype=np.float32)))
    return out

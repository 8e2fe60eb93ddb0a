"""Asynchronous copies to the device and back, through pinned memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]

# Triton compiles a kernel again for a pointer that is less aligned than this.
ALIGNMENT = 16
_DTYPES = {np.uint8: torch.uint8, np.int32: torch.int32, np.int64: torch.int64, np.float32: torch.float32}
_DTYPES[np.float64] = torch.float64


class Staging:
    """Packs arrays end to end into one buffer, so an array's address depends only on the sizes of those before it."""

    def __init__(self, capacity: int, device: str) -> None:
        self._device = torch.empty(capacity, dtype=torch.uint8, device=device)

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is in the fixed buffer. A step that is too large for that buffer gets a temporary one."""
        return tensor.untyped_storage().data_ptr() == self._device.data_ptr()

    def send(self, parcels: Sequence[Arrays]) -> list[Tensors]:
        """Upload the arrays in one copy.

        The next call overwrites them, but only after the work queued so far has run.
        """
        size = sum(_room(array) for parcel in parcels for array in parcel.values())
        device = self._device[:size] if size <= len(self._device) else self._device.new_empty(size)
        # torch caches pinned memory, and does not reuse a buffer until the copies that read it have ended.
        host = torch.empty(size, dtype=torch.uint8, pin_memory=device.is_cuda)
        packed, start = host.numpy(), 0
        sent: list[Tensors] = [{} for _ in parcels]
        for parcel, tensors in zip(parcels, sent, strict=True):
            for name, array in parcel.items():
                end = start + array.nbytes
                packed[start:end] = array.ravel().view(np.uint8)
                tensors[name] = device[start:end].view(_DTYPES[array.dtype.type]).view(array.shape)
                start += _room(array)
        device.copy_(host, non_blocking=True)
        return sent


class Download:
    """An asynchronous copy of a vector to the host, queued behind the work that computes it."""

    def __init__(self, values: Tensor) -> None:
        self._host = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
        self._host.copy_(values, non_blocking=True)
        self._copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def is_done(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> NDArray[np.float64]:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.numpy()


def _room(array: NDArray[Any]) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT

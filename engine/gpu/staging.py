"""A step's one transfer to the device."""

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
        self._host = torch.empty(capacity, dtype=torch.uint8, pin_memory=device != "cpu")
        self._device = torch.empty(capacity, dtype=torch.uint8, device=device)

    def holds(self, tensor: Tensor) -> bool:
        """False for a step too large for the buffer, which gets one of its own."""
        return tensor.untyped_storage().data_ptr() == self._device.data_ptr()

    def send(self, parcels: Sequence[Arrays]) -> list[Tensors]:
        """The same arrays on the device. The next call overwrites them."""
        size = sum(_room(array) for parcel in parcels for array in parcel.values())
        host, device = self._host[:size], self._device[:size]
        if size > len(host):
            host, device = torch.empty(size, dtype=torch.uint8), device.new_empty(size)
        packed, start = host.numpy(), 0
        sent: list[Tensors] = [{} for _ in parcels]
        for parcel, tensors in zip(parcels, sent, strict=True):
            for name, array in parcel.items():
                end = start + array.nbytes
                packed[start:end] = array.ravel().view(np.uint8)
                tensors[name] = device[start:end].view(_DTYPES[array.dtype.type]).view(array.shape)
                start += _room(array)
        # This waits, which costs little while the device is idle, and leaves the host's buffer free for the next step.
        device.copy_(host)
        return sent


def _room(array: NDArray[Any]) -> int:
    return -(-array.nbytes // ALIGNMENT) * ALIGNMENT

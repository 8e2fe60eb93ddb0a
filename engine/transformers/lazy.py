"""Lazy tensors that transformers loads onto the device a slice at a time, so that the host never holds the model."""

from __future__ import annotations

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.weights.stored import DTYPES, RAW_DTYPES, TensorSource

SLICE_WEIGHTS = 1 << 21
# What NumPy has no type for.
_VIEWS = {"BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}


@dataclass(frozen=True, slots=True)
class Hollow(TensorSource):
    """A placeholder for a weight that is kept in FP8 elsewhere. It has a shape, but takes no memory."""

    shape: tuple[int, ...]
    dtype: str = "F32"

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        return np.broadcast_to(np.float32(0), self.shape)[first:end]


class LazyTensor:
    """Imitates a safetensors slice, which transformers reads with `tensor[...].to(device, dtype)`.

    Without the accelerate package, transformers always asks for the CPU, so the constructor's `device` is used instead.
    """

    def __init__(self, source: TensorSource, device: str, readers: Executor) -> None:
        self._source, self._device, self._readers = source, device, readers

    def __getitem__(self, index: Any) -> LazyTensor | torch.Tensor:
        return self if index is ... else self.to()[index]

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        source = self._source
        if isinstance(source, Hollow):
            return torch.zeros((), dtype=dtype, device=self._device).expand(source.shape)
        if source.dtype not in DTYPES | RAW_DTYPES:
            raise ValueError(f"a tensor is stored as {source.dtype}")
        if source.count <= SLICE_WEIGHTS:
            return self._read(0, None).to(self._device, dtype)
        rows = max(1, SLICE_WEIGHTS * source.shape[0] // source.count)
        starts = range(0, source.shape[0], rows)
        whole = torch.empty(source.shape, dtype=dtype or self._read(0, 1).dtype, device=self._device)
        parts = self._readers.map(self._read, starts, [*starts[1:], source.shape[0]])
        for start, part in zip(starts, parts, strict=True):
            whole[start : start + rows] = part
        return whole

    def _read(self, first: int, end: int | None) -> torch.Tensor:
        tensor = torch.from_numpy(np.require(self._source.read(first, end), requirements=["C", "W"]))
        return tensor.view(_VIEWS.get(self._source.dtype, tensor.dtype))

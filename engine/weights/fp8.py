"""FP8 (E4M3) weights and their scales."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.weights.stored import TensorSource, narrow


def _e4m3() -> Floats:
    """A sign, four bits of exponent and three of fraction. There is no infinity, and all ones is NaN."""
    exponents, fractions = np.divmod(np.arange(127), 8)
    sizes = np.append(np.where(exponents, (8 + fractions) * 2.0 ** (exponents - 10), fractions * 2.0**-9), np.nan)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


VALUES = _e4m3()


@dataclass(frozen=True, slots=True)
class Fp8Tensor(TensorSource):
    """An FP8 matrix, which `read` dequantizes to `dtype`. A back end with FP8 kernels uses `codes` and `scales`."""

    shape: tuple[int, ...]
    # Reads as one uint8 for each weight.
    codes: TensorSource
    # One factor for each tile of `tile` (rows, columns) weights, in row-major order. The last tiles may be partial.
    # A tile may be a whole row, or the whole matrix.
    scales: TensorSource
    tile: tuple[int, int]
    dtype: str = "F32"

    def scale_grid(self) -> Floats:
        """[tile of rows][tile of columns]"""
        return self.scales.floats().reshape(
            [-(-size // side) for size, side in zip(self.shape, self.tile, strict=True)]
        )

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        codes = self.codes.read(first, end)
        by_row = self.scale_grid()[np.arange(first, first + len(codes)) // self.tile[0]]
        values: Floats = VALUES[codes] * by_row.repeat(self.tile[1], axis=1)[:, : self.shape[1]]
        return narrow(values, self.dtype)

"""`TensorSource`, the lazy tensor that all loaders read, and its implementation for a tensor in a file.

Tensors are read in their stored type. NumPy has no bfloat16, so that type is held as uint16.
"""

from __future__ import annotations

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats

DTYPES: dict[str, type[np.generic]] = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
# The other types that `read` can return. They are not weights until a quantization method decodes them.
RAW_DTYPES: dict[str, type[np.generic]] = {
    "F8_E4M3": np.uint8,
    "F8_E8M0": np.uint8,
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I8": np.int8,
    "I16": np.int16,
    "I32": np.int32,
    "I64": np.int64,
    "F64": np.float64,
}
BLOCK_TYPES = frozenset(kind.name for kind, (weights, _) in gguf.GGML_QUANT_SIZES.items() if weights > 1)


class TensorSource(ABC):
    """A tensor that is read some rows at a time: from a file, or worked out from others, such as a merge or a slice."""

    __slots__ = ()

    # As safetensors or GGUF names it, such as "BF16" or "Q4_K".
    dtype: str
    # In weights, whatever the type.
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def in_blocks(self) -> bool:
        """Whether this is one of GGUF's quantized types, in which a block of weights shares its scales."""
        return self.dtype in BLOCK_TYPES

    @property
    def nbytes(self) -> int:
        """The size of the whole tensor, as `read` returns it."""
        if not self.in_blocks:
            return self.count * np.dtype((DTYPES | RAW_DTYPES)[self.dtype]).itemsize
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.dtype]]
        return self.count // weights * size

    @abstractmethod
    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        """The rows from `first` up to `end`, or all of them. A row of a quantized type is the bytes of its blocks."""

    def floats(self, first: int = 0, end: int | None = None) -> Floats:
        """The same rows as float32."""
        data = self.read(first, end)
        if not self.in_blocks:
            return widen(data)
        return gguf.dequantize(data, gguf.GGMLQuantizationType[self.dtype]).reshape(len(data), *self.shape[1:])


Tensors = Mapping[str, TensorSource]


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorSource):
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int
    # If not 0, each head of so many rows is stored with its two halves interleaved. Reading undoes that.
    interleaved_head: int = 0

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        rows, head = self.shape[0] if self.shape else 1, self.interleaved_head or 1
        end = rows if end is None else min(end, rows)
        low, high, row_bytes = first // head * head, -(-end // head) * head, self.size // max(rows, 1)
        data = np.fromfile(self.file, np.uint8, (high - low) * row_bytes, offset=self.offset + low * row_bytes)
        if self.interleaved_head:
            data = data.reshape(-1, head // 2, 2, row_bytes).swapaxes(1, 2)
        data = data.reshape(high - low, row_bytes)[first - low : end - low]
        if self.in_blocks:
            return data
        return data.view((DTYPES | RAW_DTYPES)[self.dtype]).reshape(
            (end - first, *self.shape[1:]) if self.shape else ()
        )

    def columns(self, first: int, end: int) -> NDArray[Any]:
        """Those columns of an unquantized matrix, transposed into rows."""
        mapped = np.memmap(self.file, (DTYPES | RAW_DTYPES)[self.dtype], "r", self.offset, self.shape)
        return np.array(np.array(mapped[:, first:end]).T, order="C")


def narrow(values: Floats, dtype: str) -> NDArray[Any]:
    """Convert float32 to one of `DTYPES`, rounding to nearest with ties to even."""
    if dtype != "BF16":
        return values.astype(DTYPES[dtype], copy=False)
    bits = values.view(np.uint32)
    rounded = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    # Rounding may carry a NaN's fraction into its sign.
    rounded[np.isnan(values)] = 0x7FC0
    return rounded


def widen(values: NDArray[Any]) -> Floats:
    """Convert to float32. uint16 is taken to hold bfloat16."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def digest(tensors: dict[str, StoredTensor]) -> bytes:
    """A hash of the weights, however they are split into files. Resume tokens store it, so it must never change.

    A small model is hashed whole. For a large one, 16 samples of each tensor are enough, since training changes them
    all.
    """
    small = sum(stored.size for stored in tensors.values()) <= 1 << 27
    hashed = hashlib.sha256()
    for name, stored in sorted(tensors.items()):
        hashed.update(f"{name} {stored.dtype} {stored.shape}".encode())
        starts = [0] if small else [stored.size * part // 16 for part in range(16)]
        with stored.file.open("rb", buffering=0) as stream:
            for start in starts:
                stream.seek(stored.offset + start)
                hashed.update(stream.read(stored.size if small else min(1024, stored.size - start)))
    return hashed.digest()

"""A tensor in a file, read in its stored type. NumPy has no bfloat16, so that arrives as uint16."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats

DTYPES: dict[str, type[np.generic]] = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def read(self) -> NDArray[Any]:
        return np.fromfile(self.file, DTYPES[self.dtype], self.count, offset=self.offset).reshape(self.shape)


def widen(values: NDArray[Any]) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def digest(tensors: dict[str, StoredTensor]) -> bytes:
    """Tells one set of weights from another, however they are split into files. Resume tokens store it.

    A small model is read whole. Of a large one it takes 16 stretches of each tensor, since training changes them all.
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

"""Read tensors from a folder of safetensors files, one at a time, in their stored type.

The safetensors package cannot give NumPy a bfloat16 tensor, and asking torch would cost seconds and hundreds of
megabytes. Here bfloat16 arrives as uint16.
"""

from __future__ import annotations

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.backend import CannotServe, Floats

DTYPES: dict[str, type[np.generic]] = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
INDEX = "model.safetensors.index.json"
# The format's own limit.
MOST_HEADER_BYTES = 100_000_000


@dataclass(frozen=True, slots=True)
class Stored:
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


def list_tensors(folder: Path) -> dict[str, Stored]:
    files = {folder / "model.safetensors"}
    if not (folder / "model.safetensors").exists() and (folder / INDEX).exists():
        try:
            files = {folder / name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CannotServe(f"{folder / INDEX} is damaged: download the model again") from None
    return {name: stored for file in sorted(files) for name, stored in _read_header(file).items()}


def widen(values: NDArray[Any]) -> Floats:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)


def _read_header(file: Path) -> dict[str, Stored]:
    if not file.is_file():
        raise CannotServe(f"{file} is missing: only safetensors weights are loaded")
    size = file.stat().st_size
    try:
        with file.open("rb") as stream:
            if (opening := stream.read(8)) == b"version ":
                raise CannotServe(f"{file} is a Git LFS pointer, not the weights: run git lfs pull")
            length = int.from_bytes(opening, "little")
            header = json.loads(stream.read(length) if length < min(size, MOST_HEADER_BYTES) else b"")
        header.pop("__metadata__", None)
        tensors = {
            name: Stored(file, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
            for name, entry in header.items()
            for start, end in [entry["data_offsets"]]
        }
        if not all(_is_whole(stored, 8 + length, size) for stored in tensors.values()):
            raise ValueError("a tensor is out of place")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CannotServe(f"{file} is not a whole safetensors file: download it again") from None
    return tensors


def _is_whole(stored: Stored, first: int, end: int) -> bool:
    if stored.dtype in DTYPES and stored.size != stored.count * np.dtype(DTYPES[stored.dtype]).itemsize:
        return False
    return first <= stored.offset <= stored.offset + stored.size <= end


def digest(tensors: dict[str, Stored]) -> bytes:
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

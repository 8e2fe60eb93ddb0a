"""Find the tensors in a folder of safetensors files.

The safetensors package cannot give NumPy a bfloat16 tensor, and asking torch would cost seconds and hundreds of
megabytes, so the headers are read here.
"""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from engine.backend import CannotServe
from engine.weights.stored import DTYPES, StoredTensor

INDEX = "model.safetensors.index.json"
# The format's own limit.
MOST_HEADER_BYTES = 100_000_000


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """By name. Only headers are read. Raises `CannotServe` if a file is missing or damaged."""
    files = {folder / "model.safetensors"}
    if not (folder / "model.safetensors").exists() and (folder / INDEX).exists():
        try:
            files = {folder / name for name in json.loads((folder / INDEX).read_bytes())["weight_map"].values()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CannotServe(f"{folder / INDEX} is damaged: download the model again") from None
        if missing := sorted(file for file in files if not file.is_file()):
            raise CannotServe(f"{missing[0]} is missing, though {INDEX} lists it: download the model again")
    elif not (folder / "model.safetensors").exists() and any(folder.glob("*-of-*.safetensors")):
        raise CannotServe(f"{folder / INDEX} is missing, and the shards need it: download the model again")
    return {name: stored for file in sorted(files) for name, stored in read_header(file).items()}


def read_header(file: Path) -> dict[str, StoredTensor]:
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
            name: StoredTensor(file, entry["dtype"], tuple(entry["shape"]), 8 + length + start, end - start)
            for name, entry in header.items()
            for start, end in [entry["data_offsets"]]
        }
        if not all(_is_whole(stored, 8 + length, size) for stored in tensors.values()):
            raise ValueError("a tensor is out of place")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CannotServe(f"{file} is not a whole safetensors file: download it again") from None
    return tensors


def _is_whole(stored: StoredTensor, first: int, end: int) -> bool:
    if stored.dtype in DTYPES and stored.size != stored.count * np.dtype(DTYPES[stored.dtype]).itemsize:
        return False
    return first <= stored.offset <= stored.offset + stored.size <= end

"""Reads a GGUF model's shards, one or several, as one header. The first has the metadata, and may have no tensor."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from engine.backend import CannotServe
from engine.weights.gguf_header import Header, read_header
from engine.weights.stored import DTYPES, StoredTensor, digest

_SHARD = re.compile(r"(.*)-\d{5}-of-\d{5}(\.gguf)", re.IGNORECASE)


def read_shards(file: Path, with_tokenizer: bool = False) -> Header:
    """`file` is the whole model or any of its shards. Raises `CannotServe`."""
    given = read_header(file, with_tokenizer)
    # llama.cpp leaves a count of 0 in a file that it has merged.
    count, total = given.metadata.get("split.count", 0), given.metadata.get("split.tensors.count")
    if count in (0, 1):
        return given
    # Do not resolve symlinks: in Hugging Face's cache, the target's name is a hash.
    if not (name := _SHARD.fullmatch(file.name)) or type(count) is not int:
        raise CannotServe(f"{file} is one of several shards: name them all like MODEL-00001-of-00003.gguf")
    way_out = "download all the shards again"
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for index in range(count):
        path = file.with_name(f"{name[1]}-{index + 1:05}-of-{count:05}{name[2]}")
        if not path.is_file():
            raise CannotServe(f"{path} is missing: the model needs all its {count} shards in one folder")
        shard = given if path == file else read_header(path, with_tokenizer)
        place = [shard.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if place != [index, count, total] or tensors.keys() & shard.tensors.keys():
            raise CannotServe(f"{path} is not shard {index + 1} of the same model as the others: {way_out}")
        metadata = metadata or shard.metadata
        tensors |= shard.tensors
    if len(tensors) != total:
        raise CannotServe(f"the shards of {file} hold {len(tensors)} tensors, but should hold {total}: {way_out}")
    return Header(metadata, tensors)


def is_readable(stored: StoredTensor) -> bool:
    """Whether `floats` can read it. The gguf package has more types than it can dequantize, and no list of them."""
    if not stored.in_blocks or len(stored.shape) != 2:
        return stored.dtype in DTYPES
    return _can_dequantize(stored.dtype)


@cache
def _can_dequantize(dtype: str) -> bool:
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def digest_shards(tensors: dict[str, StoredTensor]) -> bytes:
    """`digest` for a GGUF model.

    It hashes each type's number, which is stable, and not the gguf package's name for it.
    """
    numbered = {
        name: replace(stored, dtype=str(gguf.GGMLQuantizationType[stored.dtype].value))
        for name, stored in tensors.items()
    }
    return digest(numbered)

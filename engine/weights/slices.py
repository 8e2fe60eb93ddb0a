"""Lazy slices of a tensor, for tensor parallelism. Reading a slice avoids reading the rest where it can."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import DTYPES, RAW_DTYPES, StoredTensor, TensorSource

# How many elements of a tensor are in memory at once while its columns are sliced.
SLAB = 1 << 22
# Below this size, one read for each piece of a row is slower than reading whole rows.
LEAST_READ_BYTES = 1024

Spans = Sequence[range]


def cut(source: TensorSource, axis: int, spans: Spans) -> TensorSource:
    """A lazy tensor of those ranges of one axis, concatenated in order."""
    shape = (*source.shape[:axis], sum(map(len, spans)), *source.shape[axis + 1 :])
    if isinstance(source, Fp8Tensor):
        return _cut_fp8(source, axis, spans, shape)
    if source.in_blocks and axis == len(shape) - 1:
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[source.dtype]]
        if any(span.start % weights or span.stop % weights for span in spans):
            return _Columns("F32", shape, source, axis, spans)
        spans = [range(span.start // weights * size, span.stop // weights * size) for span in spans]
    return _Columns(source.dtype, shape, source, axis, spans) if axis else _Rows(source.dtype, shape, source, spans)


def zeros_like(source: TensorSource) -> TensorSource:
    return _Held("F32", source.shape, np.zeros(source.shape, np.float32))


def _cut_fp8(source: Fp8Tensor, axis: int, spans: Spans, shape: tuple[int, ...]) -> Fp8Tensor:
    """Slice an FP8 matrix. If a cut falls inside a scale tile, the tiles are made smaller and repeat its scale."""
    old = source.tile[axis]
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    side = shape[axis] if old >= source.shape[axis] else math.gcd(old, *edges)
    places = np.concatenate([np.array(span) for span in spans])
    grid = source.scale_grid().take(places[::side] // old, axis)
    tile = (source.tile[0], side) if axis else (side, source.tile[1])
    codes, scales = cut(source.codes, axis, spans), _Held("F32", grid.shape, grid)
    return replace(source, shape=shape, codes=codes, scales=scales, tile=tile)


@dataclass(frozen=True, slots=True, eq=False)
class _Held(TensorSource):
    dtype: str
    shape: tuple[int, ...]
    values: NDArray[Any]

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        return self.values[first:end].copy()


@dataclass(frozen=True, slots=True, eq=False)
class _Rows(TensorSource):
    dtype: str
    shape: tuple[int, ...]
    source: TensorSource
    spans: Spans

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        end, parts = self.shape[0] if end is None else end, []
        for span in self.spans:
            if rows := span[max(first, 0) : max(end, 0)]:
                parts.append(self.source.read(rows.start, rows.stop))
            first, end = first - len(span), end - len(span)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True, slots=True, eq=False)
class _Columns(TensorSource):
    dtype: str
    shape: tuple[int, ...]
    source: TensorSource
    axis: int
    # In bytes if the type is in blocks.
    spans: Spans

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        source, end = self.source, self.shape[0] if end is None else min(end, self.shape[0])
        if type(source) is StoredTensor and not (source.in_blocks or source.interleaved_head):
            unit = source.size // math.prod(source.shape[: self.axis + 1])
            if unit * min(map(len, self.spans)) >= LEAST_READ_BYTES:
                return self._from_file(source, unit, first, end)
        read = source.read if self.dtype == source.dtype else source.floats
        each, kept = max(1, SLAB * source.shape[0] // source.count), np.concatenate([np.array(s) for s in self.spans])
        return np.concatenate([read(at, min(at + each, end)).take(kept, self.axis) for at in range(first, end, each)])

    def _from_file(self, source: StoredTensor, unit: int, first: int, end: int) -> NDArray[Any]:
        """`unit` is the bytes of one step along the axis."""
        lines, stride = math.prod(source.shape[1 : self.axis]), unit * source.shape[self.axis]
        data = bytearray()
        with source.file.open("rb", buffering=0) as file:
            for start in range(source.offset + first * lines * stride, source.offset + end * lines * stride, stride):
                for span in self.spans:
                    data += os.pread(file.fileno(), unit * len(span), start + unit * span.start)
        return np.frombuffer(data, (DTYPES | RAW_DTYPES)[self.dtype]).reshape(end - first, *self.shape[1:])

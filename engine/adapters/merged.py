"""Tensors that apply an adapter's changes lazily, as their rows are read.

They are float32, because a LoRA's update is often smaller than a 16-bit weight's rounding step.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from engine.backend import Floats
from engine.weights.stored import TensorSource

_SLICE_WEIGHTS = 1 << 21


def slices(source: TensorSource) -> Iterator[Floats]:
    """All of a matrix, a few megabytes at a time."""
    step = max(1, _SLICE_WEIGHTS // source.shape[1])
    return (source.floats(first, min(first + step, source.shape[0])) for first in range(0, source.shape[0], step))


class _Changed(TensorSource):
    dtype = "F32"

    def __init__(self, base: TensorSource) -> None:
        self._base, self.shape = base, base.shape

    def read(self, first: int = 0, end: int | None = None) -> Floats:
        return self._rows(first, self.shape[0] if end is None else min(end, self.shape[0]))

    def _rows(self, first: int, end: int) -> Floats:
        raise NotImplementedError


class LowRank(_Changed):
    """base + left @ right. In three dimensions, the first axis is the expert."""

    def __init__(self, base: TensorSource, left: Floats, right: Floats) -> None:
        super().__init__(base)
        self._left, self._right = left, right

    def _rows(self, first: int, end: int) -> Floats:
        rows: Floats = self._left[first:end] @ (self._right[first:end] if len(self.shape) == 3 else self._right)
        rows += self._base.floats(first, end)
        return rows


class Shifted(_Changed):
    def __init__(self, base: TensorSource, shift: Floats) -> None:
        super().__init__(base)
        self._shift = shift

    def _rows(self, first: int, end: int) -> Floats:
        return self._base.floats(first, end) + self._shift[first:end]


class Rescaled(_Changed):
    """DoRA: each output's weight vector is rescaled to its trained magnitude."""

    def __init__(self, base: TensorSource, lengths: Floats, by_column: bool) -> None:
        super().__init__(base)
        self._lengths, self._by_column = lengths, by_column
        self._column_norms: Floats | None = None
        self._lock = threading.Lock()

    def _rows(self, first: int, end: int) -> Floats:
        rows = self._base.floats(first, end)
        if not self._by_column:
            return rows * _ratio(self._lengths[first:end], np.linalg.norm(rows, axis=1))[:, None]
        with self._lock:
            if self._column_norms is None:
                squares = [np.square(part).sum(axis=0, dtype=np.float64) for part in slices(self._base)]
                self._column_norms = np.sqrt(np.sum(squares, axis=0)).astype(np.float32)
        return rows * _ratio(self._lengths, self._column_norms)


def _ratio(lengths: Floats, norms: Floats) -> Floats:
    return (lengths / np.where(norms > 0, norms, 1)).astype(np.float32, copy=False)


class WithRows(_Changed):
    """An embedding or head with some tokens' rows replaced. Tokens past the end of `base` extend it."""

    def __init__(self, base: TensorSource, tokens: Sequence[int], rows: Floats) -> None:
        super().__init__(base)
        self.shape = (max(base.shape[0], max(tokens) + 1), *base.shape[1:])
        self._tokens, self._new = np.array(tokens), rows

    def _rows(self, first: int, end: int) -> Floats:
        rows = np.zeros((end - first, *self.shape[1:]), np.float32)
        if first < (kept := min(end, self._base.shape[0])):
            rows[: kept - first] = self._base.floats(first, kept)
        within = (first <= self._tokens) & (self._tokens < end)
        rows[self._tokens[within] - first] = self._new[within]
        return rows

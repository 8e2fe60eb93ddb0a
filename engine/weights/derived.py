"""Lazy tensors that are computed from others as they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.weights.stored import TensorSource

# Takes (first, end), both within the tensor, and returns those rows.
Rows = Callable[[int, int], NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Derived(TensorSource):
    dtype: str
    shape: tuple[int, ...]
    rows: Rows

    def read(self, first: int = 0, end: int | None = None) -> NDArray[Any]:
        return np.ascontiguousarray(self.rows(first, self.shape[0] if end is None else min(end, self.shape[0])))


def one_of(stack: TensorSource, index: int, rows: range, transposed: bool) -> Derived:
    """Some rows of one matrix of a stack, or of its transpose."""

    def read(first: int, end: int) -> NDArray[Any]:
        matrix = stack.read(index, index + 1)[0]
        part: NDArray[Any] = (matrix.T if transposed else matrix)[rows.start + first : rows.start + end]
        return part

    return Derived(stack.dtype, (len(rows), stack.shape[1 if transposed else 2]), read)


def stack_transposed(groups: Sequence[Sequence[TensorSource]]) -> Derived:
    """Stack one matrix for each group: its members, transposed and side by side. All have one shape and type."""
    sample = groups[0][0]

    def read(first: int, end: int) -> NDArray[Any]:
        return np.stack([np.concatenate([each.read() for each in group]).T for group in groups[first:end]])

    return Derived(sample.dtype, (len(groups), sample.shape[1], len(groups[0]) * sample.shape[0]), read)


def lengthened(table: TensorSource, count: int) -> Derived:
    """The table, extended to `count` rows with copies of its first row."""

    def read(first: int, end: int) -> NDArray[Any]:
        own = table.read(min(first, table.shape[0]), end)
        return np.concatenate([own, table.read(0, 1).repeat(end - first - len(own), axis=0)])

    return Derived(table.dtype, (count, *table.shape[1:]), read)

"""Small operations on one row, which several kernels share."""

from __future__ import annotations

import numpy as np

from engine.cpu import vectors as v
from engine.cpu.compiler import inline_kernel, kernel
from engine.cpu.vectors import LANES, Pointer, Vector, at


@inline_kernel
def times_sigmoid(x: Vector, of: Vector) -> Vector:
    return v.divide(x, v.add(v.splat(1), v.exp(v.subtract(v.splat(0), of))))


@kernel
def dot(left: Pointer, right: Pointer, width: int) -> np.float32:
    """`width` is a whole number of vectors."""
    sums = v.splat(0)
    for i in range(0, width, LANES):
        sums = v.fma(v.load(at(left, i)), v.load(at(right, i)), sums)
    return np.float32(v.total(sums))


@kernel
def copy_padded(target: Pointer, width: int, source: Pointer, count: int) -> None:
    """Copy `count` floats, and fill the rest of `width` with zeros."""
    whole = count // LANES * LANES
    for i in range(0, whole, LANES):
        v.store(at(target, i), v.load(at(source, i)))
    for i in range(whole, width):
        target[i] = source[i] if i < count else 0


@kernel
def soften(scores: Pointer, span: int, first: int, last: int) -> np.float32:
    """An unnormalized softmax of scores first..last, in place. The other scores become 0. Returns the sum."""
    for i in range(first):
        scores[i] = -np.inf
    for i in range(last + 1, span):
        scores[i] = -np.inf
    peaks = v.splat(-np.inf)
    for i in range(0, span, LANES):
        peaks = v.maximum(peaks, v.load(at(scores, i)))
    peak, sums = v.splat(v.largest(peaks)), v.splat(0)
    for i in range(0, span, LANES):
        weights = v.exp(v.subtract(v.load(at(scores, i)), peak))
        v.store(at(scores, i), weights)
        sums = v.add(sums, weights)
    return np.float32(v.total(sums))

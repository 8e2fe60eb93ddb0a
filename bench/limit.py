"""The machine's limit: how fast it reads memory, how fast it multiplies, and what that allows a model."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np

from engine.cpu import vectors as v
from engine.machine import usable_cores
from engine.weights import list_tensors

ROUNDS = 2_000_000


@numba.njit(nogil=True)
def _read(data):
    even = odd = v.splat(0)
    for index in range(0, len(data), 32):
        v.prefetch(v.at(data, index + 512))
        v.prefetch(v.at(data, index + 528))
        even, odd = v.add(even, v.load(v.at(data, index))), v.add(odd, v.load(v.at(data, index + 16)))
    return v.total(v.add(even, odd))


@numba.njit(nogil=True)
def _multiply(value):
    """Six chains of 16 lanes: enough to keep AVX2's two units full."""
    x, a, b, c, d, e, f = v.splat(value), v.splat(1), v.splat(2), v.splat(3), v.splat(4), v.splat(5), v.splat(6)
    for _ in range(ROUNDS):
        a, b, c, d, e, f = (
            v.fma(a, x, x),
            v.fma(b, x, x),
            v.fma(c, x, x),
            v.fma(d, x, x),
            v.fma(e, x, x),
            v.fma(f, x, x),
        )
    return v.total(v.add(v.add(v.add(a, b), v.add(c, d)), v.add(e, f)))


def _best_seconds(function, arguments):
    times = []
    with ThreadPoolExecutor(len(arguments)) as pool:
        for _ in range(20):
            began = time.perf_counter()
            list(pool.map(function, arguments))
            times.append(time.perf_counter() - began)
    return min(times)


@dataclass
class Limit:
    bytes_a_second: float
    operations_a_second: float
    weights: int
    weight_bytes: int
    head: int

    def tokens_a_second(self, streams, prompt, output):
        """A step reads every weight once and multiplies by it once a row. Attention is taken to be free."""
        prefill = streams * prompt * 2 * (self.weights - self.head) / self.operations_a_second
        step = max(self.weight_bytes / self.bytes_a_second, streams * 2 * self.weights / self.operations_a_second)
        return streams * output / (prefill + (output - 1) * step)


def measure_limit(folder):
    cores, tensors = usable_cores(), list_tensors(folder)
    parts = [np.ones(1 << 26, np.float32) for _ in range(cores)]
    return Limit(
        bytes_a_second=sum(part.nbytes for part in parts) / _best_seconds(_read, parts),
        operations_a_second=cores * ROUNDS * 6 * 16 * 2 / _best_seconds(_multiply, [0.5] * cores),
        weights=sum(tensor.count for tensor in tensors.values()),
        weight_bytes=sum(tensor.size for tensor in tensors.values()),
        head=tensors["model.embed_tokens.weight"].count,
    )

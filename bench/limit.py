"""Measure the machine's memory bandwidth and peak float32 arithmetic rate, and print both as JSON."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from engine.cpu import vectors as v
from engine.cpu.host import TILE_ROWS
from engine.machine import usable_cores

ROUNDS = 2_000_000


@numba.njit(nogil=True)
def _read(data):
    even = odd = v.splat(0)
    for index in range(0, len(data), 32):
        v.prefetch(v.at(data, index + 512))
        v.prefetch(v.at(data, index + 528))
        even, odd = v.add(even, v.load(v.at(data, index))), v.add(odd, v.load(v.at(data, index + 16)))
    return v.total(v.add(even, odd))


@numba.njit(inline="always")
def _three(chains, x):
    return v.fma(chains[0], x, x), v.fma(chains[1], x, x), v.fma(chains[2], x, x)


@numba.njit(inline="always")
def _from(first):
    return v.splat(first), v.splat(first + 1), v.splat(first + 2)


@numba.njit(inline="always")
def _total(chains):
    return v.total(v.add(v.add(chains[0], chains[1]), chains[2]))


@numba.njit(nogil=True)
def _multiply(value):
    """As many independent chains of 16 lanes as a tile has, which keeps every unit full."""
    x, a, b, c, d = v.splat(value), _from(1), _from(4), _from(7), _from(10)
    for _ in range(ROUNDS):
        a, b = _three(a, x), _three(b, x)
        if TILE_ROWS == 12:
            c, d = _three(c, x), _three(d, x)
    return _total(a) + _total(b) + _total(c) + _total(d)


def _best_seconds(function, arguments):
    """The best time over three seconds of tries, since new threads may share a core at first."""
    times = []
    with ThreadPoolExecutor(len(arguments)) as pool:
        while sum(times) < 3:
            began = time.perf_counter()
            list(pool.map(function, arguments))
            times.append(time.perf_counter() - began)
    return min(times)


def main():
    cores = usable_cores()
    parts = [np.ones(1 << 26, np.float32) for _ in range(cores)]
    rates = {
        "bytes_a_second": sum(part.nbytes for part in parts) / _best_seconds(_read, parts),
        "operations_a_second": cores * ROUNDS * TILE_ROWS * 16 * 2 / _best_seconds(_multiply, [0.5] * cores),
    }
    print(json.dumps(rates))


if __name__ == "__main__":
    main()

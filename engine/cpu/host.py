"""Detects the host's SIMD features, and chooses the tile shapes that suit them."""

from __future__ import annotations

import os
import platform
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numba
from numba.core.codegen import get_host_cpu_features
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

# The output columns that a thread takes at a time. They are stored as one strip, or as two in a row.
PANEL = 32


@dataclass(frozen=True, slots=True)
class Host:
    x86: bool
    # How many float32 or int32 one register holds.
    lanes: int
    # The columns of a tile, and so of a strip of a panel: two registers or more.
    strip: int
    # The most rows in a float tile, and in an integer tile. All of a tile's sums must fit in registers.
    rows: int
    integer_rows: int
    # The instruction for a four-byte dot product: `vpdpbusd`, `vpmaddubsw`, `sdot`, or ordinary arithmetic.
    dot: Literal["vnni", "pairs", "sdot", "plain"]
    converts_float16: bool
    # Whether to prefetch weights as non-temporal. On AMD that reads them about 5% faster.
    hints_single_use: bool = False


def describe(x86: bool, features: Collection[str]) -> Host:
    if not x86:
        return Host(False, 4, 16, 6, 4, "sdot" if "+dotprod" in features else "plain", True)
    halves, amd = "+f16c" in features, "+sse4a" in features
    if "+avx512f" in features and "+avx512bw" in features:
        return Host(True, 16, 32, 12, 8, "vnni" if "+avx512vnni" in features else "pairs", halves, amd)
    if "+avx2" in features:
        return Host(True, 8, 16, 6, 4, "vnni" if "+avxvnni" in features else "pairs", halves, amd)
    return Host(True, 4, 16, 6, 2, "plain", halves)


def _features() -> list[str]:
    # On Arm, LLVM detects only a few of the host's features, whereas NumPy asks the operating system.
    if numba.config.CPU_FEATURES is None and __cpu_features__.get("ASIMDDP"):
        os.environ["NUMBA_CPU_FEATURES"] = f"{get_host_cpu_features()},+dotprod".lstrip(",")
        numba.config.reload_config()
    # NUMBA_CPU_NAME=generic leaves an empty list, which means no features, not the host's.
    features: str = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
    return features.split(",")


HOST = describe(platform.machine().lower() in ("x86_64", "amd64"), _features())
# Compiled code sees these as constants.
X86, STRIP, TILE_ROWS = HOST.x86, HOST.strip, HOST.rows

"""The one interface behind which a model runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# Tokens a block of the KV cache. The CPU kernels keep one block's keys in one vector.
BLOCK = 16

Floats = NDArray[np.float32]


class CannotServe(Exception):
    """The model cannot be served as asked. The message is one line, for the operator."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence, whose earlier tokens are in the cache."""

    tokens: Sequence[int]
    start: int
    # The sequence's blocks in order, enough for start + len(tokens) tokens.
    blocks: Sequence[int]
    # How many of the last tokens need logits.
    wanted: int


class Backend(Protocol):
    name: str
    device: str
    vocabulary_size: int
    context: int
    cache_bytes_per_token: int

    def free_memory(self) -> int:
        """Bytes that the cache could still take, on the device that would hold it."""

    def allocate(self, blocks: int) -> None:
        """Make the KV cache. Comes before any `forward`."""

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Cache the chunks' keys and values. Returns one row of logits for each wanted token, in order."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"

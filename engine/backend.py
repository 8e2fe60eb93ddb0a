"""The one interface behind which a model runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.interface import Capabilities

# Tokens a block of the KV cache. The CPU kernels keep one block's keys in one vector.
BLOCK = 16
# In place of a slot: the recurrent state before any token, which is all zeros.
NO_STATE = -1

Floats = NDArray[np.float32]
# Takes a line of news for the operator while a model loads. A warning starts with "warning: ".
Report = Callable[[str], None]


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
    # For recurrent layers: the slot that holds their state after `start` tokens. Several chunks may read one slot.
    state: int = NO_STATE
    # (count, slot), by rising count: the state after the first `count` of `tokens` goes in that slot. One may be the
    # slot that this chunk reads, but none is read or written by another chunk of the step.
    saves: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, slots=True)
class Sizing:
    """A back end's defaults for the size of a step and of the KV cache."""

    step_tokens: int
    # The cache stops growing at this many tokens. With None, it grows until every running request has a full context.
    most_cache_tokens: int | None
    # How much of `free_memory` the cache may take.
    cache_share: float = 0.5
    # The step to aim for while several requests are decoding, if one so short costs little more for each token.
    short_step_tokens: int | None = None


# A CPU's memory is shared with other programs, while a GPU is the server's own.
CPU_SIZING, GPU_SIZING = Sizing(256, 16_384), Sizing(2048, None)
CPU_CAPABILITIES = Capabilities(cheap_rows=6, batch_invariant=False, accelerated=False)
GPU_CAPABILITIES = Capabilities(cheap_rows=16, batch_invariant=False, accelerated=True)


class Backend(Protocol):
    # These two are only shown to people. What depends on the back end is decided by the facts below them.
    name: str
    device: str
    capabilities: Capabilities
    sizing: Sizing
    # Whether the first `forward` may have to compile kernels, which is a wait worth explaining.
    compiles_on_first_step: bool
    vocabulary_size: int
    context: int
    cache_bytes_per_token: int
    # Of one slot, which holds a sequence's state in all recurrent layers. 0 if the model has none.
    state_bytes: int

    def free_memory(self) -> int:
        """Bytes that the cache could still take, on the device that would hold it."""

    def allocate(self, blocks: int, states: int = 0) -> None:
        """Make the KV cache, and the slots for recurrent states. Comes before any `forward`."""

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Cache the chunks' keys and values. Returns one row of logits for each wanted token, in order."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 5e6 or not size else "under 0.01 GB"

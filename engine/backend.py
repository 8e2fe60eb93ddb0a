"""The interface that every back end (CPU kernels, Triton, torch) implements, and the input of one forward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.interface import Capabilities

# Tokens in one block of the KV cache. The CPU kernels rely on it being the width of one of their vectors.
BLOCK = 16
# Used in place of a slot number for the initial recurrent state, which is all zeros.
NO_STATE = -1

Floats = NDArray[np.float32]
# Logs one line for the operator while a model loads. A warning starts with "warning: ".
Report = Callable[[str], None]


class CannotServe(Exception):
    """The model cannot be served as asked. The message is one line, for the operator."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's input to a forward pass: consecutive tokens, whose earlier tokens are already in the KV cache."""

    tokens: Sequence[int]
    start: int
    # The sequence's block table, long enough for start + len(tokens) tokens.
    blocks: Sequence[int]
    # How many of the last tokens need logits.
    wanted: int
    # For recurrent layers: the slot that holds their state after `start` tokens. Several chunks may read one slot.
    state: int = NO_STATE
    # Recurrent states to save, as (count, slot) by rising count: the state after the first `count` of `tokens` goes in
    # that slot. A chunk may overwrite the slot that it reads, but no other chunk of the step may use these slots.
    saves: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True, slots=True)
class Sizing:
    """A back end's defaults for the size of a step and of the KV cache."""

    step_tokens: int
    # The most tokens that the KV cache holds. With None, the limit is a full context for every running request.
    most_cache_tokens: int | None
    # How much of `free_memory` the cache may take.
    cache_share: float = 0.5
    # A smaller step size to use while several requests decode, to shorten the gaps between their tokens. None if short
    # steps would cost this back end too much throughput.
    short_step_tokens: int | None = None


# A CPU's KV cache is capped because other programs share its memory, whereas the server has a GPU to itself.
CPU_SIZING, GPU_SIZING = Sizing(256, 16_384), Sizing(2048, None)
CPU_CAPABILITIES = Capabilities(cheap_rows=6, batch_invariant=False, accelerated=False)
GPU_CAPABILITIES = Capabilities(cheap_rows=16, batch_invariant=False, accelerated=True)


class Backend(Protocol):
    """A loaded model and its KV cache. The engine decides which blocks and slots each sequence uses."""

    # `name` and `device` are only for display. Behaviour that depends on the back end must use the fields below.
    name: str
    device: str
    capabilities: Capabilities
    sizing: Sizing
    # Whether the first `forward` may compile kernels, so that the log can explain the wait.
    compiles_on_first_step: bool
    vocabulary_size: int
    context: int
    cache_bytes_per_token: int
    # The size of one slot, which holds a sequence's state for all recurrent layers. 0 if the model has none.
    state_bytes: int

    def free_memory(self) -> int:
        """Bytes that the cache could still take, on the device that would hold it."""

    def allocate(self, blocks: int, states: int = 0) -> None:
        """Allocate the KV cache and the slots for recurrent states. Call this before any `forward`."""

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """Run the model and cache the chunks' keys and values. Returns a row of logits for each wanted token."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def one_line(error: Exception) -> str:
    """A library's error, shortened for a message of ours."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first)[:300]


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 5e6 or not size else "under 0.01 GB"

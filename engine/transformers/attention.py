"""Paged attention for transformers' own model classes.

All chunks of a step go through the model as one packed sequence. The `paged` argument, which transformers passes down
to the attention function, says where each chunk starts and which blocks it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.backend import BLOCK, CannotServe, Chunk, blocks_for
from engine.transformers.indices import on_device

# Decode chunks (a token and any draft) are grouped by these lengths, and each group attends as one padded batch.
PADDED_QUERIES = (1, 8, 40)
# This bounds the keys gathered at once.
MOST_GATHERED_TOKENS = 32_768


class Cache:
    """Keys and values as [slot][KV head][size], made for each attention module when it is first seen."""

    def __init__(self, blocks: int, windows: Sequence[int | None]) -> None:
        self._slots = blocks * BLOCK
        self.windows = windows
        self.layers: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}

    def of(self, module: torch.nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if module not in self.layers:
            self.layers[module] = (
                key.new_empty(self._slots, *key.shape[1:]),
                value.new_empty(self._slots, *value.shape[1:]),
            )
        return self.layers[module]

    def bytes_per_token(self) -> int:
        return sum(tensor[0].nbytes for pair in self.layers.values() for tensor in pair)


class _Span(NamedTuple):
    """A chunk's rows in the step, the position after its last, and its blocks."""

    row: int
    queries: int
    end: int
    blocks: Sequence[int]


@dataclass(frozen=True)
class _Group:
    # [sequence][query]: which rows of the step, and their positions. [sequence][key]: which slots of the cache.
    rows: Tensor
    positions: Tensor
    slots: Tensor


class Paged:
    """Where one step's rows are in the cache."""

    def __init__(self, chunks: Sequence[Chunk], cache: Cache, device: str) -> None:
        self.cache = cache
        self._masks: dict[tuple[int, int | None, int], Tensor] = {}
        spans: list[_Span] = []
        new_slots: list[int] = []
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            spans.append(_Span(len(new_slots), len(chunk.tokens), end, chunk.blocks))
            new_slots += (chunk.blocks[at // BLOCK] * BLOCK + at % BLOCK for at in range(chunk.start, end))
        tables = [table for alike in _sort_into_groups(spans) for table in _tables(alike)]
        self.new_slots, *sent = on_device([new_slots, *tables], device)
        self.groups = [_group(*sent[first : first + 3]) for first in range(0, len(sent), 3)]

    def mask(self, index: int, window: int | None, copies: int, dtype: torch.dtype) -> Tensor:
        """The additive mask, as [sequence][1][copy and query][key]. torch would convert booleans in every layer."""
        if (index, window, copies) not in self._masks:
            group = self.groups[index]
            positions = group.positions.repeat(1, copies)[:, None, :, None]
            keys = torch.arange(group.slots.shape[1], device=positions.device)
            hidden = (keys > positions) | (keys <= positions - window) if window else keys > positions
            self._masks[index, window, copies] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[index, window, copies]


def _sort_into_groups(spans: list[_Span]) -> Iterator[list[_Span]]:
    for fewest, most in pairwise((0, *PADDED_QUERIES)):
        short = sorted((span for span in spans if fewest < span.queries <= most), key=lambda span: -span.end)
        while short:
            longest = short[0].end
            count = sum(2 * span.end >= longest for span in short[: max(1, MOST_GATHERED_TOKENS // longest)])
            yield short[:count]
            del short[:count]
    yield from ([span] for span in spans if span.queries > PADDED_QUERIES[-1])


def _tables(spans: list[_Span]) -> list[ArrayLike]:
    """Rows, positions and blocks. A sequence with fewer queries than the others repeats its last."""
    rows, queries, ends = np.array([(span.row, span.queries, span.end) for span in spans]).T[:, :, None]
    offsets = np.minimum(np.arange(queries.max()), queries - 1)
    blocks = np.zeros((len(spans), blocks_for(spans[0].end)), np.int64)
    for own, span in zip(blocks, spans, strict=True):
        own[: blocks_for(span.end)] = span.blocks[: blocks_for(span.end)]
    return [rows + offsets, ends - queries + offsets, blocks]


def _group(rows: Tensor, positions: Tensor, blocks: Tensor) -> _Group:
    # Gather whole blocks, because the GPU kernel needs a mask's rows aligned, and would otherwise copy the mask.
    keys = torch.arange(blocks.shape[1] * BLOCK, device=blocks.device)
    slots = blocks[:, keys // BLOCK] * BLOCK + keys % BLOCK
    # Padding repeats one of the sequence's own slots, because another sequence's might hold NaN, which no mask hides.
    return _Group(rows, positions, torch.where(keys <= positions[:, -1:], slots, slots[:, :1]))


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged: Paged | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1][head][row][size] and returns [1][row][head][size], as transformers' `AttentionInterface` asks."""
    if paged is None or attention_mask is not None:
        raise CannotServe("its attention layers cannot be given a paged cache")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    keys, values = paged.cache.of(module, key, value)
    keys[paged.new_slots], values[paged.new_slots] = key, value
    layer = getattr(module, "layer_idx", None)
    window = sliding_window or paged.cache.windows[layer or 0]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = query.new_empty(*query.shape[:2], value.shape[-1])
    for index, group in enumerate(paged.groups):
        q, k, v = (t.transpose(1, 2) for t in (query[group.rows], keys[group.slots], values[group.slots]))
        # The only fused GPU kernel that takes a mask needs as many key heads as query heads. So the query heads that
        # share a KV head are folded into one head with more queries. For a long chunk that mask would be too large, so
        # the keys are repeated instead.
        sharing, shape = q.shape[1] // k.shape[1], q.shape[:3]
        copies = sharing if q.shape[2] <= PADDED_QUERIES[-1] else 1
        if copies < sharing:
            k, v = k.repeat_interleave(sharing, dim=1), v.repeat_interleave(sharing, dim=1)
        q, mask = q.reshape(*k.shape[:2], -1, q.shape[3]), paged.mask(index, window, copies, q.dtype)
        if softcap is None and s_aux is None:
            mixed = scaled_dot_product_attention(q, k, v, mask, scale=scale)
        else:
            sinks = None if s_aux is None else s_aux[:, None].expand(shape).reshape(*q.shape[:3], 1)
            mixed = _plain_attention(q, k, v, mask, scale, softcap, sinks)
        output[group.rows] = mixed.reshape(*shape, -1).transpose(1, 2)
    return output[None], None


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attention with the features that SDPA lacks: soft-capped scores, and attention sinks."""
    scores = (q @ k.transpose(2, 3)).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(mask < 0, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()], dim=3)
    return scores.softmax(dim=3)[..., : k.shape[2]].to(v.dtype) @ v

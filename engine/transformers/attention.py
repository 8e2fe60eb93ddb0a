"""Paged attention for transformers' own model classes.

All chunks of a step go through the model as one long row. Only attention needs to know where they part, and it is told
through the `paged` argument, which transformers hands down to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine.backend import BLOCK, CannotServe, Chunk

# Single tokens attend together, padded to the longest. This bounds the keys gathered at once.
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


@dataclass(frozen=True)
class _Group:
    # [sequence][query]: which rows of the step. [sequence][key]: which slots of the cache.
    rows: Tensor
    slots: Tensor
    # [sequence][1][query][key]: how many tokens back each key is. Negative for the future and for padding.
    distances: Tensor


class Paged:
    """Where one step's rows are in the cache."""

    def __init__(self, chunks: Sequence[Chunk], cache: Cache, device: str) -> None:
        self.cache = cache
        self.groups: list[_Group] = []
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        spans, new_slots, row = [], [], 0
        for chunk in chunks:
            end = chunk.start + len(chunk.tokens)
            slots = (torch.tensor(chunk.blocks)[:, None] * BLOCK + torch.arange(BLOCK)).flatten()[:end]
            spans.append((torch.arange(row, row + len(chunk.tokens)), slots))
            new_slots.append(slots[chunk.start :])
            row += len(chunk.tokens)
        self.new_slots = torch.cat(new_slots).to(device)
        singles = sorted((span for span in spans if len(span[0]) == 1), key=lambda span: -len(span[1]))
        while singles:
            longest = len(singles[0][1])
            alike = sum(1 for _, slots in singles if 2 * len(slots) >= longest)
            count = min(alike, max(1, MOST_GATHERED_TOKENS // longest))
            self.groups.append(_group(singles[:count], device))
            del singles[:count]
        self.groups += [_group([span], device) for span in spans if len(span[0]) > 1]

    def mask(self, index: int, window: int | None) -> Tensor:
        if (index, window) not in self._masks:
            distances = self.groups[index].distances
            self._masks[index, window] = (distances >= 0) & (distances < window) if window else distances >= 0
        return self._masks[index, window]


def _group(spans: list[tuple[Tensor, Tensor]], device: str) -> _Group:
    longest, queries = len(spans[0][1]), len(spans[0][0])
    # Padding repeats a slot of the sequence's own, because another's might hold NaN, which no mask hides.
    slots = torch.stack([torch.cat([own, own[:1].expand(longest - len(own))]) for _, own in spans])
    positions = torch.stack([torch.arange(len(own) - queries, len(own), dtype=torch.int32) for _, own in spans])
    distances = positions.to(device)[:, None, :, None] - torch.arange(longest, dtype=torch.int32, device=device)
    return _Group(torch.stack([rows for rows, _ in spans]).to(device), slots.to(device), distances)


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
        mask = paged.mask(index, window)
        if softcap is None and s_aux is None:
            mixed = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
        else:
            mixed = _plain_attention(q, k, v, mask, scale, softcap, s_aux)
        output[group.rows] = mixed.transpose(1, 2)
    return output[None], None


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    """For what the fused operation lacks: capped scores, and sinks, which take weight but have no value."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
    scores = (q @ k.transpose(2, 3)).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    return scores.softmax(dim=3)[..., : k.shape[2]].to(v.dtype) @ v

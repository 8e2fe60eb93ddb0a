"""The gated delta rule, in float32. For each token, a head's state S, of [key size][value size], takes three steps:

    S = exp(decay) S        S += outer(key, beta (value - key S))        output = query S

This is the chunked form, which processes a tile of tokens at once. Each token's correction, `beta (value - key S)`,
depends on the earlier ones in its tile, through a triangular system that does not involve S. So those systems are
solved for all tiles together, and only a few products with S remain to be done tile by tile.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from engine.transformers.tiles import Group

# Tokens in a tile. It is smaller with a decay for each key channel, as in Kimi Linear, where long tiles cost more.
TILE, TILE_BY_CHANNEL = 64, 16
# This bounds the numbers held at once for the decays between pairs of tokens.
MOST_PAIRED = 1 << 24
NORM_EPSILON = 1e-6


class _Solved(NamedTuple):
    """All are [tile][head][...]."""

    # [2 * token][key size]: the queries and then the keys, decayed from the tile's start, with which S is read.
    readers: Tensor
    # [token][token]: maps S's prediction errors to the corrections, and the corrections to the outputs.
    correcting: Tensor
    mixing: Tensor
    # [key size][token] and [key size, or 1][1]: the keys decayed to the tile's end, and how much of S is left there.
    writers: Tensor
    kept: Tensor


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, slots: Tensor, groups: list[Group]
) -> Tensor:
    """Takes and returns [row][head][size], where `beta` has a size of 1 and `decay` may. Reads and writes `slots`."""
    query, key = _unit(query) * query.shape[-1] ** -0.5, _unit(key)
    if (sharing := value.shape[1] // key.shape[1]) > 1:
        query, key = query.repeat_interleave(sharing, dim=1), key.repeat_interleave(sharing, dim=1)
    inputs = (query, key, value.float(), decay.float(), beta.float())
    output = value.new_empty(value.shape)
    for group in groups:
        q, k, v, g, b = (tensor[group.rows] for tensor in inputs)
        if len(group.padding):
            g.flatten(0, 1).index_fill_(0, group.padding, 0)
            b.flatten(0, 1).index_fill_(0, group.padding, 0)
        q, k, v, g, b = (tensor.transpose(1, 2) for tensor in (q, k, v, g, b))
        mixed = _advance(_solve(q, k, g, b), v, slots, group).transpose(1, 2).flatten(0, 1)
        output[group.real_rows] = (mixed[group.real] if len(group.padding) else mixed).to(output.dtype)
    return output


def _unit(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()


def _solve(q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> _Solved:
    width = q.shape[2]
    so_far = (g.cumsum(2) if width > 1 else g).exp()
    readers, kept = torch.cat([q * so_far, k * so_far], dim=2), so_far[:, :, -1:].mT
    if width == 1:
        return _Solved(readers, beta, (q * k).sum(3, keepdim=True), k.mT, kept)
    at_once = max(1, MOST_PAIRED // (g[0].numel() * width))
    parts = [_pairs(*part) for part in zip(q.split(at_once), k.split(at_once), g.split(at_once), strict=True)]
    mixing, overlaps, writers = (torch.cat(each) for each in zip(*parts, strict=True))
    correcting = torch.linalg.solve_triangular(
        overlaps * beta, torch.diag_embed(beta[..., 0]), upper=False, unitriangular=True
    )
    return _Solved(readers, correcting, mixing, writers.mT, kept)


def _pairs(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The products of each query and each key with the keys up to it, as decayed by then, and those keys at the end."""
    places = torch.arange(q.shape[2], device=q.device)
    # [tile][head][later][earlier][channel]. Each is summed by itself: a difference of two long sums would lose digits.
    between = torch.where((places[:, None] > places)[:, :, None], g[:, :, :, None], 0).cumsum(2).exp()
    if g.shape[3] == 1:
        mixing, overlaps = (q @ k.mT) * between[..., 0], (k @ k.mT) * between[..., 0]
    else:
        mixing, overlaps = ((between * k[:, :, None]) @ torch.stack([q, k], dim=4)).unbind(4)
    return mixing.tril(), overlaps, k * between[:, :, -1]


def _advance(solved: _Solved, values: Tensor, slots: Tensor, group: Group) -> Tensor:
    states = slots.index_select(0, group.sources)
    if len(group.fresh):
        states.index_fill_(0, group.fresh, 0)
    outputs = []
    for tiles, savers, targets in group.rounds:
        states = states[: tiles.stop - tiles.start]
        recalled, predicted = (solved.readers[tiles] @ states).chunk(2, dim=2)
        corrections = solved.correcting[tiles] @ (values[tiles] - predicted)
        outputs.append(recalled + solved.mixing[tiles] @ corrections)
        states *= solved.kept[tiles]
        states.flatten(0, 1).baddbmm_(solved.writers[tiles].flatten(0, 1), corrections.flatten(0, 1))
        if len(targets):
            slots.index_copy_(0, targets, states if savers is None else states.index_select(0, savers))
    return torch.cat(outputs)

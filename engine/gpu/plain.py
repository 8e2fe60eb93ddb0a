"""A reference for each Triton kernel, in plain torch and float32. The checks compare the kernels with these."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from engine.backend import BLOCK, Chunk
from engine.gpu.support import GELU
from engine.models.spec import AttentionSpec, ExpertsSpec


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.float()


def gate(joined: Tensor, activation: str) -> Tensor:
    left, right = joined.float().chunk(2, dim=1)
    return (functional.gelu(left, approximate="tanh") if activation == GELU else functional.silu(left)) * right


def mix(spec: ExpertsSpec, x: Tensor, chosen: Tensor, shares: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    out, count = torch.zeros_like(x, dtype=torch.float32), len(spec.experts)
    for expert, (first, second) in enumerate(zip(gate_and_up.chunk(count), down.chunk(count), strict=True)):
        share = (shares * (chosen == expert)).sum(1, keepdim=True)
        out += share * (gate(x.float() @ first.float().T, spec.activation) @ second.float().T)
    return out


def rotate_and_cache(
    spec: AttentionSpec,
    qkv: Tensor,
    cache: Tensor,
    chunks: Sequence[Chunk],
    rotations: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> Tensor:
    """Returns the queries, as [row][head][head size]."""
    heads = qkv.float().view(len(qkv), -1, spec.head_size)
    queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
    if norms is not None:
        queries, keys = norm(queries, norms[0], epsilon), norm(keys, norms[1], epsilon)
    places = [(chunk, chunk.start + index) for chunk in chunks for index in range(len(chunk.tokens))]
    cosine, sine = rotations[[position for _, position in places]].split(1, dim=1)
    queries, keys = (
        torch.cat([low * cosine - high * sine, high * cosine + low * sine], dim=2)
        for low, high in (queries.chunk(2, dim=2), keys.chunk(2, dim=2))
    )
    blocks, offsets = [chunk.blocks[p // BLOCK] for chunk, p in places], [p % BLOCK for _, p in places]
    cache[0][blocks, :, offsets], cache[1][blocks, :, offsets] = keys.to(cache.dtype), values.to(cache.dtype)
    return queries


def attend(spec: AttentionSpec, queries: Tensor, cache: Tensor, chunks: Sequence[Chunk]) -> Tensor:
    results = []
    for chunk, own in zip(chunks, queries.split([len(chunk.tokens) for chunk in chunks]), strict=True):
        positions = torch.arange(chunk.start + len(own), device=cache.device)
        # [keys, values][KV head][position][head size], and then a copy for each query head.
        held = cache[:, list(chunk.blocks)].transpose(1, 2).flatten(2, 3)[:, :, : len(positions)].float()
        keys, values = held.repeat_interleave(spec.heads // spec.kv_heads, dim=1)
        scores = own.transpose(0, 1) @ keys.transpose(1, 2) * spec.scale
        distances = positions[chunk.start :, None] - positions
        weights = scores.masked_fill((distances < 0) | (distances >= spec.window), -torch.inf).softmax(2)
        results.append((weights @ values).transpose(0, 1).flatten(1))
    return torch.cat(results)

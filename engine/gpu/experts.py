# mypy: allow-untyped-decorators
"""The mixture-of-experts layer. No shape depends on which experts are chosen, so a CUDA graph can capture it.

A *pair* is a row and one of its chosen experts, numbered row * chosen + choice. One kernel lists each expert's pairs.
Each program of the matrix product then computes some of one expert's outputs for that expert's whole list, so an expert
that no row chose is never read.

    lists    [expert][pair], of which the first `counts[expert]` are filled
    weights  [expert][output][input]
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.gpu.fused import OPTIONS, PRECISION, gate
from engine.gpu.matrix import Matrix, load_weights
from engine.models.spec import ExpertsSpec

# How many pairs a product takes at once, when experts have few of them and when they have many.
ROW_TILES = (16, 64)
# How many pairs the listing kernel scans at once.
SHARE = 1024


def route(spec: ExpertsSpec, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts, and their routing weights."""
    if spec.normalized:
        best, chosen = logits.topk(spec.chosen, sorted=False)
        return chosen, best.softmax(1, dtype=torch.float32)
    shares, chosen = logits.softmax(1, dtype=torch.float32).topk(spec.chosen, sorted=False)
    return chosen, shares


def mix(spec: ExpertsSpec, x: Tensor, chosen: Tensor, shares: Tensor, gate_and_up: Matrix, down: Matrix) -> Tensor:
    """The weighted sum of the chosen experts' results, as [row][hidden]."""
    activate = partial(gate, activation=spec.activation)
    return mix_gated(len(spec.experts), activate, x, chosen, shares, gate_and_up, down)


def mix_gated(
    experts: int,
    activate: Callable[[Tensor], Tensor],
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_and_up: Matrix,
    down: Matrix,
) -> Tensor:
    """As `mix`, with any function between the two products. A row may choose an expert twice."""
    pairs = chosen.numel()
    lists, counts = x.new_empty(experts, pairs, dtype=torch.int32), x.new_empty(experts, dtype=torch.int32)
    _list_pairs[(experts,)](chosen, lists, counts, pairs, SHARE, **OPTIONS)
    # Use the small tile only if the mean fills at most half of it, since some experts get far more than the mean.
    tile = ROW_TILES[0] if 2 * pairs <= ROW_TILES[0] * experts else ROW_TILES[1]

    def multiply(given: Tensor, matrix: Matrix, factors: Tensor | None) -> Tensor:
        outputs, options = len(matrix.values) // experts, matrix.launch_options(tile, x.element_size())
        out = x.new_empty(pairs, outputs)
        inputs = (given, matrix.values, matrix.scales, factors, lists, counts, out, pairs, outputs)
        grid = triton.cdiv(outputs, options["OUTPUTS"]), experts
        _multiply_pairs[grid](*inputs, SHARING=pairs // len(given), **options)
        return out

    inner = activate(multiply(x, gate_and_up, None))
    return multiply(inner, down, shares).view(*chosen.shape, -1).sum(1)


@triton.jit(do_not_specialize=["pairs"])
def _list_pairs(chosen: tl.tensor, lists: tl.tensor, counts: tl.tensor, pairs: tl.tensor, SHARE: tl.constexpr) -> None:
    expert = tl.program_id(0)
    count = tl.full([], 0, tl.int32)
    for first in range(0, pairs, SHARE):
        pair = first + tl.arange(0, SHARE)
        own = tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert
        tl.store(lists + expert * pairs + count + tl.cumsum(own.to(tl.int32), 0) - 1, pair, mask=own)
        count += tl.sum(own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["pairs"])
def _multiply_pairs(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    outputs: tl.tensor,
    SHARING: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Writes [pair][output], times each pair's factor if it has one. SHARING pairs read each row of `x`."""
    output, expert = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1)
    within, count = expert * outputs + tl.minimum(output, outputs - 1), tl.load(counts + expert)
    for start in range(0, count, ROWS):
        entry = (start + tl.arange(0, ROWS))[None, :]
        pair = tl.load(lists + expert * pairs + entry, mask=entry < count, other=0).to(tl.int64)
        source = x + pair // SHARING * INPUTS
        total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
        for first in range(0, INPUTS, DEPTH):
            column = (first + tl.arange(0, DEPTH))[:, None]
            given = tl.load(source + column, mask=(entry < count) & (column < INPUTS), other=0.0)
            weights = load_weights(values, scales, within, first, INPUTS, HEIGHT, WIDTH, DEPTH)
            total = tl.dot(weights.to(given.dtype), given, total, input_precision=PRECISION)
        if factors is not None:
            total *= tl.load(factors + pair)
        live = (entry < count) & (output < outputs)[:, None]
        tl.store(out + pair * outputs + output[:, None], total.to(out.dtype.element_ty), mask=live)

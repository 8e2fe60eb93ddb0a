"""The FP8 kernels as functions of torch tensors, which replace a transformers model's linear and expert layers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence

import torch
from torch import Tensor

from engine.gpu import experts, fp8
from engine.gpu.checks import Random, require_close
from engine.gpu.matrix import TILES
from engine.gpu.reading import copy_rows
from engine.weights.fp8 import Fp8Tensor

Parts = Sequence[Fp8Tensor]
# Every expert's gate and up, and every expert's down.
Mixture = tuple[Parts, Parts]


def held_bytes(linears: Collection[Fp8Tensor], mixtures: Collection[Mixture], dtype: torch.dtype) -> int:
    stacks = [*([each] for each in linears), *(parts for mixture in mixtures for parts in mixture)]
    return sum(map(fp8.held_bytes, stacks)) + dtype.itemsize * _largest(linears)


class Products:
    def __init__(self, linears: Collection[Fp8Tensor], device: str, dtype: torch.dtype) -> None:
        """`linears` lists every weight that will be passed to `linear`, to size the scratch buffer that they share."""
        self._device, self._scratch = device, torch.empty(_largest(linears), dtype=dtype, device=device)

    def linear(self, weight: Fp8Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        matrix, (outputs, inputs) = fp8.stack([weight], self._device), weight.shape

        def forward(x: Tensor) -> Tensor:
            rows = x.reshape(-1, inputs).contiguous()
            return fp8.product(rows, matrix, bias, self._scratch).view(*x.shape[:-1], outputs)

        return forward

    def experts(self, mixture: Mixture, gate: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """A `forward` for transformers' experts module. Its argument names are the ones that transformers uses."""
        count, matrices = len(mixture[1]), [fp8.stack(parts, self._device) for parts in mixture]

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            routing = hidden_states.contiguous(), top_k_index.long().contiguous(), top_k_weights.float().contiguous()
            return experts.mix_gated(count, lambda joined: gate(joined).contiguous(), *routing, *matrices)

        return forward


def check_products(
    linears: Collection[tuple[Fp8Tensor, bool]], mixtures: Collection[Mixture], chosen: int, random: Random
) -> None:
    """Compare each kind of FP8 product with torch's on widened weights. `linears` holds (weight, has a bias)."""
    products = Products([weight for weight, _ in linears], random.device, random.dtype)
    for weight, biased in {(_kind([each[0]]), each[1]): each for each in linears}.values():
        wide = _widened([weight], random)
        # The bias is scaled to the product's size, since a larger one would hide an error in the product.
        bias = random(len(wide)) * wide.norm(dim=1) if biased else None
        ours = products.linear(weight, bias)
        for rows in (*(tile - 3 for tile in TILES), fp8.MOST_ROWS + 1):
            x = random(rows, weight.shape[1])
            require_close(f"a product of shape {weight.shape}", ours(x), torch.nn.functional.linear(x, wide, bias))
    for first, second in {tuple(map(_kind, mixture)): mixture for mixture in mixtures}.values():
        # No kernel is specialised on the number of experts, so checking a few is enough.
        count = min(len(second), 2 * chosen)
        _check_experts(products, (first[: count * len(first) // len(second)], second[:count]), chosen, random)


def _check_experts(products: Products, mixture: Mixture, chosen: int, random: Random) -> None:
    def gate(joined: Tensor) -> Tensor:
        gates, ups = joined.chunk(2, dim=-1)
        return gates.sigmoid() * ups

    count, ours = len(mixture[1]), products.experts(mixture, gate)
    first, second = (_widened(parts, random).unflatten(0, (count, -1)) for parts in mixture)
    for tile in experts.ROW_TILES:
        x = random(max(1, tile * count // (2 * chosen)), first.shape[2])
        shares, picks = random(len(x), count).float().softmax(1).topk(chosen)
        # [expert][row][hidden]
        results = (gate(x @ first.mT) @ second.mT).float()
        want = (results[picks, torch.arange(len(x), device=x.device)[:, None]] * shares[:, :, None]).sum(1)
        require_close("the experts' product", ours(x, picks, shares), want)


def _kind(parts: Parts) -> Hashable:
    return parts[0].shape, fp8.common_tile(parts)


def _largest(linears: Collection[Fp8Tensor]) -> int:
    return max((each.count for each in linears), default=0)


def _widened(parts: Parts, like: Random) -> Tensor:
    heights = [part.shape[0] for part in parts]
    whole = torch.empty(sum(heights), parts[0].shape[1], dtype=like.dtype, device=like.device)
    for part, rows in zip(parts, whole.split(heights), strict=True):
        copy_rows(part, rows)
    return whole

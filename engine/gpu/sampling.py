"""The device's half of choosing tokens: `engine.sampler`, for many rows at once.

No shape or branch depends on a value on the device, so the host queues all of this while the model is still running.
No logits may lead to an index out of range, since on a GPU that would end every request and not only their own.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.gpu.questions import SHIFTS, Group
from engine.gpu.staging import Tensors

# Weights are summed as whole numbers of this many parts. A parallel sum of floats need not even be in order, and
# could land on a forbidden token.
PARTS = 2.0**40
# Up to this many, picking out the largest is preferred to sorting them all.
FEW = 1024


def choose(logits: Tensor, groups: Sequence[Group], sent: Sequence[Tensors]) -> Tensor:
    """One vector of float64: whether each row is finite, then each group's tokens, overruled flags and scores.

    The token is -1 where nothing is allowed.
    """
    results = [logits.amax(1).isfinite() & logits.amin(1).isfinite()]
    for group, arrays in zip(groups, sent, strict=True):
        own = logits.index_select(0, arrays["rows"]).float().nan_to_num_(0, 0, 0)
        # Copied before the penalties change it.
        scored = own[arrays["scored"]] if "scored" in arrays else None
        tokens, overruled = _sample(own, group, arrays)
        results += [tokens, overruled]
        if scored is not None:
            results.append(_score(scored, tokens[arrays["scored"]], arrays["watched"], group.top).flatten())
    return torch.cat([result.double() for result in results])


def _sample(logits: Tensor, group: Group, arrays: Tensors) -> tuple[Tensor, Tensor]:
    flat = logits.view(-1)
    if "repeated" in arrays:
        values, penalty = flat[arrays["repeated"]], arrays["repeated_by"]
        flat[arrays["repeated"]] = torch.where(values > 0, values / penalty, values * penalty)
    for name in SHIFTS:
        if name in arrays:
            flat.index_add_(0, arrays[name], arrays[f"{name}_by"])
    peak, tokens = logits.max(1)
    overruled = torch.zeros_like(tokens, dtype=torch.bool)
    if "masked" in arrays:
        masked = arrays["masked"]
        bits = arrays["masks"][:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device)
        forbidden = (bits & 1).flatten(1)[:, : logits.shape[1]] == 0
        overruled[masked] = forbidden.gather(1, tokens[masked, None])[:, 0]
        logits[masked] = logits[masked].masked_fill_(forbidden, -torch.inf)
        peak, tokens = logits.max(1)
    if "drawn" in arrays:
        drawn = arrays["drawn"]
        # A penalty can overflow a logit. What is then infinite has all the weight.
        shifted = (logits[drawn] - peak[drawn, None]).nan_to_num_(0, 0, -torch.inf)
        tokens[drawn] = _draw(shifted, group, arrays)
    tokens.masked_fill_(peak == -torch.inf, -1)
    return torch.where(arrays["given"] < 0, tokens, arrays["given"]), overruled


def _draw(shifted: Tensor, group: Group, arrays: Tensors) -> Tensor:
    """`shifted` has a maximum of zero, so the likeliest token has a weight of one."""
    temperature, min_p, uniform = arrays["draws"].split(1, dim=1)
    weights = (shifted / temperature.float()).exp_()
    if "cut" in arrays:
        cut = arrays["cut"]
        weights[cut] = _cut(shifted[cut], weights[cut], arrays["cuts"], group.widest_cut)
    sums = _running_sums(weights.masked_fill_(weights < min_p.float(), 0))
    total = sums[:, -1:]
    target = torch.minimum((uniform * total).long(), total - 1)
    return torch.searchsorted(sums, target, right=True)[:, 0].clamp_(max=shifted.shape[1] - 1)


def _cut(shifted: Tensor, weights: Tensor, cuts: Tensor, widest: int) -> Tensor:
    """The weights, with zero for what top-k and then top-p leave out."""
    top_k, top_p = cuts.split(1, dim=1)
    order = _likeliest(shifted, widest)
    ranked = weights.gather(1, order).masked_fill_(torch.arange(widest, device=order.device) >= top_k, 0)
    sums = _running_sums(ranked)
    last = torch.searchsorted(sums, (top_p * sums[:, -1:]).ceil().long()).clamp_(max=widest - 1)
    ranked.masked_fill_((ranked < ranked.gather(1, last)) & (top_p < 1), 0)
    return torch.zeros_like(weights).scatter_(1, order, ranked)


def _running_sums(weights: Tensor) -> Tensor:
    return (weights * PARTS).long().cumsum(1)


def _likeliest(values: Tensor, count: int) -> Tensor:
    """The indices of each row's `count` largest values, none of which is above zero. The lower index wins a tie."""
    if count > FEW:
        return values.sort(dim=1, descending=True, stable=True).indices[:, :count]
    # topk breaks ties as it likes, so it is given none. The bits of floats without a sign are in their order.
    keys = values.abs().view(torch.int32).long() << 32 | torch.arange(values.shape[1], device=values.device)
    return keys.topk(count, dim=1, largest=False).indices


def _score(logits: Tensor, tokens: Tensor, watched: Tensor, top: int) -> Tensor:
    """For each row: the token's logprob, the watched probability, the `top` likeliest tokens, and their logprobs."""
    logprobs = logits.log_softmax(1)
    columns = [
        logprobs.gather(1, tokens.clamp(min=0)[:, None]),
        (logprobs.gather(1, watched.clamp(min=0)).exp() * (watched >= 0)).sum(1, keepdim=True),
    ]
    if top:
        order = _likeliest(logprobs, top)
        columns += [order, logprobs.gather(1, order)]
    return torch.cat([column.double() for column in columns], dim=1)

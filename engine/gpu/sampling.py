"""`engine.sampler` on the device, for many rows at once. No other file of this back end knows a sampling option.

Each token to sample or score is a *pick*. The host packs picks into arrays (`make_batches`), and the device turns
those and the logits into one vector (`choose`), which `results.py` reads. A draft's picks are all made at once, each as
if the guesses before it were right.

No shape or branch depends on a value on the device, so the host queues all of this while the model is still running.
No logits may lead to an index out of range, since on a GPU that would end every request and not only their own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.choosing import SamplingTask
from engine.gpu.staging import Arrays, Tensors
from engine.interface import Constraint, Sampling
from engine.sampler import random_fraction

# Picks go through the device this many at a time, which bounds the memory that sorting their logits takes.
BATCH_PICKS = 128
# A temperature that float32 would round to zero still divides.
COLDEST = 1e-30
# Weights are summed as whole numbers of this many parts. A parallel sum of floats need not even be in order, and
# could land on a forbidden token.
PARTS = 2.0**40
# Up to this many, picking out the largest is preferred to sorting them all.
FEW = 1024


def settings_to_check(likely_token: int) -> list[Sampling]:
    """What the start-up check compares with the host's sampler. Between them, they use every option."""
    greedy = Sampling(temperature=0, logit_bias=((likely_token, 3.0),))
    return [
        Sampling(temperature=0),
        Sampling(temperature=1.0, seed=1),
        Sampling(temperature=1.5, top_k=20, seed=2),
        Sampling(temperature=0.8, top_p=0.9, min_p=0.01, seed=3),
        greedy._replace(repetition_penalty=1.5, presence_penalty=1, frequency_penalty=1),
    ]


class _Pick(NamedTuple):
    row: int
    task: SamplingTask
    constraint: Constraint | int
    # Which of the task's sampled tokens this is. None for a token of the prompt.
    step: int | None


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """Picks as arrays. What no pick asks for is left out, and so costs nothing on the device.

    A *place* is pick * vocabulary + token.

    rows, given                  each pick's row of logits, and its token if that is already decided, else -1
    repeated, repeated_by        places under a repetition penalty, and the penalty
    NAME, NAME_by                places to shift and by how much, for each NAME in SHIFTS
    masked, masks                the picks that have a mask, and its bytes
    drawn, draws                 the picks that are not greedy, and [temperature, min-p, uniform]
    cut, cuts                    which of the drawn have top-k or top-p, and [k, p]
    scored, watched              the picks to score, and their watched tokens, padded with -1
    """

    arrays: Arrays
    # The largest top-k among the cut, and the most alternatives that a score lists.
    widest_cut: int
    top: int


SHIFTS = ("said", "request_bias", "constraint_bias", "banned")


def make_batches(tasks: Sequence[SamplingTask], vocabulary: int) -> list[SamplingBatch]:
    picks, row = [], 0
    for task in tasks:
        picks += [_Pick(row + i, task, t, None) for i, t in enumerate(task.following)]
        row += task.rows
        first = row - task.drafted - 1
        picks += [_Pick(first + i, task, constraint, i) for i, constraint in enumerate(task.constraints)]
    return [_pack(picks[start : start + BATCH_PICKS], vocabulary) for start in range(0, len(picks), BATCH_PICKS)]


def _pack(picks: Sequence[_Pick], vocabulary: int) -> SamplingBatch:
    whole: dict[str, list[Any]] = defaultdict(list)
    real: dict[str, list[Any]] = defaultdict(list)
    edits: dict[str, list[tuple[NDArray[Any], NDArray[Any]]]] = defaultdict(list)
    masks, mask_size, top = [], -(-vocabulary // 8), 0
    watched: list[tuple[int, ...]] = []
    for index, (row, task, constraint, step) in enumerate(picks):
        sampling, scoring = task.sampling, task.scoring
        whole["rows"].append(row)
        whole["given"].append(constraint if isinstance(constraint, int) else -1)
        if step is None or scoring.output:
            whole["scored"].append(index)
            watched.append(() if step is None else scoring.watched)
            top = max(top, min(scoring.top, vocabulary))
        if step is None or isinstance(constraint, int):
            continue
        for name, tokens, amounts in _edits(task, constraint, step):
            places = np.asarray(tokens, np.int64) + index * vocabulary
            edits[name].append((places, np.full(len(places), amounts, np.float32)))
        if constraint.mask is not None:
            whole["masked"].append(index)
            masks.append(constraint.mask[:mask_size].ljust(mask_size, b"\0"))
        if not sampling.greedy:
            top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else vocabulary
            if top_k < vocabulary or sampling.top_p < 1:
                whole["cut"].append(len(whole["drawn"]))
                real["cuts"].append((top_k, sampling.top_p))
            uniform = random_fraction(sampling.seed, len(task.tokens) - task.drafted + step)
            whole["drawn"].append(index)
            real["draws"].append((max(sampling.temperature, COLDEST), sampling.min_p, uniform))

    arrays: Arrays = {name: np.array(values, np.int64) for name, values in whole.items()}
    arrays |= {name: np.array(values, np.float64) for name, values in real.items()}
    for name, pairs in edits.items():
        arrays[name], arrays[f"{name}_by"] = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    if masks:
        arrays["masks"] = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), mask_size)
    if watched:
        most = max(1, *map(len, watched))
        arrays["watched"] = np.array([[*tokens, *[-1] * (most - len(tokens))] for tokens in watched], np.int64)
    return SamplingBatch(arrays, max((top_k for top_k, _ in real["cuts"]), default=0), top)


def _edits(task: SamplingTask, constraint: Constraint, step: int) -> Iterator[tuple[str, Any, Any]]:
    """The name of each change to a pick's logits, its tokens, and one amount or one for each."""
    sampling = task.sampling
    if sampling.repetition_penalty != 1:
        yield "repeated", np.unique(task.before(step)), sampling.repetition_penalty
    counts = sampling.presence_penalty or sampling.frequency_penalty
    if counts and (output := task.before(step)[task.prompt_length :]):
        said, times = np.unique(output, return_counts=True)
        yield "said", said, -(sampling.presence_penalty + sampling.frequency_penalty * times)
    for name, pairs in (("request_bias", sampling.logit_bias), ("constraint_bias", constraint.bias)):
        if pairs:
            yield name, [token for token, _ in pairs], [bias for _, bias in pairs]
    if constraint.banned:
        yield "banned", constraint.banned, -np.inf


def choose(logits: Tensor, batches: Sequence[SamplingBatch], sent: Sequence[Tensors]) -> Tensor:
    """One vector of float64: whether each row is finite, then each batch's tokens, overruled flags and scores.

    The token is -1 where nothing is allowed.
    """
    results = [logits.amax(1).isfinite() & logits.amin(1).isfinite()]
    for batch, arrays in zip(batches, sent, strict=True):
        own = logits.index_select(0, arrays["rows"]).float().nan_to_num_(0, 0, 0)
        # Copied before the penalties change it.
        scored = own[arrays["scored"]] if "scored" in arrays else None
        tokens, overruled = _sample(own, batch, arrays)
        results += [tokens, overruled]
        if scored is not None:
            results.append(_score(scored, tokens[arrays["scored"]], arrays["watched"], batch.top).flatten())
    return torch.cat([result.double() for result in results])


def _sample(logits: Tensor, batch: SamplingBatch, arrays: Tensors) -> tuple[Tensor, Tensor]:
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
        tokens[drawn] = _draw(shifted, batch, arrays)
    tokens.masked_fill_(peak == -torch.inf, -1)
    return torch.where(arrays["given"] < 0, tokens, arrays["given"]), overruled


def _draw(shifted: Tensor, batch: SamplingBatch, arrays: Tensors) -> Tensor:
    """`shifted` has a maximum of zero, so the likeliest token has a weight of one."""
    temperature, min_p, uniform = arrays["draws"].split(1, dim=1)
    weights = (shifted / temperature.float()).exp_()
    if "cut" in arrays:
        cut = arrays["cut"]
        weights[cut] = _cut(shifted[cut], weights[cut], arrays["cuts"], batch.widest_cut)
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

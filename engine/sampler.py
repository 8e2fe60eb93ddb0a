"""The reference sampler, in NumPy: one row of logits in, one token out.

The order is: penalties, biases, masks, temperature, top-k, top-p, min-p, the draw. The draw's random number depends
only on the seed and the token's position, so batching, preemption and resuming cannot change it.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.interface import Constraint, Sampling, Score
from engine.tally import Counts, Tally


class NothingAllowed(Exception):
    """The constraint leaves no token to choose."""


def sample(
    logits: Floats,
    sampling: Sampling,
    constraint: Constraint | int,
    tokens: Sequence[int],
    prompt_length: int,
    length: int | None = None,
    tally: Tally | None = None,
) -> tuple[int, bool]:
    """The token to follow `tokens[:length]`, and whether the mask forbade the one that would have been likeliest.

    An int as `constraint` forces that token. Passing the request's `tally` saves recounting old tokens for penalties.
    Raises `NothingAllowed`.
    """
    if isinstance(constraint, int):
        return constraint, False
    length = len(tokens) if length is None else length
    counts = (tally or Tally()).count(tokens, length, prompt_length) if has_penalties(sampling) else None
    logits = _adjusted(logits, sampling, constraint, counts)
    best = int(logits.argmax())
    overruled = False
    if constraint.mask is not None:
        allowed = np.unpackbits(np.frombuffer(constraint.mask, np.uint8), count=len(logits), bitorder="little")
        overruled = not allowed[best]
        if overruled or not sampling.greedy:
            logits = np.where(allowed.view(np.bool_), logits, np.float32(-np.inf))
            best = int(logits.argmax())
    if logits[best] == -np.inf:
        raise NothingAllowed
    if sampling.greedy:
        return best, overruled
    return _draw(logits - logits[best], sampling, random_fraction(sampling.seed, length)), overruled


def score(logits: Floats, token: int, top: int, watched: Sequence[int]) -> Score:
    """The log probabilities of `token` and of the `top` likeliest tokens, and the total probability of `watched`."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    likeliest = _largest(logprobs, top) if top else ()
    ranked = sorted(((int(t), float(logprobs[t])) for t in likeliest), key=lambda pair: (-pair[1], pair[0]))
    watched_probability = min(1.0, float(np.exp(logprobs[list(watched)]).sum()))
    return Score(float(logprobs[token]), tuple(ranked), watched_probability)


def has_penalties(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def _adjusted(
    logits: Floats, sampling: Sampling, constraint: Constraint, counts: tuple[Counts, Counts] | None
) -> Floats:
    if not (counts or sampling.logit_bias or constraint.bias or constraint.banned):
        return logits
    logits = logits.copy()
    if counts and sampling.repetition_penalty != 1:
        seen = counts[0].tokens()
        values = logits[seen]
        logits[seen] = np.where(values > 0, values / sampling.repetition_penalty, values * sampling.repetition_penalty)
    if counts and (sampling.presence_penalty or sampling.frequency_penalty):
        said = counts[1]
        logits[said.tokens()] -= sampling.presence_penalty + sampling.frequency_penalty * said.times()
    for token, bias in (*sampling.logit_bias, *constraint.bias):
        logits[token] += bias
    logits[list(constraint.banned)] = -np.inf
    return logits


def _draw(shifted: Floats, sampling: Sampling, uniform: float) -> int:
    """`shifted` has a maximum of zero, so the likeliest token has a weight of one."""
    candidates = _largest(shifted, sampling.top_k) if 0 < sampling.top_k < len(shifted) else None
    with np.errstate(over="ignore"):
        weights = np.exp((shifted if candidates is None else shifted[candidates]) / np.float32(sampling.temperature))
    least = max(sampling.min_p, _least_weight_within(weights, sampling.top_p) if sampling.top_p < 1 else 0.0)
    if least:
        kept = np.flatnonzero(weights >= least)
        candidates, weights = kept if candidates is None else candidates[kept], weights[kept]
    chosen = _index_at(weights, uniform)
    return chosen if candidates is None else int(candidates[chosen])


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest values, in order of index. The lower index wins a tie."""
    cut = max(0, len(values) - count)
    least = np.partition(values, cut)[cut]
    above = np.flatnonzero(values > least)
    return np.sort(np.concatenate([above, np.flatnonzero(values == least)[: count - len(above)]]))


def _least_weight_within(weights: Floats, share: float) -> float:
    """The top-p threshold: the smallest weight in the smallest set of tokens that makes up `share` of the total."""
    total = float(weights.sum())
    # Weights below this bound add up to less than 1 - share of the total, so only the others need sorting.
    heavy = np.sort(weights[weights >= min(1.0, (1 - share) * total / len(weights))])[::-1]
    last = int(np.searchsorted(heavy.cumsum(dtype=np.float64), share * total))
    return float(heavy[min(last, len(heavy) - 1)])


def _index_at(weights: Floats, uniform: float) -> int:
    sums = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(sums, uniform * sums[-1], side="right"))


def random_fraction(seed: int, position: int) -> float:
    """A number in [0, 1). Stored resume tokens rely on this function, so it must never change."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 12) / 2**52

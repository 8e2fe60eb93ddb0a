"""Statistics of one figure, measured on both models for each prompt. A difference is the other's less the reference's.

An interval says how large a difference may be. Whether there is one is left to a permutation test, which holds for
any number of prompts and any shape of distribution: two equal differences give Student's interval no width at all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from service.commands.calibrate.budget import Floats, answers_needed

RESAMPLES, MOST_RESAMPLES = 9999, 999_999
_RESAMPLES_AT_ONCE = 200
# Seeded, so that the same answers give the same report. `rng` is the newer name, which scipy 1.13 lacks.
_REPEATABLE: dict[str, Any] = {"random_state": 0, "batch": _RESAMPLES_AT_ONCE, "vectorized": True}


@dataclass(frozen=True)
class Paired:
    reference: float
    other: float
    difference: float
    # For the difference. None if there are too few prompts.
    interval: tuple[float, float] | None


def compare_means(reference: Sequence[float], other: Sequence[float], confidence: float) -> Paired:
    differences, interval = np.subtract(other, reference), None
    mean = float(differences.mean())
    if (count := len(differences)) > 1:
        margin = float(stats.t.ppf((1 + confidence) / 2, count - 1) * differences.std(ddof=1) / math.sqrt(count))
        interval = (mean - margin, mean + margin)
    return Paired(float(np.mean(reference)), float(np.mean(other)), mean, interval)


def compare_quantiles(reference: Sequence[float], other: Sequence[float], share: float, confidence: float) -> Paired:
    def difference(first: Floats, second: Floats, axis: int = -1) -> Any:
        return np.quantile(second, share, axis=axis) - np.quantile(first, share, axis=axis)

    samples, interval = (np.asarray(reference, float), np.asarray(other, float)), None
    # With fewer, the true quantile may well lie beyond every answer, where no resample can reach.
    if len(reference) >= max(2, answers_needed(1 - share, confidence)):
        options: dict[str, Any] = {"paired": True, "method": "percentile", "confidence_level": confidence}
        options |= _REPEATABLE
        low, high = stats.bootstrap(samples, difference, n_resamples=RESAMPLES, **options).confidence_interval
        interval = (float(low), float(high))
    before, after = (float(np.quantile(sample, share)) for sample in samples)
    return Paired(before, after, after - before, interval)


def compare_rates(reference: Sequence[bool], other: Sequence[bool], confidence: float) -> Paired:
    """Bonett and Price's interval. It keeps some width when the models never disagree, as a small sample's must."""
    differences, total = np.subtract(other, reference, dtype=int), len(reference) + 2
    gained, lost = (float(np.sum(differences == sign) + 1) / total for sign in (1, -1))
    margin = float(stats.norm.ppf((1 + confidence) / 2)) * math.sqrt((gained + lost - (gained - lost) ** 2) / total)
    interval = (max(-1.0, gained - lost - margin), min(1.0, gained - lost + margin))
    return Paired(float(np.mean(reference)), float(np.mean(other)), float(differences.mean()), interval)


def differs(reference: Sequence[float], other: Sequence[float], level: float) -> bool:
    """Whether the means differ at the significance `level`, by a paired permutation test."""
    differences = np.subtract(other, reference, dtype=float)
    differences = differences[differences != 0]
    if len(differences) < pairs_needed(level):
        return False
    resamples = min(MOST_RESAMPLES, max(RESAMPLES, math.ceil(100 / level)))
    test = stats.permutation_test(
        (differences,), np.mean, permutation_type="samples", n_resamples=resamples, **_REPEATABLE
    )
    return bool(test.pvalue <= level)


def pairs_needed(level: float) -> int:
    """The fewest pairs that can show a difference. With fewer, all could differ in one direction by chance."""
    return math.ceil(math.log2(2 / level))

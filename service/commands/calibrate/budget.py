"""The smallest budget for a target truncation rate, from lengths of which some were cut.

A budget of t truncates the answers that need more than t tokens, so its truncation rate is the survival function at t,
and an answer that was cut at c is a length known only to be above c. Kaplan-Meier gives the estimate. Its usual
Greenwood band is too narrow in the tail, where budgets live, and has no width at all past the longest answer. So the
band here is Clopper-Pearson's on Peto's effective sample size, which is exact when every cut is at the cap.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class RateEstimate:
    estimate: float
    low: float
    high: float


@dataclass(frozen=True)
class BudgetEstimate:
    target: float
    # The interval's upper end: the least budget that is known to meet the target. None if `unsupported` says why.
    max_tokens: int | None
    # The best guess at the true smallest budget, and the interval's lower end. None means longer than any answer.
    estimate: int | None
    low: int | None
    truncation: RateEstimate | None
    unsupported: str | None


def rate_of(count: int, total: int, confidence: float) -> RateEstimate:
    low, high = _band([count], [total], confidence)
    return RateEstimate(count / total, float(low[0]), float(high[0]))


def answers_needed(target: float, confidence: float) -> int:
    """The fewest answers that can show a rate of at most `target`, even when none of them is cut."""
    return math.ceil(math.log((1 - confidence) / 2) / math.log1p(-target))


def find_budget(lengths: Sequence[int], cut: Sequence[bool], target: float, confidence: float) -> BudgetEstimate:
    seen, censored = np.asarray(lengths), np.asarray(cut, dtype=bool)
    # Zero is tried too: with very few answers, the interval reaches below the shortest.
    budgets = np.union1d([0], seen)
    survival = stats.ecdf(stats.CensoredData.right_censored(seen, censored)).sf.evaluate(budgets)
    longer = len(seen) - np.searchsorted(np.sort(seen + censored), budgets, side="right")
    effective = np.divide(longer, survival, out=np.zeros(len(budgets)), where=survival > 0)
    if not survival[-1]:
        # Peto's ratio is 0/0 once every answer has ended, so it keeps the value that it had just before.
        earlier = survival[-2] if len(budgets) > 1 else 1.0
        effective[-1] = np.sum(seen == budgets[-1]) / earlier
    low, high = _band(longer, effective, confidence)

    def first_within(rates: Floats) -> int | None:
        within = np.flatnonzero(rates <= target + 1e-12)
        return int(budgets[within[0]]) if len(within) else None

    estimate, least, enough = first_within(survival), first_within(low), first_within(high)
    if enough is None:
        cause = _why_unsupported(seen, censored, float(survival[-1]), target, confidence)
        return BudgetEstimate(target, None, estimate, least, None, cause)
    at = int(np.searchsorted(budgets, enough))
    truncation = RateEstimate(float(survival[at]), float(low[at]), float(high[at]))
    return BudgetEstimate(target, enough, estimate, least, truncation, None)


def _band(counts: ArrayLike, totals: ArrayLike, confidence: float) -> tuple[Floats, Floats]:
    hits, tail = np.asarray(counts, dtype=float), (1 - confidence) / 2
    misses = np.asarray(totals, dtype=float) - hits
    low = np.where(hits > 0, stats.beta.ppf(tail, np.maximum(hits, 1), misses + 1), 0.0)
    high = np.where(misses > 1e-9, stats.beta.ppf(1 - tail, hits + 1, np.maximum(misses, 1e-9)), 1.0)
    return low, high


def _why_unsupported(
    lengths: NDArray[np.int_], cut: NDArray[np.bool_], beyond: float, target: float, confidence: float
) -> str:
    causes = []
    if len(lengths) < (needed := answers_needed(target, confidence)):
        causes.append(f"too few prompts: this target needs at least {needed}, and there are {len(lengths)}")
    if beyond > target or (cut.any() and not causes):
        way_out = "raise --max-tokens" if beyond >= target else "raise --max-tokens, or add prompts"
        causes.append(
            f"the cap is too low: {cut.sum()} of {len(lengths)} answers were cut, at up to {lengths[cut].max()} tokens,"
            f" and their true lengths are unknown; {way_out}"
        )
    return "; and ".join(causes)

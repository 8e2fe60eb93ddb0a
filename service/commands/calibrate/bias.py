"""The `eos_bias` that gives a target mean length.

A bias changes where an answer ends, but not what is said before that. So one traced run predicts the lengths at every
higher bias, since it has the odds at each position of an end token against the likeliest other tokens, its rivals.
The prediction is exact for greedy decoding and rough under top-k and top-p. So each predicted bias is run, and the
bias that is reported is always one that was measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from service.commands.calibrate.budget import Floats
from service.commands.calibrate.trials import TrialAnswer

# Beyond this far from the first run's bias, the end is in effect forced or forbidden.
REACH = 100.0
# A run predicts only shorter answers, so a longer target needs a run at a lower bias. The small drops are tried
# first, since at the last one every answer runs to the cap.
DROPS = (3.0, 10.0, REACH)
MOST_CHECKS = 5
# A mean counts as on target within this share of it, or half a token.
TOLERANCE = 0.03
STEP = 0.01


@dataclass(frozen=True)
class BiasEstimate:
    target_length: int
    # None if `unsupported` says why. The figures that follow are then those of the nearest run.
    eos_bias: float | None
    mean_length: float
    # For the mean of all such prompts, and for that of another set of this size.
    interval: tuple[float, float] | None
    next_set_interval: tuple[float, float] | None
    truncated: int
    empty: int
    runs: int
    unsupported: str | None


class LengthForecast:
    """The mean length at any bias above that of the run that it was made from."""

    def __init__(self, answers: Sequence[TrialAnswer], bias: float, temperature: float) -> None:
        self._bias, self._temperature = bias, temperature
        self._lengths = [answer.length for answer in answers]
        self._odds = [self._log_odds(answer) for answer in answers]

    def mean_length(self, bias: float) -> float:
        total = 0.0
        for length, odds in zip(self._lengths, self._odds, strict=True):
            if self._temperature:
                # The answer did not end here, so only the further chance of ending that the higher bias adds counts.
                then, now = (np.logaddexp(0, (odds + b) / self._temperature) for b in (self._bias, bias))
                going = np.exp(np.cumsum(then - now))
            else:
                going = np.cumprod(odds + bias <= 0)
            # A landed or looping answer counts as its limit, which is more tokens than were recorded.
            shares = np.concatenate([[1.0], going])
            total += float(shares[:length].sum() + shares[-1] * max(0, length - len(shares)))
        return total / len(self._lengths)

    def bias_for(self, length: float, low: float, high: float) -> float:
        """With greedy decoding the mean falls in steps. This is the middle of the step nearest to `length`."""
        edge = self._least_bias_for(length, low, high)
        sides = (max(low, edge - STEP), edge)
        nearest = min(map(self.mean_length, sides), key=lambda mean: abs(mean - length))
        first, last = (self._least_bias_for(nearest + margin, low, high) for margin in (1e-6, -1e-6))
        # The range may be open at one end, and the mildest bias that will do is the best.
        if last - first > 2:
            return last - 1 if abs(last) < abs(first) else first + 1
        return (first + last) / 2

    def _least_bias_for(self, length: float, low: float, high: float) -> float:
        while high - low > STEP / 2:
            middle = (low + high) / 2
            low, high = (middle, high) if self.mean_length(middle) > length else (low, middle)
        return high

    def _log_odds(self, answer: TrialAnswer) -> Floats:
        rivals, heat = answer.rivals.astype(float), self._temperature
        against = heat * special.logsumexp(rivals / heat, axis=1) if heat else rivals.max(axis=1)
        return np.clip(answer.ending - np.maximum(against, -1e4), -1e4, 1e4)


def find_bias(
    run: Callable[[float, bool], list[TrialAnswer]],
    first: list[TrialAnswer],
    first_bias: float,
    target: int,
    temperature: float,
    confidence: float,
) -> BiasEstimate:
    """`run(bias, rivals)` answers every prompt. `first` is such a run at `first_bias`, with rivals."""
    runs = {first_bias: first}

    def miss(bias: float) -> float:
        return float(np.mean([answer.length for answer in runs[bias]])) - target

    tolerance = max(0.5, TOLERANCE * target)
    low, high = first_bias, first_bias + REACH
    for drop in DROPS:
        if miss(low) >= -tolerance:
            break
        low, high = first_bias - drop, low
        runs[low] = run(low, True)
    forecast, aim = LengthForecast(runs[low], low, temperature), float(target)
    # With its end forbidden, an answer may still be too short: something else ends it.
    reachable = miss(low) >= -tolerance
    for _ in range(MOST_CHECKS if reachable else 0):
        if min(abs(miss(bias)) for bias in runs) <= tolerance:
            break
        bias = round(forecast.bias_for(aim, low, high), 2)
        if bias in runs:
            bias = round((low + high) / 2, 2)
        if bias in runs:
            break
        runs[bias] = run(bias, False)
        low, high = (bias, high) if miss(bias) > 0 else (low, bias)
        # Aim off by this run's error, since the forecast will probably make the same error again.
        aim = forecast.mean_length(bias) - miss(bias)

    best = min(runs, key=lambda bias: (abs(miss(bias)), abs(bias)))
    answers, mean = runs[best], miss(best) + target
    margin = _margin([answer.length for answer in answers], confidence)
    unsupported = None
    if not reachable:
        unsupported = f"with end tokens forbidden the mean is still {mean:.1f} tokens: a stop or a limit ends them"
    elif margin is None:
        unsupported = "too few prompts: one answer gives no interval"
    elif abs(miss(best)) > max(tolerance, margin):
        unsupported = f"no bias was found for this length: the nearest, {best:g}, gives a mean of {mean:.1f} tokens"

    def around(widths: float) -> tuple[float, float] | None:
        return None if margin is None else (max(0.0, mean - widths * margin), mean + widths * margin)

    return BiasEstimate(
        target_length=target,
        eos_bias=None if unsupported else best,
        mean_length=mean,
        interval=around(1),
        next_set_interval=around(math.sqrt(2)),
        truncated=sum(answer.truncated for answer in answers),
        empty=sum(not answer.text.strip() for answer in answers),
        runs=len(runs),
        unsupported=unsupported,
    )


def _margin(lengths: Sequence[int], confidence: float) -> float | None:
    if (count := len(lengths)) < 2:
        return None
    return float(stats.t.ppf((1 + confidence) / 2, count - 1) * np.std(lengths, ddof=1) / math.sqrt(count))

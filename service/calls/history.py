"""For `--max-wait`: estimates of step times and answer lengths, from recent ones."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

# Seconds for a step, until the batcher has timed one.
FIRST_GUESS = 0.25
STEPS_REMEMBERED = 8
# One step counts as at most this many times the usual, so that a single stall does not refuse calls long after it.
MOST_SURPRISE = 3
# The least length that is assumed for an answer when no earlier answer gives a guide.
UNKNOWN_LENGTH = 256
# Answers are assumed to end this many times less readily than observed, so that predictions err on the long side.
CAUTION = 1.3


class StepTimes:
    """How long a step takes by its number of tokens. Steps within a factor of two in size are averaged together."""

    def __init__(self) -> None:
        self._by_size: dict[int, tuple[float, float]] = {}
        self._points: list[tuple[float, float]] = []

    def add(self, tokens: int, seconds: float) -> None:
        size = (tokens - 1).bit_length()
        usual_tokens, usual_seconds = self._by_size.get(size, (tokens, seconds))
        self._by_size[size] = (
            usual_tokens + (tokens - usual_tokens) / STEPS_REMEMBERED,
            usual_seconds + (min(seconds, MOST_SURPRISE * usual_seconds or seconds) - usual_seconds) / STEPS_REMEMBERED,
        )
        self._points = sorted(self._by_size.values())

    def seconds(self, tokens: float) -> float:
        if not (points := self._points):
            return FIRST_GUESS
        index = bisect_left(points, (tokens,))
        if index == 0:
            return points[0][1]
        below, less = points[index - 1]
        if index == len(points):
            return less * tokens / below
        above, more = points[index]
        return less + (more - less) * (tokens - below) / (above - below)


class AnswerLengths:
    """The distribution of answer lengths, by the Kaplan-Meier estimator.

    Finished answers alone would mislead, since short ones finish first. So an answer that is still running, or that hit
    `max_tokens`, is censored: it counts as being at least that long.
    """

    def __init__(self, ended: Iterable[int], cut_off: Iterable[int]) -> None:
        answers = sorted([*((length, False) for length in ended), *((length, True) for length in cut_off)])
        self._longest = answers[-1][0] if answers else 0
        # Each length at which an answer ended, and the cumulative hazard there: -log of the chance of going further.
        self._lengths, self._hazards = [-1], [0.0]
        for index, (length, goes_on) in enumerate(answers):
            if not goes_on:
                self._lengths.append(length)
                self._hazards.append(self._hazards[-1] + math.log1p(1 / (len(answers) - index)))

    def guess(self, so_far: int, budget: int | None, quantile: float) -> int:
        """The final length of an answer that has `so_far` tokens, at about this quantile of the longer answers."""
        passed = bisect_right(self._lengths, so_far)
        index = bisect_left(self._hazards, self._hazards[passed - 1] - CAUTION * math.log1p(-quantile), passed)
        if index < len(self._lengths):
            length = self._lengths[index]
        else:
            length = max(2 * so_far, 2 * self._longest, UNKNOWN_LENGTH)
        return length if budget is None else min(length, budget)

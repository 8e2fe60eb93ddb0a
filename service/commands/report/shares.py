"""The share of some rows that were truncated, with its confidence interval."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class TruncatedShare:
    """Some rows, and how many of them were truncated."""

    rows: int = 0
    truncated: int = 0

    def add(self, rows: int, truncated: int) -> None:
        self.rows += rows
        self.truncated += truncated

    @property
    def rate(self) -> float:
        return self.truncated / self.rows if self.rows else 0.0

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval. Unlike the normal interval, it has width at a rate of zero."""
        spread = 1.959964**2 / self.rows
        half = math.sqrt(spread * (self.rate * (1 - self.rate) + spread / 4))
        low, high = ((self.rate + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
        return low if self.truncated else 0.0, high if self.truncated < self.rows else 1.0


def regroup(shares: dict[int, TruncatedShare], group: Callable[[int], int]) -> defaultdict[int, TruncatedShare]:
    """Sums the shares whose keys `group` maps to the same number. The result is in order of key."""
    groups: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
    for key in sorted(shares):
        groups[group(key)].add(shares[key].rows, shares[key].truncated)
    return groups

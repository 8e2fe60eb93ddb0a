"""A limit that callers share, so that one of them cannot use it up for the others."""

from __future__ import annotations

from collections import Counter

# A name can be claimed, so newcomers must not be let in without end.
MOST_OVERSHOOT = 2


class Shares:
    """One caller alone may have all of `limit`. Past it, a caller that holds less than an equal share still gets in."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held: Counter[str] = Counter()

    def held_by(self, caller: str) -> int:
        return self._held[caller]

    def has_room(self, caller: str, more: int = 1) -> bool:
        if self.total + more <= self.limit:
            return True
        share = self.limit / (len(self._held) + (caller not in self._held))
        return self._held[caller] + more <= share and self.total + more <= MOST_OVERSHOOT * self.limit

    def add(self, caller: str, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]

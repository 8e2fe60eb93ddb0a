"""Truncation by the time at which each request arrived.

Truncated answers are the longest, so they end last. Counted by their end, a batch whose settings never changed would
show a step from 0% to 100%.
"""

from __future__ import annotations

import math
from collections import defaultdict

from service.commands.report.shares import TruncatedShare, regroup

_MOST_PERIODS = 2048
_NO_ROWS = TruncatedShare()
# In seconds. Each divides the next, so that periods merge without being split.
_PERIODS = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, *(7 * 86400 * 2**power for power in range(20)))


class Timeline:
    """Shares by the start of their period. The periods lengthen as needed to keep their number bounded."""

    def __init__(self) -> None:
        self.period = _PERIODS[0]
        self.shares: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
        # The first and last arrivals, and the longest time that a request took.
        self.first, self.last, self._longest = math.inf, 0.0, 0.0
        # How many rows had no duration, and so were placed by their end.
        self.untimed = 0

    def add(self, ended: float, seconds: float | None, truncated: bool) -> None:
        if seconds is None or seconds > ended:
            self.untimed, seconds = self.untimed + 1, 0.0
        # Files give the end rounded down to a millisecond, and the duration to the nearest 0.1 ms. Rounding up keeps
        # requests that arrived together, on the stroke of a period, from being split by how long they took.
        arrived = ended - seconds + 0.0011
        self.first, self.last = min(self.first, arrived), max(self.last, arrived)
        self._longest = max(self._longest, seconds)
        self.shares[int(arrived) // self.period * self.period].add(1, truncated)
        while len(self.shares) > _MOST_PERIODS:
            self._lengthen()

    def periods(self, most: int) -> dict[int, TruncatedShare]:
        """Lengthens `period` until `most` periods span all the rows, of which there must be some."""
        while max(self.shares) - min(self.shares) >= most * self.period:
            self._lengthen()
        # A log has a line for each request that ended while it was open. So of the requests that arrived just before a
        # rotation it has only the slow ones, and of the very latest only the quick ones. A period that holds nothing
        # but such a sliver would show a false step, so it joins its neighbour.
        first, last, joins = min(self.shares), max(self.shares), {}
        for edge, neighbour, width in (
            (first, first + self.period, first + self.period - self.first),
            (last, last - self.period, self.last - last),
        ):
            if width <= self._longest and 4 * self.shares[edge].rows < self.shares.get(neighbour, _NO_ROWS).rows:
                joins[edge] = neighbour
        return regroup(self.shares, lambda start: joins.get(start, start))

    def _lengthen(self) -> None:
        self.period = _PERIODS[_PERIODS.index(self.period) + 1]
        self.shares = regroup(self.shares, lambda start: start // self.period * self.period)

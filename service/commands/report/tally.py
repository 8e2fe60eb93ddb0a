"""Counts over any number of rows, in memory that does not grow with them."""

from __future__ import annotations

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from service.commands.prompts import BadInput
from service.commands.report.rows import AnswerRecord
from service.commands.report.scores import ScoreTally
from service.commands.report.tool_calls import CallTally

# Token counts are exact up to here, and to three figures above.
EXACT = 10_000
_MOST_NAMES, _MOST_PERIODS, _DAMAGE_KEPT = 20, 2048, 3
# In seconds. Each divides the next, so that periods merge without being split.
_PERIODS = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, *(7 * 86400 * 2**power for power in range(20)))

COMPLETE, ANSWER_CUT, THINKING_CUT = "complete", "answer_cut", "thinking_cut"
CLOSED_COMPLETE, CLOSED_CUT, NEVER_CLOSED = "thinking_closed", "thinking_closed_answer_cut", "ended_in_thinking"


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
        """Wilson's, at 95%. Unlike the normal interval, it has width at a rate of zero."""
        spread = 1.959964**2 / self.rows
        half = math.sqrt(spread * (self.rate * (1 - self.rate) + spread / 4))
        low, high = ((self.rate + spread / 2 + side * half) / (1 + spread) for side in (-1, 1))
        return low if self.truncated else 0.0, high if self.truncated < self.rows else 1.0


def regroup(shares: dict[int, TruncatedShare], group: Callable[[int], int]) -> defaultdict[int, TruncatedShare]:
    """In order of key."""
    groups: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
    for key in sorted(shares):
        groups[group(key)].add(shares[key].rows, shares[key].truncated)
    return groups


class Timeline:
    """Shares by the start of their period. Periods lengthen as time goes by."""

    def __init__(self) -> None:
        self.period = _PERIODS[0]
        self.shares: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)

    def add(self, time: float, truncated: bool) -> None:
        self.shares[int(time) // self.period * self.period].add(1, truncated)
        while len(self.shares) > _MOST_PERIODS:
            self._lengthen()

    def fit(self, periods: int) -> None:
        while self.shares and max(self.shares) - min(self.shares) >= periods * self.period:
            self._lengthen()

    def _lengthen(self) -> None:
        self.period = _PERIODS[_PERIODS.index(self.period) + 1]
        self.shares = regroup(self.shares, lambda start: start // self.period * self.period)


class Reservoir:
    """An even draw from a stream, the same each time for the same rows."""

    def __init__(self, size: int) -> None:
        self.rows: list[AnswerRecord] = []
        self._size, self._seen, self._random = size, 0, random.Random(0)

    def add(self, row: AnswerRecord) -> None:
        self._seen += 1
        if len(self.rows) < self._size:
            self.rows.append(row)
        elif (place := self._random.randrange(self._seen)) < self._size:
            self.rows[place] = row


class Tally:
    def __init__(self, scores: ScoreTally, samples: int) -> None:
        self.scores, self.all, self.timeline = scores, TruncatedShare(), Timeline()
        self.reasons: defaultdict[str, TruncatedShare] = defaultdict(TruncatedShare)
        self.lengths: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
        self.budgets: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
        self.prompts: defaultdict[int, TruncatedShare] = defaultdict(TruncatedShare)
        self.parts: Counter[str] = Counter()
        self.calls = CallTally()
        self.models: set[str] = set()
        self.landed = self.empty = self.thinking = self.damaged = 0
        self.first_damage: list[str] = []
        self._samples, self._reservoirs = samples, (Reservoir(samples), Reservoir(samples))

    def add(self, row: AnswerRecord | BadInput) -> None:
        if isinstance(row, BadInput):
            self.damaged += 1
            if self.damaged <= _DAMAGE_KEPT:
                self.first_damage.append(str(row))
            return
        cut = row.truncated
        reason = row.reason if row.reason in self.reasons or len(self.reasons) < _MOST_NAMES else "OTHER"
        self.all.add(1, cut)
        self.reasons[reason].add(1, cut)
        self.lengths[_rounded(row.completion_tokens)].add(1, cut)
        # A budget is a number that someone typed, so it stays exact for as long as there is room.
        exact = row.budget in self.budgets or len(self.budgets) < EXACT
        self.budgets[row.budget if exact else _rounded(row.budget)].add(1, cut)
        self.prompts[_rounded(row.prompt_tokens)].add(1, cut)
        if row.time is not None:
            self.timeline.add(row.time, cut)
        self.parts[_part(row)] += 1
        self.landed += row.landed
        self.empty += row.reason == "EOS" and row.completion_tokens <= 1 and not row.calls
        self.thinking += bool(row.reasoning_tokens or row.reasoning_open or row.reasoning_cut)
        if len(self.models) < _MOST_NAMES and isinstance(model := row.fields.get("model"), str):
            self.models.add(model[:200])
        if isinstance(row.fields.get("text"), str):
            self._reservoirs[cut].add(row)
        self.scores.add(row)
        self.calls.add(row)

    def samples(self) -> list[AnswerRecord]:
        """Truncated rows first, and half of them so, as far as there are both kinds."""
        complete, cut = (reservoir.rows for reservoir in self._reservoirs)
        cut = cut[: max((self._samples + 1) // 2, self._samples - len(complete))]
        return cut + complete[: self._samples - len(cut)]

    def length_at(self, fraction: float) -> int:
        """The quantile of the tokens generated, truncated outputs included."""
        left = fraction * self.all.rows
        for length in sorted(self.lengths):
            if (left := left - self.lengths[length].rows) <= 0:
                break
        return length

    def survival(self) -> list[tuple[int, float]]:
        """For each length seen, the share of answers that need more tokens than that.

        This is Kaplan and Meier's estimate, from counts: an output truncated at n says only that it needed more than n.
        """
        at_risk, share, steps = self.all.rows, 1.0, []
        for length, here in sorted(self.lengths.items()):
            share *= 1 - (here.rows - here.truncated) / at_risk
            at_risk -= here.rows
            steps.append((length, share))
        return steps


def _rounded(count: int) -> int:
    return count if count <= EXACT else round(count, 3 - len(str(count)))


def _part(row: AnswerRecord) -> str:
    if row.reasoning_open:
        return THINKING_CUT if row.truncated else NEVER_CLOSED
    if row.reasoning_cut:
        return CLOSED_CUT if row.truncated else CLOSED_COMPLETE
    return ANSWER_CUT if row.truncated else COMPLETE

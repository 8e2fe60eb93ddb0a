"""Counts over any number of rows, in memory that does not grow with them."""

from __future__ import annotations

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from service.commands.prompts import BadInput
from service.commands.report.groups import GroupTally
from service.commands.report.rows import AnswerRecord
from service.commands.report.scores import ScoreTally
from service.commands.report.shares import TruncatedShare
from service.commands.report.timeline import Timeline
from service.commands.report.tool_calls import CallTally

# Token counts are exact up to here, and to three figures above.
EXACT = 10_000
_MOST_NAMES, _DAMAGE_KEPT = 20, 3

COMPLETE, ANSWER_CUT, THINKING_CUT = "complete", "answer_cut", "thinking_cut"
CLOSED_COMPLETE, CLOSED_CUT, NEVER_CLOSED = "thinking_closed", "thinking_closed_answer_cut", "ended_in_thinking"


class Reservoir:
    """A uniform random sample of a stream. The same rows always give the same sample."""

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
    """Everything that the report counts. `samples` is how many outputs to keep, and `by` is the columns of --by."""

    def __init__(self, scores: ScoreTally, samples: int, by: Sequence[str] = ()) -> None:
        self.groups = GroupTally(by, scores.field)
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
        if row.ended is not None:
            self.timeline.add(row.ended, row.seconds, cut)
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
        self.groups.add(row)

    def samples(self) -> list[AnswerRecord]:
        """Half truncated rows, which come first, and half complete ones. Either kind fills in for the other."""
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

        This is the Kaplan-Meier estimate: an output truncated at n tokens says only that it needed more than n.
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

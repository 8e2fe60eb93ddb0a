"""What a step asks of each request's logits, and the result.

`choose_on_host` defines the meaning. A back end whose logits are too far away to fetch is a `Chooser`, and gives the
same results itself. One that can work while the host does is also a `Launcher`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from engine.backend import Chunk, Floats
from engine.interface import Constraint, Sampling, Score, Scoring
from engine.sampler import NothingAllowed, sample, score
from engine.tally import Tally

NOT_FINITE = "the model produced logits that are not finite"
NOTHING_ALLOWED = "the request's rules leave no token that the model may choose"


@dataclass(slots=True)
class SamplingTask:
    """What to do with one chunk's rows of logits. The first rows score the prompt, and the last are sampled from."""

    rows: int
    # The prompt tokens to score, one for each of the first rows.
    following: Sequence[int]
    # All the request's tokens. The last `drafted` are guesses, and sampling stops at the first that is wrong.
    tokens: Sequence[int]
    drafted: int
    # One for each of the last drafted + 1 rows, or none if no token is due.
    constraints: tuple[Constraint | int, ...]
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    tally: Tally = field(default_factory=Tally)
    # For a `Launcher`: the last token, here and in the chunk, only holds the place of one that is still being chosen,
    # for the task of this index in the launch before. Neither task has a draft, and that one's token is not forced.
    fed: int | None = None

    def guess(self, index: int) -> int | None:
        return self.tokens[index - self.drafted] if index < self.drafted else None


@dataclass(slots=True)
class SamplingResult:
    tokens: list[int] = field(default_factory=list)
    overruled: list[bool] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    # Why the request cannot go on.
    fault: str | None = None


@runtime_checkable
class Chooser(Protocol):
    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        """Do as `Backend.forward` does, but return a result for each chunk in place of the logits."""


class Launched(Protocol):
    """A step that a device has been given."""

    def is_done(self) -> bool: ...

    def results(self) -> list[SamplingResult]:
        """Waits for the device."""


@runtime_checkable
class Launcher(Protocol):
    # Whether `launch` may be used. This is known once the cache has been allocated.
    overlaps: bool

    def launch(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> Launched:
        """Begin `choose` and return at once. Steps run in the order of their launches."""


def choose_on_host(logits: Floats, tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
    results, row = [], 0
    for task in tasks:
        results.append(_result(logits[row : row + task.rows], task))
        row += task.rows
    return results


def _result(logits: Floats, task: SamplingTask) -> SamplingResult:
    if not np.isfinite(logits).all():
        return SamplingResult(fault=NOT_FINITE)
    result, scoring = SamplingResult(), task.scoring
    for index, token in enumerate(task.following):
        result.prompt_scores.append(score(logits[index], token, scoring.top, ()))
    for index, constraint in enumerate(task.constraints):
        row, length = logits[index - task.drafted - 1], len(task.tokens) - task.drafted + index
        try:
            token, masked = sample(row, task.sampling, constraint, task.tokens, task.prompt_length, length, task.tally)
        except NothingAllowed:
            return SamplingResult(fault=NOTHING_ALLOWED)
        result.tokens.append(token)
        result.overruled.append(masked)
        if scoring.output:
            result.scores.append(score(row, token, scoring.top, scoring.watched))
        if token != task.guess(index):
            break
    return result

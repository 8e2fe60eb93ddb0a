"""The sampling work that a step does for each request, and the protocols of back ends that do it themselves.

`choose_on_host` is the reference implementation. A GPU back end implements `Chooser`, which gives the same results
without copying logits to the host. It may also implement `Launcher`, which runs steps asynchronously.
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
    # All the request's tokens. The last `drafted` are speculative, and sampling stops at the first that is wrong.
    tokens: Sequence[int]
    drafted: int
    # One for each of the last drafted + 1 rows. Empty for a prefill chunk that samples no token.
    constraints: tuple[Constraint | int, ...]
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    tally: Tally = field(default_factory=Tally)
    # Set only for a `Launcher`, when the last token (here and in the chunk) is a placeholder for one that the previous
    # launch is still sampling. It is the index of that launch's task. Neither task has a draft, and the token is not a
    # forced one.
    fed: int | None = None

    def guess(self, index: int) -> int | None:
        return self.tokens[index - self.drafted] if index < self.drafted else None


@dataclass(slots=True)
class SamplingResult:
    tokens: list[int] = field(default_factory=list)
    overruled: list[bool] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    # Set if the request has failed, to the reason.
    fault: str | None = None


@runtime_checkable
class Chooser(Protocol):
    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        """Do as `Backend.forward` does, but return a result for each chunk in place of the logits."""


class Launched(Protocol):
    """A step that has been queued on the device."""

    def is_done(self) -> bool: ...

    def results(self) -> list[SamplingResult]:
        """Wait for the device, and return a result for each task."""


@runtime_checkable
class Launcher(Protocol):
    # Whether `launch` may be used. This is known once the cache has been allocated.
    overlaps: bool

    def launch(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> Launched:
        """Queue the work of `choose`, and return at once. Steps run in the order in which they are launched."""


def choose_on_host(logits: Floats, tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
    """Sample and score on the CPU. `logits` holds each task's rows in turn."""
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

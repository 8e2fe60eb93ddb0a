"""What `sampling.choose` sent back from the device, as a result for each task.

The device makes all of a draft's picks. Those after a wrong guess are dropped here.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.choosing import NOT_FINITE, NOTHING_ALLOWED, SamplingResult, SamplingTask
from engine.gpu.sampling import SamplingBatch
from engine.interface import Score


def read_results(
    values: NDArray[np.float64], tasks: Sequence[SamplingTask], batches: Sequence[SamplingBatch]
) -> list[SamplingResult]:
    """`values` is what `sampling.choose` returned."""
    rows = sum(task.rows for task in tasks)
    finite, made = iter(values[:rows].tolist()), _made(values[rows:], batches)
    results = []
    for task in tasks:
        prompt, sampled = list(islice(made, len(task.following))), list(islice(made, len(task.constraints)))
        sound = sum(islice(finite, task.rows)) == task.rows
        results.append(_result(task, prompt, sampled) if sound else SamplingResult(fault=NOT_FINITE))
    return results


class _Made(NamedTuple):
    token: int
    overruled: bool
    # Its row of the batch's scores, or nothing if it is not scored.
    scores: list[float]


def _made(values: NDArray[np.float64], batches: Sequence[SamplingBatch]) -> Iterator[_Made]:
    for batch in batches:
        count, scored, width = len(batch.arrays["rows"]), batch.arrays.get("scored", ()), 2 + 2 * batch.top
        tokens, overruled, table, values = np.split(values, [count, 2 * count, 2 * count + len(scored) * width])
        scores = dict(zip(scored, table.reshape(-1, width).tolist(), strict=True))
        for index, (token, masked) in enumerate(zip(tokens.tolist(), overruled.tolist(), strict=True)):
            yield _Made(int(token), bool(masked), scores.get(index, []))


def _result(task: SamplingTask, prompt: list[_Made], sampled: list[_Made]) -> SamplingResult:
    scoring = task.scoring
    result = SamplingResult(prompt_scores=[_score(made.scores, scoring.top) for made in prompt])
    for index, made in enumerate(sampled):
        if made.token < 0:
            return SamplingResult(fault=NOTHING_ALLOWED)
        result.tokens.append(made.token)
        result.overruled.append(made.overruled)
        if scoring.output:
            result.scores.append(_score(made.scores, scoring.top))
        if made.token != task.guess(index):
            break
    return result


def _score(row: list[float], top: int) -> Score:
    logprob, watched_probability, *ranked = row
    tokens, logprobs = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    return Score(logprob, tuple(zip(map(int, tokens[:top]), logprobs, strict=False)), min(1.0, watched_probability))

"""Unpacks the device sampler's output into a result for each task.

The device samples every position of a draft. The tokens after the first mismatch are dropped here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.choosing import NOT_FINITE, NOTHING_ALLOWED, SamplingResult, SamplingTask
from engine.gpu.picks import PICK_WIDTH, SamplingBatch
from engine.gpu.staging import Download
from engine.interface import Score


class PendingResults:
    """One step's sampling results on their way from the device. `results` waits for the copy, and `is_done` polls."""

    def __init__(self, download: Download, tasks: Sequence[SamplingTask], batch: SamplingBatch) -> None:
        self._download, self._tasks, self._batch = download, tasks, batch

    def is_done(self) -> bool:
        return self._download.is_done()

    def results(self) -> list[SamplingResult]:
        batch, rows = self._batch, sum(task.rows for task in self._tasks)
        picks, magnitudes, table = np.split(self._download.wait()[:-1], np.cumsum([PICK_WIDTH * batch.picks, rows]))
        chosen, finite = picks.astype(np.int64).tolist(), np.isfinite(magnitudes).tolist()
        scores = table.reshape(-1, 2 + 2 * batch.top).tolist()
        results, row, scored = [], 0, 0
        for task, pick in zip(self._tasks, batch.first_picks, strict=True):
            count = len(task.following) + task.scoring.output * len(task.constraints)
            if all(finite[row : row + task.rows]):
                results.append(_result(task, chosen, PICK_WIDTH * pick, scores[scored : scored + count]))
            else:
                results.append(SamplingResult(fault=NOT_FINITE))
            row, scored = row + task.rows, scored + count
        return results


def _result(task: SamplingTask, chosen: list[int], place: int, scores: list[list[float]]) -> SamplingResult:
    scoring, prompt = task.scoring, len(task.following)
    result = SamplingResult([], [], [], [_score(row, scoring.top) for row in scores[:prompt]] if prompt else [])
    for index, constraint in enumerate(task.constraints):
        if isinstance(constraint, int):
            token, overruled = constraint, 0
        else:
            token, overruled, place = chosen[place], chosen[place + 1], place + PICK_WIDTH
        if token < 0:
            return SamplingResult(fault=NOTHING_ALLOWED)
        result.tokens.append(token)
        result.overruled.append(bool(overruled))
        if scoring.output:
            result.scores.append(_score(scores[prompt + index], scoring.top))
        if token != task.guess(index):
            break
    return result


def _score(row: list[float], top: int) -> Score:
    logprob, watched_probability, *ranked = row
    tokens, logprobs = ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :]
    return Score(logprob, tuple(zip(map(int, tokens[:top]), logprobs, strict=False)), min(1.0, watched_probability))

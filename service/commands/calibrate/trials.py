"""Answering every prompt once. A prompt keeps its seed from run to run, so two runs differ only by what was changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb

T = TypeVar("T")

# The bias forecast weighs an end token against this many of the likeliest tokens, in place of the whole vocabulary.
RIVALS = 8
_LIMITS = (pb.FINISH_REASON_MAX_TOKENS, pb.FINISH_REASON_REPETITION)


class TrialFailed(Exception):
    """The message is one line, for the user."""


@dataclass(frozen=True)
class TrialAnswer:
    text: str
    # With `truncated`, the answer needs more tokens than this.
    length: int
    truncated: bool
    end_token: int | None
    # The model's own log probability of the tokens, and of an end token in place of each.
    logprob: float
    ending: NDArray[np.float32]
    # For each token, the log probabilities of the likeliest that are not end tokens, padded with -inf.
    rivals: NDArray[np.float32]


def run_calls(calls: Sequence[Callable[[], T]], title: str, concurrency: int, abandoned: Event) -> list[T]:
    """The calls' results, in order. An error or Ctrl-C sets `abandoned`, which each call must check at every token."""
    with ThreadPoolExecutor(concurrency) as pool:
        try:
            running = [pool.submit(call) for call in calls]
            return [call.result() for call in tqdm(running, title, unit="prompt", leave=False, disable=None)]
        except BaseException:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
            raise


def needed_length(started: pb.Started, finish: pb.Finish) -> int:
    """An answer that was landed early, or caught in a loop, would not have ended within its limit either."""
    return started.token_limit if finish.landed or finish.reason in _LIMITS else finish.usage.completion_tokens


class TrialRunner:
    def __init__(
        self, client: Client, starts: Sequence[tuple[int, pb.Start]], model: pb.DescribeResponse, concurrency: int
    ) -> None:
        """Each start comes with its line in the file."""
        self._client, self._starts, self._concurrency = client, starts, concurrency
        self._end_tokens = {entry.token_id for entry in model.end_tokens}
        self._top = min(RIVALS, model.limits.max_top_logprobs)
        self.warnings: dict[str, None] = {}

    def run(self, eos_bias: float, rivals: bool) -> list[TrialAnswer]:
        abandoned = Event()
        calls = [partial(self._answer, *row, eos_bias, rivals, abandoned) for row in self._starts]
        return run_calls(calls, f"eos_bias {eos_bias:g}", self._concurrency, abandoned)

    def _answer(self, line: int, given: pb.Start, eos_bias: float, rivals: bool, abandoned: Event) -> TrialAnswer:
        start = pb.Start(trace_eos=True, logprobs=pb.Logprobs(top=self._top if rivals else 0))
        start.MergeFrom(given)
        start.stopping.eos_bias, start.stopping.fail_on_truncation = eos_bias, False
        output = pb.Delta()
        try:
            with self._client.generate(start) as stream:
                for delta in stream:
                    if abandoned.is_set():
                        raise TrialFailed("abandoned")
                    output.MergeFrom(delta)
        except Error as error:
            raise TrialFailed(f"the prompt on line {line}: {error}") from None
        started, finish = stream.started, stream.finish
        assert started is not None
        assert finish is not None
        if finish.reason == pb.FINISH_REASON_SHUTDOWN:
            raise TrialFailed(f"the server shut down at the prompt on line {line}")
        self.warnings |= dict.fromkeys(started.warnings)
        table = np.full((len(output.logprobs), RIVALS * rivals), -np.inf, np.float32)
        for row, scored in zip(table, output.logprobs, strict=True):
            others = [entry.logprob for entry in scored.top if entry.token_id not in self._end_tokens]
            row[: len(others)] = others
        with np.errstate(divide="ignore"):
            ending = np.log(np.array(output.eos_probabilities, np.float32))
        return TrialAnswer(
            text=stream.text,
            length=needed_length(started, finish),
            truncated=finish.truncated,
            end_token=finish.matched_token_id if finish.reason == pb.FINISH_REASON_EOS else None,
            logprob=sum(scored.logprob for scored in output.logprobs),
            ending=ending,
            rivals=table,
        )

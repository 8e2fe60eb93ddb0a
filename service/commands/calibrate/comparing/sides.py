"""One of the two servers: its calls for every prompt, and those that failed."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from threading import Event
from typing import TypeVar

import grpc

from service.commands.calibrate.trials import TrialFailed, run_calls
from service.commands.prompts import Prompt
from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    line: int
    id: str
    # "reference" or "other", and "answering" or "scoring".
    model: str
    stage: str
    error: str


class Side:
    def __init__(self, role: str, client: Client, prompts: list[Prompt], concurrency: int) -> None:
        self.role, self.client, self._prompts, self._concurrency = role, client, prompts, concurrency
        try:
            self.model = client.describe()
        except Error as error:
            raise TrialFailed(f"the {role} model: {error}") from None
        self.failures: list[Failure] = []
        self._abandoned = Event()
        self._lost: str | None = None

    def for_each(self, stage: str, numbers: Iterable[int], work: Callable[[int], T]) -> dict[int, T]:
        """The results by the prompts' numbers. A prompt whose work fails is in `failures` instead."""
        numbers = list(numbers)
        calls = [partial(self._attempt, work, number) for number in numbers]
        outcomes = run_calls(calls, f"{self.role}, {stage}", self._concurrency, self._abandoned)
        results = {}
        for number, outcome in zip(numbers, outcomes, strict=True):
            if isinstance(outcome, TrialFailed):
                self.fail(stage, number, str(outcome))
            else:
                results[number] = outcome
        return results

    def fail(self, stage: str, number: int, error: str) -> None:
        prompt = self._prompts[number]
        self.failures.append(Failure(prompt.line, prompt.id, self.role, stage, error))

    def complete(self, start: pb.Start) -> pb.CompleteResponse:
        # The server's default could otherwise turn a cut answer into an error.
        start.stopping.fail_on_truncation = False
        output = pb.Delta()
        with self.client.generate(start) as stream:
            for delta in stream:
                if self._abandoned.is_set():
                    raise TrialFailed("abandoned")
                output.MergeFrom(delta)
        output.text, output.reasoning_text = stream.text, stream.reasoning_text
        reply = pb.CompleteResponse(started=stream.started, output=output, finish=stream.finish)
        if reply.finish.reason == pb.FINISH_REASON_SHUTDOWN:
            raise TrialFailed("the server shut down")
        if reply.started.fingerprint != self.model.fingerprint:
            raise TrialFailed("another model answered: give replicas of one model, and do not change it during a run")
        return reply

    def _attempt(self, work: Callable[[int], T], number: int) -> T | TrialFailed:
        # The client has already waited for this server, and would wait as long again for every prompt.
        if self._lost:
            return TrialFailed(self._lost)
        try:
            return work(number)
        except TrialFailed as failure:
            return failure
        except Error as error:
            if error.code == grpc.StatusCode.UNAVAILABLE:
                self._lost = str(error)
            return TrialFailed(str(error))

"""The client for threads."""

from __future__ import annotations

import queue
import time
from collections.abc import Generator, Iterator, Sequence
from types import ModuleType
from typing import Any, Self

import grpc

from stopline._errors import Error, from_grpc
from stopline._replicas import Replicas
from stopline._session import Patience, Session
from stopline.v1 import generation_pb2 as pb

Metadata = Sequence[tuple[str, str]]


class Stream(Session):
    """Iterate for the `Delta`s; then `finish` is set, or `Error` has been raised. The call starts at the first read.

    `steer` and `cancel` may be called from any thread. Leaving a `with` block drops a call that has not ended.
    """

    def __init__(self, start: pb.Start, stubs: Iterator[Any], patience: Patience, metadata: Metadata) -> None:
        super().__init__(start, patience)
        self._deltas = self._run(stubs, tuple(metadata))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.Delta:
        if (delta := next(self._deltas, None)) is None:
            self._require_finish()
            raise StopIteration
        return delta

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._deltas.close()

    def _run(self, stubs: Iterator[Any], metadata: Metadata) -> Generator[pb.Delta, None, None]:
        for stub in stubs:
            self._patience.require_open()
            requests: queue.SimpleQueue[pb.GenerateRequest | None] = queue.SimpleQueue()
            call = stub.Generate(iter(requests.get, None), timeout=self._patience.time_left, metadata=metadata)
            error = None
            try:
                self._connect(requests.put)
                for reply in call:
                    if (delta := self._receive(reply)) is not None:
                        yield delta
            except grpc.RpcError as failure:
                error = from_grpc(failure)
            except Error as refusal:
                error = refusal
            finally:
                call.cancel()
                self._disconnect()
            if (delay := self._delay_after(error)) is None:
                return
            time.sleep(delay)


class Client(Replicas):
    """Calls one or more replicas in turn, and moves a generation to another when its own is lost. Thread-safe."""

    def generate(self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()) -> Stream:
        """Streams one answer. `timeout` is in seconds, over all attempts: just before it, the answer ends as `TIME`."""
        return Stream(start, *self._attempts(timeout), (*self._metadata, *metadata))

    def complete(
        self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.CompleteResponse:
        """The whole answer in one reply. It is streamed underneath, so it survives a lost replica. Raises `Error`."""
        with self.generate(start, timeout=timeout, metadata=metadata) as stream:
            for _ in stream:
                pass
        return stream._joined()

    def describe(self, *, timeout: float | None = None) -> pb.DescribeResponse:
        answer: pb.DescribeResponse = self._ask("Describe", pb.DescribeRequest(), timeout, ())
        return answer

    def tokenize(
        self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.TokenizeResponse:
        """The tokens of `start`'s prompt, with its chat template and tools, even if they exceed the context."""
        answer: pb.TokenizeResponse = self._ask("Tokenize", pb.TokenizeRequest(start=start), timeout, metadata)
        return answer

    def close(self) -> None:
        """Streams that are still open raise `Error`, with `CANCELLED`."""
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, request: object, timeout: float | None, metadata: Metadata) -> Any:
        stubs, patience = self._attempts(timeout)
        while True:
            patience.require_open()
            try:
                return getattr(next(stubs), method)(request, patience.time_left, (*self._metadata, *metadata))
            except grpc.RpcError as failure:
                error = from_grpc(failure)
            if (delay := patience.delay_after(error)) is None:
                raise error
            time.sleep(delay)

    def _library(self) -> ModuleType:
        return grpc

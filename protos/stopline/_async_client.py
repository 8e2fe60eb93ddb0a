"""The client for asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any, Self

import grpc

from stopline._client import Metadata
from stopline._errors import Error, from_grpc
from stopline._replicas import Replicas
from stopline._session import Patience, Session
from stopline.v1 import generation_pb2 as pb


class AsyncStream(Session):
    """As `Stream`, with `async for` and `async with`. Cancelling the task that reads it drops the call."""

    def __init__(self, start: pb.Start, stubs: Iterator[Any], patience: Patience, metadata: Metadata) -> None:
        super().__init__(start, patience)
        self._deltas = self._run(stubs, tuple(metadata))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.Delta:
        if (delta := await anext(self._deltas, None)) is None:
            self._require_finish()
            raise StopAsyncIteration
        return delta

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._deltas.aclose()

    async def _run(self, stubs: Iterator[Any], metadata: Metadata) -> AsyncGenerator[pb.Delta, None]:
        for stub in stubs:
            self._patience.require_open()
            requests: asyncio.Queue[pb.GenerateRequest | None] = asyncio.Queue()
            call = stub.Generate(timeout=self._patience.time_left, metadata=metadata)
            writer, error = asyncio.create_task(_write(call, requests)), None
            try:
                self._connect(requests.put_nowait)
                async for reply in call:
                    if (delta := self._receive(reply)) is not None:
                        yield delta
            except grpc.RpcError as failure:
                error = from_grpc(failure)
            except Error as refusal:
                error = refusal
            except asyncio.CancelledError:
                # grpc.aio reports a closed channel as if the reading task had been cancelled.
                task = asyncio.current_task()
                if not self._patience.closed.is_set() or (task and task.cancelling()):
                    raise
            finally:
                call.cancel()
                writer.cancel()
                self._disconnect()
            if (delay := self._delay_after(error)) is None:
                return
            await asyncio.sleep(delay)


async def _write(call: Any, requests: asyncio.Queue[pb.GenerateRequest | None]) -> None:
    # A write fails only when the call is over, and then the reader hears why.
    with suppress(grpc.RpcError, asyncio.InvalidStateError):
        while (request := await requests.get()) is not None:
            await call.write(request)


class AsyncClient(Replicas):
    """As `Client`. Make it, and use it, inside one event loop."""

    def generate(self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()) -> AsyncStream:
        return AsyncStream(start, *self._attempts(timeout), (*self._metadata, *metadata))

    async def complete(
        self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.CompleteResponse:
        async with self.generate(start, timeout=timeout, metadata=metadata) as stream:
            async for _ in stream:
                pass
        return stream._joined()

    async def describe(self, *, timeout: float | None = None) -> pb.DescribeResponse:
        answer: pb.DescribeResponse = await self._ask("Describe", pb.DescribeRequest(), timeout, ())
        return answer

    async def tokenize(
        self, start: pb.Start, *, timeout: float | None = None, metadata: Metadata = ()
    ) -> pb.TokenizeResponse:
        answer: pb.TokenizeResponse = await self._ask("Tokenize", pb.TokenizeRequest(start=start), timeout, metadata)
        return answer

    async def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: object, timeout: float | None, metadata: Metadata) -> Any:
        stubs, patience = self._attempts(timeout)
        while True:
            patience.require_open()
            options = {"timeout": patience.time_left, "metadata": (*self._metadata, *metadata)}
            try:
                return await getattr(next(stubs), method)(request, **options)
            except grpc.RpcError as failure:
                error = from_grpc(failure)
            if (delay := patience.delay_after(error)) is None:
                raise error
            await asyncio.sleep(delay)

    def _library(self) -> ModuleType:
        return grpc.aio

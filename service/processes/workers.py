"""Worker processes, where a costly compilation holds no GIL of ours and can be killed.

`python -m service.processes.workers` is a worker. It takes a list of jobs, and replies to each as soon as it is done.
Requests and replies are pickles behind an 8-byte length.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Generic, NamedTuple, TypeVar

import trio

from stopping import InvalidRequest

WORKERS = 4
# For one job.
CPU_SECONDS = 5
WALL_SECONDS = 60

Result = TypeVar("Result")
_OVERWHELMED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)


class Done(NamedTuple, Generic[Result]):
    # None if the job ran out of CPU time or stack.
    result: Result | InvalidRequest | None
    seconds: float
    # Of the result, as a pickle.
    size: int


class Workers:
    def __init__(self) -> None:
        self._idle: list[trio.Process] = []
        self._slots = trio.CapacityLimiter(WORKERS)

    @asynccontextmanager
    async def batch(self, jobs: Iterable[Callable[[], Result]]) -> AsyncIterator[Batch[Result]]:
        """No worker is taken before the first result is asked for. Leaving the block before the last kills it."""
        batch = Batch(self, jobs)
        try:
            yield batch
        finally:
            await batch.let_go()

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _take(self) -> trio.Process:
        await self._slots.acquire()
        try:
            self._idle = [worker for worker in self._idle if worker.poll() is None]
            return self._idle.pop() if self._idle else await _start_worker()
        except BaseException:
            self._slots.release()
            raise

    async def _give_back(self, worker: trio.Process, is_idle: bool) -> None:
        self._slots.release()
        if is_idle:
            self._idle.append(worker)
        else:
            await _end(worker)


class Batch(Generic[Result]):
    """Jobs that share one trip to a worker. If one overwhelms it, the rest go to another."""

    def __init__(self, workers: Workers, jobs: Iterable[Callable[[], Result]]) -> None:
        self._workers, self._jobs = workers, deque(jobs)
        self._worker: trio.Process | None = None
        self._received = bytearray()

    async def next(self) -> Done[Result]:
        is_new = self._worker is None
        self._worker = worker = self._worker or await self._workers._take()
        assert worker.stdio
        with trio.fail_after(WALL_SECONDS):
            if is_new:
                await worker.stdio.send_all(_framed(pickle.dumps((list(self._jobs), CPU_SECONDS))))
            reply = await self._read(worker.stdio)
        if reply is None:
            await self.let_go()
            if worker.returncode not in _OVERWHELMED:
                raise EOFError("a compiler worker has died")
        self._jobs.popleft()
        if reply is None:
            return Done(None, CPU_SECONDS, 0)
        result, seconds = await trio.to_thread.run_sync(pickle.loads, reply)
        return Done(result, seconds, len(reply))

    async def let_go(self) -> None:
        if worker := self._worker:
            self._worker, self._received = None, bytearray()
            await self._workers._give_back(worker, is_idle=not self._jobs)

    async def _read(self, stream: trio.abc.ReceiveStream) -> bytes | None:
        data = self._received
        while len(data) < (end := 8 + int.from_bytes(data[:8], "little")):
            if not (more := await stream.receive_some()):
                return None
            data += more
        self._received = data[end:]
        return bytes(data[8:end])


async def _start_worker() -> trio.Process:
    command = [sys.executable, "-P", "-m", __name__]
    # Its own session keeps Ctrl-C away from it. It ends when its input closes.
    return await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )


async def _end(worker: trio.Process) -> None:
    assert worker.stdio
    worker.kill()
    with trio.CancelScope(shield=True):
        await worker.stdio.aclose()
        await worker.wait()


def _framed(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data


def _do(job: Callable[[], object], most_seconds: float) -> bytes:
    # CPU time, so that a busy machine refuses nothing that an idle one takes. The signal ends the process.
    signal.setitimer(signal.ITIMER_PROF, most_seconds)
    began = time.process_time()
    try:
        result = job()
    except InvalidRequest as error:
        result = error
    reply = pickle.dumps((result, time.process_time() - began))
    signal.setitimer(signal.ITIMER_PROF, 0)
    return reply


def _work() -> None:
    questions, replies = sys.stdin.buffer, sys.stdout.buffer
    while header := questions.read(8):
        jobs, most_seconds = pickle.loads(questions.read(int.from_bytes(header, "little")))
        for job in jobs:
            reply = _do(job, most_seconds)
            try:
                replies.write(_framed(reply))
                replies.flush()
            except BrokenPipeError:
                os._exit(0)


if __name__ == "__main__":
    _work()

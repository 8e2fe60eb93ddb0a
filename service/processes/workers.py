"""A pool of worker processes, in which a costly compilation can be killed and does not hold the front end's GIL.

`python -m service.processes.workers` is a worker. It takes a list of jobs, and replies to each as soon as it is done.
Requests and replies are pickles behind an 8-byte length.
"""

from __future__ import annotations

import io
import os
import pickle
import resource
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import trio

from service.shares import Turns
from stopping import InvalidRequest

WORKERS = 4
# What a worker may take beyond the memory that it starts with.
MEMORY_BYTES = 256 << 20
# For one job.
CPU_SECONDS = 5
WALL_SECONDS = 60
LIMITS = f"the limits are {CPU_SECONDS} s and {MEMORY_BYTES >> 20} MiB"

Result = TypeVar("Result")
_OVERWHELMED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)


class Done(NamedTuple, Generic[Result]):
    # None if the job ran out of CPU time, memory or stack.
    result: Result | InvalidRequest | None
    seconds: float
    # The size of the pickled result.
    size: int


class Workers:
    def __init__(self) -> None:
        self._idle: list[trio.Process] = []
        self._turns = Turns(WORKERS)

    @asynccontextmanager
    async def batch(self, jobs: Iterable[Callable[[], Result]], caller: str) -> AsyncIterator[Batch[Result]]:
        """Run `jobs` in order, from the first `Batch.next`.

        Leaving the block before the last result kills the worker.
        """
        batch = Batch(self, jobs, caller)
        try:
            yield batch
        finally:
            await batch.let_go()

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _take(self) -> trio.Process:
        self._idle = [worker for worker in self._idle if worker.poll() is None]
        return self._idle.pop() if self._idle else await _start_worker()

    async def _give_back(self, worker: trio.Process, is_idle: bool) -> None:
        if is_idle:
            self._idle.append(worker)
        else:
            await _end(worker)


class Batch(Generic[Result]):
    """Jobs that are sent to a worker together. If one exceeds a limit and kills the worker, the rest go to another."""

    def __init__(self, workers: Workers, jobs: Iterable[Callable[[], Result]], caller: str) -> None:
        self._workers, self._jobs, self._caller = workers, deque(jobs), caller
        self._slot = AsyncExitStack()
        self._worker: trio.Process | None = None
        self._received = bytearray()

    async def next(self) -> Done[Result]:
        if is_new := self._worker is None:
            await self._slot.enter_async_context(self._workers._turns.taken(self._caller))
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
        result, seconds = await trio.to_thread.run_sync(pickle.load, _InFrames(reply))
        return Done(result, seconds, len(reply))

    async def let_go(self) -> None:
        async with self._slot:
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


class _InFrames(io.BytesIO):
    """Makes the unpickler call Python code for every 64 KiB, so that it can release the GIL."""

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size)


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
        reply = _framed(pickle.dumps((_result(job), time.process_time() - began)))
    except MemoryError:
        # Out of memory, Python raises where Rust aborts. Die in both cases, so that the parent sees a limit was hit.
        signal.raise_signal(signal.SIGPROF)
        raise
    signal.setitimer(signal.ITIMER_PROF, 0)
    return reply


def _result(job: Callable[[], object]) -> object:
    try:
        return job()
    except InvalidRequest as error:
        return error


def _cap_memory() -> None:
    """Cap the address space at its present size plus `MEMORY_BYTES`. Only Linux enforces this.

    A fixed cap would not do, since libraries reserve address space in proportion to the number of cores.
    """
    with suppress(FileNotFoundError):
        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
        given = resource.getrlimit(resource.RLIMIT_AS)[0]
        most = most if given == resource.RLIM_INFINITY else min(most, given)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        # An abort is how a job reports that it is out of memory, so it should leave no core dump.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _work() -> None:
    _cap_memory()
    questions, replies = sys.stdin.buffer, sys.stdout.buffer
    while header := questions.read(8):
        jobs, most_seconds = pickle.loads(questions.read(int.from_bytes(header, "little")))
        for job in jobs:
            reply = _do(job, most_seconds)
            try:
                replies.write(reply)
                replies.flush()
            except BrokenPipeError:
                os._exit(0)


if __name__ == "__main__":
    _work()

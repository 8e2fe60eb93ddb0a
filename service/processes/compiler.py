"""Compiling patterns and formats in worker processes, where a costly one holds no GIL of ours and can be killed.

`python -m service.processes.compiler` is a worker. Requests and replies are pickles behind an 8-byte length.
"""

from __future__ import annotations

import copy
import os
import pickle
import signal
import subprocess
import sys
from collections import OrderedDict

import trio

from stopping import Format, InvalidRequest, Rules
from stopping.errors import invalid
from stopping.request import Compiled, compile_rules

WORKERS = 4
CPU_SECONDS = 5
WALL_SECONDS = 60
MOST_CACHED_BYTES = 16 << 20

_OVERWHELMED = (-signal.SIGPROF, -signal.SIGSEGV, -signal.SIGABRT)
_Key = tuple[tuple[str, ...], Format | None]


class Compiler:
    def __init__(self) -> None:
        self._idle: list[trio.Process] = []
        self._slots = trio.CapacityLimiter(WORKERS)
        self._cache: OrderedDict[_Key, tuple[Compiled | InvalidRequest, int]] = OrderedDict()
        self._cached_bytes = 0
        self._under_way: dict[_Key, trio.Event] = {}

    async def compile(self, rules: Rules) -> Compiled:
        """Raises `InvalidRequest`. If this is cancelled, the worker is killed."""
        if not (rules.stop_patterns or rules.format):
            return Compiled()
        key = (rules.stop_patterns, rules.format)
        while key in self._under_way:
            await self._under_way[key].wait()
        if key in self._cache:
            self._cache.move_to_end(key)
            result = self._cache[key][0]
        else:
            self._under_way[key] = trio.Event()
            try:
                result = await self._compile(key)
            finally:
                self._under_way.pop(key).set()
        if isinstance(result, InvalidRequest):
            # A copy, or the cache would keep every caller's traceback.
            raise copy.copy(result)
        return result

    async def aclose(self) -> None:
        while self._idle:
            await _end(self._idle.pop())

    async def _compile(self, key: _Key) -> Compiled | InvalidRequest:
        question = pickle.dumps(key)
        async with self._slots:
            reply = await self._ask(question)
        field = f"format.{key[1].kind}" if key[1] else "stopping.stop_patterns"
        too_costly = invalid(field, f" is too costly to compile (the limit is {CPU_SECONDS} s): simplify it")
        result: Compiled | InvalidRequest = (
            too_costly if reply is None else await trio.to_thread.run_sync(pickle.loads, reply)
        )
        size = len(question) + len(reply or b"")
        self._cache[key] = (result, size)
        self._cached_bytes += size
        while self._cached_bytes > MOST_CACHED_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return result

    async def _ask(self, question: bytes) -> bytes | None:
        """None if the worker ran out of CPU time or stack."""
        self._idle = [worker for worker in self._idle if worker.poll() is None]
        worker = self._idle.pop() if self._idle else await _start_worker()
        assert worker.stdio
        try:
            with trio.fail_after(WALL_SECONDS):
                await worker.stdio.send_all(_framed(question))
                data = bytearray()
                while len(data) < 8 + int.from_bytes(data[:8], "little"):
                    if not (more := await worker.stdio.receive_some()):
                        raise EOFError("a compiler worker has died")
                    data += more
        except BaseException as error:
            await _end(worker)
            if isinstance(error, EOFError) and worker.returncode in _OVERWHELMED:
                return None
            raise
        self._idle.append(worker)
        return bytes(data[8:])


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


def _work() -> None:
    questions, replies = sys.stdin.buffer, sys.stdout.buffer
    while header := questions.read(8):
        key = pickle.loads(questions.read(int.from_bytes(header, "little")))
        # CPU time, so that a busy machine refuses nothing that an idle one takes. The signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            reply = pickle.dumps(compile_rules(*key))
        except InvalidRequest as error:
            reply = pickle.dumps(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        try:
            replies.write(_framed(reply))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)


if __name__ == "__main__":
    _work()

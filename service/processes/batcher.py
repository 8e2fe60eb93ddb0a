"""Starting and ending the batcher's process."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from pathlib import Path

import trio

from actors.messages import LoadFailed, Loading, Ready
from actors.wire import Wire
from service.errors import CannotStart
from service.settings import Settings

log = logging.getLogger("stopline")

_ENGINE_SETTINGS = (
    "backend",
    "device",
    "dtype",
    "threads",
    "max_context",
    "kv_cache_tokens",
    "step_tokens",
    "max_running",
    "prefix_caching",
    "trust_remote_code",
    "quantize",
    "kv_cache_dtype",
)
# torch's threads meet after each of a step's thousand operations, and by default spin for milliseconds as they wait.
# Beside a busy process, one then spins on the very core that the other needs, and a step takes ten times as long.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}


class BatcherProcess:
    def __init__(self, process: trio.Process, wire: Wire) -> None:
        self._process, self.wire = process, wire

    async def wait_until_ready(self) -> Ready:
        async for frame in self.wire:
            for message in frame:
                match message:
                    case Loading(news):
                        level = logging.WARNING if news.startswith("warning: ") else logging.INFO
                        log.log(level, "%s", news.removeprefix("warning: "))
                    case LoadFailed(cause):
                        raise CannotStart(cause)
                    case Ready():
                        return message
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            raise CannotStart("the batcher was killed while it loaded the model, most likely for lack of memory")
        raise CannotStart(f"the batcher exited with status {status} while it loaded the model")


@asynccontextmanager
async def open_batcher(path: Path, settings: Settings, adapter: Path | None = None) -> AsyncIterator[BatcherProcess]:
    """However the block ends, the process is gone after it."""
    options = engine_options(path, settings, adapter)
    ours, theirs = socket.socketpair()
    # -P: a folder named `engine` or `actors` where the operator stands is not ours.
    command = [sys.executable, "-P", "-m", "actors.batcher_main", str(theirs.fileno()), json.dumps(options)]
    with _into_log() if settings.log_format == "json" else nullcontext() as output:
        with theirs:
            process = await trio.lowlevel.open_process(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=batcher_environment(os.environ),
            )
        try:
            async with Wire(trio.SocketStream(trio.socket.from_stdlib_socket(ours))) as wire:
                yield BatcherProcess(process, wire)
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


def engine_options(path: Path, settings: Settings, adapter: Path | None = None) -> dict[str, object]:
    # A limit on the wait for a first token says that it matters more than the gaps after it.
    derived = {"path": str(path), "short_steps": settings.max_wait is None, "adapter": adapter and str(adapter)}
    return derived | {name: getattr(settings, name) for name in _ENGINE_SETTINGS}


def batcher_environment(own: Mapping[str, str]) -> dict[str, str]:
    """An operator who says how threads are to wait has the last word."""
    waiting = {} if own.keys() & _BRIEF_SPINNING.keys() else _BRIEF_SPINNING
    return {**own, **waiting, "HF_HUB_OFFLINE": "1"}


@contextmanager
def _into_log() -> Iterator[int]:
    """A file descriptor whose lines become log records: libraries' warnings, and a crash's traceback."""
    source, sink = os.pipe()

    def copy() -> None:
        with open(source, encoding="utf-8", errors="replace") as lines:
            for line in filter(None, map(str.rstrip, lines)):
                log.warning("%s", line, extra={"fields": {"source": "batcher"}})

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield sink
    finally:
        os.close(sink)
        thread.join(0.5)

"""Starts a process that holds the model (the batcher or a rank), with its environment and its log output."""

from __future__ import annotations

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext

import trio

from service.settings import Settings

log = logging.getLogger("stopline")

# torch's threads synchronize after each of a step's thousand operations, and by default spin for milliseconds as they
# wait. Beside a busy process, one then spins on the core that another needs, and a step takes ten times as long.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}


@asynccontextmanager
async def open_module(
    module: str, arguments: list[str], files: list[int], settings: Settings
) -> AsyncIterator[trio.Process]:
    """Run `python -m module`, passing it the descriptors in `files`. However the block ends, the process is killed."""
    # -P keeps a folder named `engine` or `actors` in the working directory from shadowing ours.
    command = [sys.executable, "-P", "-m", module, *arguments]
    with _into_log() if settings.log_format == "json" else nullcontext() as output:
        process = await trio.lowlevel.open_process(
            command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=files,
            env=batcher_environment(os.environ),
        )
        try:
            yield process
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()


def as_stream(connection: socket.socket) -> trio.SocketStream:
    return trio.SocketStream(trio.socket.from_stdlib_socket(connection))


def log_news(news: str) -> None:
    log.log(logging.WARNING if news.startswith("warning: ") else logging.INFO, "%s", news.removeprefix("warning: "))


def batcher_environment(own: Mapping[str, str]) -> dict[str, str]:
    """The child's environment. If the operator has set either of OpenMP's waiting variables, ours are left out."""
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

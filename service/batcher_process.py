"""Starting and ending the batcher's process."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from actors.messages import Loading, Ready, Refused
from actors.wire import Wire
from service.errors import CannotStart
from service.settings import Settings

log = logging.getLogger("stopline")

_ENGINE_SETTINGS = (
    "backend",
    "device",
    "threads",
    "max_context",
    "kv_cache_tokens",
    "step_tokens",
    "max_running",
    "prefix_caching",
    "trust_remote_code",
)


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
                    case Refused(cause):
                        raise CannotStart(cause)
                    case Ready():
                        return message
        status = await self._process.wait()
        if status == -signal.SIGKILL:
            raise CannotStart("the batcher was killed while it loaded the model, most likely for lack of memory")
        raise CannotStart(f"the batcher exited with status {status} while it loaded the model")


@asynccontextmanager
async def open_batcher(folder: Path, settings: Settings) -> AsyncIterator[BatcherProcess]:
    """However the block ends, the process is gone after it."""
    options = {"folder": str(folder)} | {name: getattr(settings, name) for name in _ENGINE_SETTINGS}
    ours, theirs = socket.socketpair()
    # -P: a folder named `engine` or `actors` where the operator stands is not ours.
    command = [sys.executable, "-P", "-m", "actors.batcher_main", str(theirs.fileno()), json.dumps(options)]
    with theirs:
        process = await trio.lowlevel.open_process(
            command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
    try:
        async with Wire(trio.SocketStream(trio.socket.from_stdlib_socket(ours))) as wire:
            yield BatcherProcess(process, wire)
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()

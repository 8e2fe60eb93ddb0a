"""Starting and ending the batcher's process."""

from __future__ import annotations

import json
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from actors.messages import LoadFailed, Loading, Ready
from actors.wire import Wire
from service.errors import CannotStart
from service.processes.ranks import LeadersWire, open_ranks
from service.processes.starting import as_stream, log_news, open_module
from service.settings import Settings

_ENGINE_SETTINGS = (
    "backend",
    "device",
    "dtype",
    "tensor_parallel",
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


class BatcherProcess:
    def __init__(self, process: trio.Process, wire: Wire) -> None:
        self._process, self.wire = process, wire

    async def wait_until_ready(self) -> Ready:
        """Log the batcher's progress until the model is loaded. Raises `CannotStart`."""
        async for frame in self.wire:
            for message in frame:
                match message:
                    case Loading(news):
                        log_news(news)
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
    """Start the batcher, or all of this server's ranks. However the block ends, they are gone after it."""
    options = engine_options(path, settings, adapter)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        if settings.tensor_parallel > 1:
            async with open_ranks(options, settings, theirs) as ranks, LeadersWire(ours, ranks) as leaders:
                yield BatcherProcess(ranks.processes[0], leaders)
            return
        arguments = [str(theirs.fileno()), json.dumps(options)]
        async with open_module("actors.batcher_main", arguments, [theirs.fileno()], settings) as process:
            theirs.close()
            async with Wire(as_stream(ours)) as wire:
                yield BatcherProcess(process, wire)


def engine_options(path: Path, settings: Settings, adapter: Path | None = None) -> dict[str, object]:
    # Short steps smooth the streams but slow prefill. With --max-wait, time to first token is what matters more.
    derived = {"path": str(path), "short_steps": settings.max_wait is None, "adapter": adapter and str(adapter)}
    return derived | {name: getattr(settings, name) for name in _ENGINE_SETTINGS}

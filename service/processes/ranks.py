"""Starts, watches and ends this server's tensor-parallel ranks. When one is lost, all are killed."""

from __future__ import annotations

import json
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from typing import Any

import trio

from actors.link import BatcherLost
from actors.messages import SILENCE, SILENCE_WHILE_LOADING, Beat, Loading, Stopped
from actors.wire import BadFrame, Wire
from service.processes.placement import Placement, read_placement
from service.processes.starting import as_stream, log_news, open_module
from service.settings import Settings
from stopline import __version__

log = logging.getLogger("stopline")


class RankProcesses:
    def __init__(self) -> None:
        self.processes: list[trio.Process] = []
        self.serving, self._lost = trio.Event(), trio.Event()
        self._cause = ""
        self._warnings: set[str] = set()

    async def wait_until_lost(self) -> str:
        await self._lost.wait()
        return self._cause

    async def watch(self, rank: int, process: trio.Process, wire: Wire) -> None:
        cause = await self._listen(rank, process, wire)
        self._cause = self._cause or cause
        for each in self.processes:
            each.kill()
        self._lost.set()

    async def _listen(self, rank: int, process: trio.Process, wire: Wire) -> str:
        """Returns why the rank is lost."""
        patience = SILENCE_WHILE_LOADING
        with trio.move_on_after(patience) as scope:
            with suppress(trio.BrokenResourceError, BadFrame):
                async for frame in wire:
                    for message in frame:
                        match message:
                            case Beat(serving=True):
                                patience = SILENCE
                                self.serving.set()
                            case Loading(news):
                                self._note(news, first=process is self.processes[0])
                            case Stopped(cause):
                                return cause
                    scope.deadline = trio.current_time() + patience
            if (status := await process.wait()) == -signal.SIGKILL:
                return f"rank {rank} was killed, perhaps for lack of memory"
            return f"rank {rank} has exited with status {status}"
        return f"rank {rank} has been silent for {patience:g} s"

    def _note(self, news: str, first: bool) -> None:
        """Log the first rank's progress, and each warning once, since all ranks say much the same."""
        if not news.startswith("warning: "):
            if first:
                log_news(news)
        elif news not in self._warnings:
            self._warnings.add(news)
            log_news(news)


class LeadersWire(Wire):
    """The wire to rank 0. When it closes, `receive` raises `BatcherLost` with the reason why a rank was lost."""

    def __init__(self, connection: socket.socket, ranks: RankProcesses) -> None:
        super().__init__(as_stream(connection))
        self._ranks = ranks

    async def receive(self) -> Sequence[Any]:
        try:
            return await super().receive()
        except (trio.EndOfChannel, trio.BrokenResourceError):
            raise BatcherLost(await self._ranks.wait_until_lost()) from None


@asynccontextmanager
async def open_ranks(
    options: dict[str, object], settings: Settings, batchers_end: socket.socket | None = None
) -> AsyncIterator[RankProcesses]:
    """Rank 0 takes `batchers_end`, which is closed here. However the block ends, the processes are gone after it."""
    ranks, size = RankProcesses(), settings.tensor_parallel
    async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
        with ExitStack() as handed_over:
            if batchers_end:
                handed_over.enter_context(batchers_end)
            if placement := read_placement(settings, os.environ):
                placements, listener = [placement], None
            else:
                # Opened here, so that nobody can take the port before the leader starts.
                server = handed_over.enter_context(socket.create_server(("127.0.0.1", 0)))
                placements = [Placement(rank, size, rank, *server.getsockname()) for rank in range(size)]
                listener = server.fileno()
            for each in placements:
                ours, theirs = socket.socketpair()
                wire = await stack.enter_async_context(Wire(as_stream(ours)))
                files, place, more = [handed_over.enter_context(theirs).fileno()], asdict(each), []
                if batchers_end and not each.rank:
                    files += filter(None, (batchers_end.fileno(), listener))
                    place["listener"], more = listener, [str(batchers_end.fileno())]
                arguments = [str(files[0]), json.dumps(options), json.dumps(place), __version__, *more]
                process = await stack.enter_async_context(open_module("actors.rank_main", arguments, files, settings))
                ranks.processes.append(process)
                nursery.start_soon(ranks.watch, each.rank, process, wire)
        yield ranks
        nursery.cancel_scope.cancel()

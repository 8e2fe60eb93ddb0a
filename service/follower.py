"""Runs a tensor-parallel server whose RANK is not 0. It takes no calls, and runs its rank until the leader exits."""

from __future__ import annotations

import logging
import signal
from collections.abc import AsyncIterator

import trio

from service.errors import CannotStart
from service.http.exchange import Exchange
from service.http.server import serve_http
from service.model.files import find_files
from service.network.ports import listen
from service.processes.batcher import engine_options
from service.processes.placement import Placement
from service.processes.ranks import open_ranks
from service.settings import Settings
from service.telemetry.logs import first_fault

log = logging.getLogger("stopline")

# Added to the drain's length, since the leader may get its SIGTERM later, and must then send its last replies.
SPARE_SECONDS = 8


def follow(settings: Settings, placement: Placement) -> int:
    """Returns the exit status."""
    status = 0
    try:
        trio.run(_Follower(settings, placement).run)
    except* CannotStart as faults:
        log.error("%s", first_fault(faults))
        status = 1
    return status


class _Follower:
    def __init__(self, settings: Settings, placement: Placement) -> None:
        self._settings, self._placement = settings, placement
        self._ready, self._draining = False, trio.Event()

    async def run(self) -> None:
        settings = self._settings
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                # Several ranks may share a host, and its port.
                if settings.probe_port and not self._placement.local_rank:
                    listener = listen("--probe-port", settings.host, settings.probe_port)
                    nursery.start_soon(serve_http, self._answer_probe, listener, None, settings, self._draining)
                nursery.start_soon(self._obey, signals, nursery.cancel_scope)
                await self._keep_rank()
                nursery.cancel_scope.cancel()

    async def _keep_rank(self) -> None:
        settings = self._settings
        files = await trio.to_thread.run_sync(find_files, settings, abandon_on_cancel=True)
        async with open_ranks(engine_options(files.model, settings, files.adapter), settings) as ranks:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._note_readiness, ranks.serving)
                cause = await ranks.wait_until_lost()
                nursery.cancel_scope.cancel()
            if not self._draining.is_set():
                raise CannotStart(cause)
            log.info("%s", cause)

    async def _note_readiness(self, serving: trio.Event) -> None:
        await serving.wait()
        self._ready = True
        log.info("ready: rank %d of %d", self._placement.rank, self._placement.size)

    async def _obey(self, signals: AsyncIterator[int], everything: trio.CancelScope) -> None:
        """All of a group's pods get SIGTERM at once, and the leader needs every rank to finish its calls."""
        if await anext(signals) == signal.SIGTERM and self._ready:
            log.info("draining: waiting for the leader to exit")
            self._draining.set()
            with trio.move_on_after(self._settings.drain_delay + self._settings.drain_grace + SPARE_SECONDS):
                await anext(signals)
        log.info("shutting down")
        everything.cancel()

    async def _answer_probe(self, exchange: Exchange) -> None:
        if exchange.path not in ("/live", "/health"):
            await exchange.respond(404, "text/plain", b"not found: the routes are /live, /health\n")
        elif exchange.path == "/live" or (self._ready and not self._draining.is_set()):
            await exchange.respond(200, "text/plain", b"ok\n")
        else:
            await exchange.respond(503, "text/plain", b"not ready\n")

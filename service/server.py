"""Runs the server: opens its ports, loads the model, serves calls, and drains them at shutdown."""

from __future__ import annotations

import gc
import logging
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from actors.link import BatcherLost, Link
from service import heap
from service.calls.admission import Admission
from service.calls.dispatcher import Dispatcher
from service.calls.memory import Memory
from service.calls.writers import Writers
from service.errors import CannotStart
from service.grpc.methods import GenerationService
from service.grpc.server import GrpcServer
from service.http.router import Router
from service.http.server import serve_http
from service.model.checkpoint import read_checkpoint, read_json
from service.model.files import find_files
from service.model.loaded import assemble
from service.model.sampling import describe_defaults
from service.network.callers import Callers
from service.network.ports import address, listen
from service.network.tls import read_tls
from service.processes import bridge
from service.processes.batcher import BatcherProcess, open_batcher
from service.processes.compiler import Compiler
from service.settings import Settings
from service.telemetry.logs import first_fault
from service.telemetry.metrics import Metrics
from service.telemetry.records import Records

log = logging.getLogger("stopline")
Result = TypeVar("Result")

# How long the last replies may take to reach their callers.
FLUSH_SECONDS = 2


def serve(settings: Settings, held_port: socket.socket) -> int:
    """Serve until a signal or a fault, and return the exit status.

    `held_port` listens on the gRPC port, and is closed just before gRPC binds that port.
    """
    # While a thread runs Python, the event loop waits this long each time that it wants the GIL back.
    sys.setswitchinterval(0.0005)
    # llguidance recurses through 6 MiB of stack, which is more than some platforms give a thread.
    threading.stack_size(16 << 20)
    heap.return_large_blocks_at_once()
    return bridge.run(partial(_main, settings, held_port))


async def _main(settings: Settings, held_port: socket.socket) -> int:
    status = 0
    try:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with trio.open_nursery() as nursery:
                try:
                    await _Server(settings, nursery, held_port).run(signals)
                finally:
                    nursery.cancel_scope.cancel()
    except* (CannotStart, BatcherLost) as faults:
        log.error("%s", first_fault(faults))
        status = 1
    except* Exception:
        log.exception("a fault in the server")
        status = 1
    return status


class _Server:
    def __init__(self, settings: Settings, nursery: trio.Nursery, held_port: socket.socket) -> None:
        self._find_files = partial(find_files, settings)
        # With an adapter, the model is served under the adapter's name, so a request for the base model is refused.
        name, *aliases = settings.served_model_name or [settings.adapter or settings.model]
        settings = replace(settings, model=name, model_aliases=(*aliases, *settings.model_aliases))
        self._settings, self._nursery = settings, nursery
        self._link, self._compiler = Link(), Compiler()
        admission = Admission(settings, self._link)
        memory = Memory(settings.request_memory)
        self._metrics = Metrics(self._link, lambda: admission.waiting_tokens)
        self._metrics.request_memory.set_function(lambda: memory.held)
        self._records = Records(settings, self._metrics)
        self._dispatcher = Dispatcher(
            nursery, self._link, self._compiler, admission, memory, self._records, settings.stall_timeout
        )
        callers, tls, writers = Callers(settings.token_file), read_tls(settings), Writers()
        # Ports open before the model loads, so that a taken port fails at once and probes are answered meanwhile.
        self._http = Router(self._dispatcher, callers, writers, self._metrics, settings)
        listener = listen("--http-port", settings.host, settings.http_port)
        self._http_port = listener.getsockname()[1]
        self._draining, http_tls = trio.Event(), tls.for_http if tls else None
        nursery.start_soon(serve_http, self._http.everything, listener, http_tls, settings, self._draining)
        if settings.probe_port:
            listener = listen("--probe-port", settings.host, settings.probe_port)
            nursery.start_soon(serve_http, self._http.probes, listener, None, settings, self._draining)
        service = GenerationService(self._dispatcher, nursery, callers, writers, self._metrics, settings)
        held_port.close()
        self._grpc = GrpcServer(service, settings, tls.for_grpc if tls else None)

    async def run(self, signals: AsyncIterator[int]) -> None:
        await self._grpc.start()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._load_and_serve_or_say_why)
                if await anext(signals) == signal.SIGTERM and self._http.ready:
                    await self._drain_unless_interrupted(signals)
                await self._finish_calls()
                nursery.cancel_scope.cancel()
        finally:
            with trio.CancelScope(shield=True):
                self._dispatcher.fail_all("the server is shutting down")
                flushed = trio.current_time() + FLUSH_SECONDS
                await self._grpc.stop(FLUSH_SECONDS)
                with trio.move_on_at(flushed):
                    await self._http.wait_until_idle()
                await self._compiler.aclose()
                with trio.move_on_after(FLUSH_SECONDS):
                    await _in_thread(self._records.close)

    async def _load_and_serve_or_say_why(self) -> None:
        try:
            await self._load_and_serve()
        except* (CannotStart, BatcherLost) as faults:
            # The cause may name the operator's files, so only callers on this machine are told it.
            is_local = self._settings.host in ("127.0.0.1", "::1", "localhost")
            cause = first_fault(faults) if is_local else "the server's log has the cause"
            with trio.move_on_after(FLUSH_SECONDS):
                await self._dispatcher.fail_to_load(f"the model failed to load: {cause}")
            raise

    async def _load_and_serve(self) -> None:
        settings = self._settings
        files = await _in_thread(self._find_files)
        path, adapter = files.model, files.adapter
        for warning in files.warnings:
            log.warning("%s", warning)
        if not path.is_file():
            read_json(path / "config.json", required=True)
        async with open_batcher(path, settings, adapter) as batcher:
            checkpoint = await _in_thread(
                read_checkpoint, path, settings.trust_remote_code, settings.chat_template, adapter
            )
            loaded = await _in_thread(assemble, checkpoint, await batcher.wait_until_ready(), settings)
            pieces = loaded.model.vocabulary.pieces
            spelled = [f"{token} {pieces[token].decode(errors='replace')!r}" for token in loaded.end_token_sources]
            log.info("end tokens: %s", ", ".join(spelled) or "none, so only stops and limits end a generation")
            log.info("sampling defaults: %s", describe_defaults(loaded.default_sampling, settings.sampling_defaults))
            self._metrics.blocks = loaded.engine.blocks
            self._dispatcher.serve(loaded)
            # Otherwise each full garbage collection would walk the vocabulary, and pause every stream.
            gc.freeze()
            # Reading a large vocabulary leaves 100 MB free in the heap.
            heap.return_free_pages()
            # Collect less often: a step makes many short-lived messages, and they have no cycles.
            gc.set_threshold(20_000)
            await self._set_ready(True)
            ports = (address(settings.host, port) for port in (self._grpc.port, self._http_port))
            log.info("ready: %s on gRPC %s and HTTP %s", settings.model, *ports)
            await self._carry_messages(batcher)

    async def _carry_messages(self, batcher: BatcherProcess) -> None:
        try:
            await self._link.run(batcher.wire, batcher.wire, self._settings.step_timeout)
        except BatcherLost as error:
            self._dispatcher.fail_all(str(error))
            await self._set_ready(False)
            raise

    async def _drain_unless_interrupted(self, signals: AsyncIterator[int]) -> None:
        async def drain() -> None:
            log.info("draining")
            await self._set_ready(False)
            # Kubernetes sends the signal before it has stopped routing calls here.
            await trio.sleep(self._settings.drain_delay)
            self._dispatcher.refuse_new_calls("the server is shutting down")
            with trio.move_on_after(self._settings.drain_grace):
                await self._dispatcher.wait_until_idle()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(drain)
            await anext(signals)
            nursery.cancel_scope.cancel()

    async def _finish_calls(self) -> None:
        log.info("shutting down")
        self._dispatcher.refuse_new_calls("the server is shutting down")
        await self._set_ready(False)
        self._dispatcher.finish_all()
        with trio.move_on_after(FLUSH_SECONDS):
            await self._dispatcher.wait_until_idle()

    async def _set_ready(self, ready: bool) -> None:
        self._http.ready = ready
        if not ready:
            self._draining.set()
        await self._grpc.set_ready(ready)


async def _in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    return await trio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)

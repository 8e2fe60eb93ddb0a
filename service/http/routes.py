"""What each path answers."""

from __future__ import annotations

import time
from functools import partial

import trio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.calls.dispatcher import Dispatcher, here_or_in_thread
from service.calls.writers import Writers
from service.errors import CallError, Status, log_fault
from service.http.choices import JSON, Choices
from service.http.errors import Refusal, error_body, error_headers, error_status
from service.http.exchange import Exchange
from service.http.replies import Json, encode, event
from service.http.requests import read_order, unknown_model
from service.network.callers import Caller, Callers
from service.settings import Settings
from service.telemetry.metrics import Metrics
from stopping.errors import excerpt

PROBES = ("/health", "/live", "/metrics")
MODELS, COMPLETIONS, CHAT = "/v1/models", "/v1/completions", "/v1/chat/completions"
LIGHT_BODY_BYTES = 4096


class Routes:
    def __init__(
        self, front: Dispatcher, callers: Callers, writers: Writers, metrics: Metrics, settings: Settings
    ) -> None:
        self.ready = False
        self._front, self._callers, self._writers, self._metrics = front, callers, writers, metrics
        self._models = tuple(dict.fromkeys((settings.model, *settings.model_aliases)))
        self._max_requests, self._created = settings.max_requests, int(time.time())
        self._open, self._idle = 0, trio.Event()

    async def probes(self, exchange: Exchange) -> None:
        """All that the probe port has."""
        if exchange.path not in PROBES:
            await exchange.respond(404, "text/plain", f"not found: the routes are {', '.join(PROBES)}\n".encode())
        elif exchange.method not in ("GET", "HEAD"):
            await exchange.respond(405, "text/plain", b"use GET\n", {"allow": "GET, HEAD"})
        elif exchange.path == "/metrics":
            await exchange.respond(200, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._metrics.registry))
        elif self.ready or exchange.path == "/live":
            await exchange.respond(200, "text/plain", b"ok\n")
        else:
            await exchange.respond(503, "text/plain", b"not ready\n")

    async def everything(self, exchange: Exchange) -> None:
        if exchange.path in PROBES:
            await self.probes(exchange)
            return
        # A caller with a kept connection would otherwise go on coming to a server that is draining.
        exchange.last |= not self.ready
        self._open += 1
        try:
            await self._answer(exchange)
        except CallError as error:
            await _fail(exchange, error)
        except Exception:
            await _fail(exchange, log_fault())
        finally:
            self._open -= 1
            self._idle.set()

    async def wait_until_idle(self) -> None:
        while self._open:
            self._idle = trio.Event()
            await self._idle.wait()

    async def _answer(self, exchange: Exchange) -> None:
        path = exchange.path.removesuffix("/")
        lists = f"{path}/".startswith(f"{MODELS}/")
        method = "GET" if lists else "POST"
        if not (lists or path in (COMPLETIONS, CHAT)):
            routes = ", ".join((COMPLETIONS, CHAT, MODELS, *PROBES))
            raise Refusal(f"there is no route {excerpt(exchange.path)}: the routes are {routes}", 404, "unknown_url")
        if exchange.method != method:
            refusal = Refusal(f"this route takes {method}", 405, "method_not_allowed")
            await exchange.respond(405, JSON, encode(error_body(refusal)), {"allow": method})
        elif lists:
            with self._metrics.counting_refusals():
                self._identify(exchange)
            await exchange.respond(200, JSON, encode(self._describe(path[len(MODELS) + 1 :])))
        else:
            await self._generate(exchange, chat=path == CHAT)

    async def _generate(self, exchange: Exchange, chat: bool) -> None:
        with self._metrics.counting_refusals():
            caller = self._identify(exchange)
            # The front counts a call only from its start to its Finish, and a request is open for longer at both ends.
            if self._open > 2 * self._max_requests:
                raise CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {self._open} requests are open", 1)
            self._front.check_room()
            body = await exchange.read_body()
            read = partial(read_order, body, chat, self._models, self._max_requests)
            order = await here_or_in_thread(len(body) <= LIGHT_BODY_BYTES, read)
            self._front.check_room(calls=len(order.starts))
        with Choices(order, caller, self._front, self._writers) as choices:
            await choices.answer(exchange)

    def _identify(self, exchange: Exchange) -> Caller:
        return self._callers.identify(exchange.headers, exchange.connection.certificate_name())

    def _describe(self, name: str) -> Json:
        context = self._front.served.model.context
        about = {"object": "model", "created": self._created, "owned_by": "stopline", "max_model_len": context}
        if not name:
            return {"object": "list", "data": [{"id": model} | about for model in self._models]}
        if name not in self._models:
            raise unknown_model(name, self._models)
        return {"id": name} | about


async def _fail(exchange: Exchange, error: CallError) -> None:
    """A stream that has begun gets the error as its last event, with no `[DONE]` after it."""
    if exchange.begun:
        await exchange.write(event(error_body(error)))
    else:
        await exchange.respond(error_status(error), JSON, encode(error_body(error)), error_headers(error))

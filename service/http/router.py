"""The route table, and what every route shares: authentication, the limit on open requests, and failing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import trio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from service.calls.counting import Counted
from service.calls.dispatcher import Dispatcher
from service.calls.memory import HELD_A_MESSAGE_BYTE, Hold, Use
from service.calls.writers import Writers
from service.errors import CallError, Status, log_fault
from service.http.anthropic import Anthropic
from service.http.choices import Choices
from service.http.cors import Cors
from service.http.errors import Refusal, error_headers, error_status, renamed
from service.http.exchange import Exchange
from service.http.fields import Fields, parse_body
from service.http.long_json import encode_in_pieces
from service.http.openai import OpenAI
from service.http.protocol import (
    JSON,
    AnswerRoute,
    GenerateRoute,
    HttpProtocol,
    HttpRequest,
    LookupRoute,
    Route,
    TokenizeRoute,
    encode,
)
from service.http.responses import Responses
from service.model.loaded import LoadedModel
from service.network.callers import Caller, Callers
from service.settings import Settings
from service.shares import Shares
from service.telemetry.metrics import Metrics
from stopping.errors import excerpt, rename_fields

Read = TypeVar("Read")

# The first protocol also formats the error for an unknown path.
PROTOCOLS: tuple[Callable[[Settings], HttpProtocol], ...] = (OpenAI, Responses, Anthropic)
PROBES = ("/health", "/live", "/metrics")
LIGHT_BODY_BYTES = 4096
RETRY_SECONDS = 1


class Router:
    def __init__(
        self, dispatcher: Dispatcher, callers: Callers, writers: Writers, metrics: Metrics, settings: Settings
    ) -> None:
        self.ready = False
        self._dispatcher, self._callers, self._writers, self._metrics = dispatcher, callers, writers, metrics
        protocols = [make(settings) for make in PROTOCOLS]
        self._routes = [(protocol, route) for protocol in protocols for route in protocol.routes]
        self._posts, self._strict = Shares(2 * settings.max_requests), settings.strict_http
        self._cors = Cors(settings.cors_origins)
        self._open, self._idle = 0, trio.Event()

    async def probes(self, exchange: Exchange) -> None:
        """The handler for `--probe-port`, which has only health checks and metrics."""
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
        """The handler for the main HTTP port."""
        # The metrics need no token, so they get no CORS headers: no web page may read them.
        if exchange.path != "/metrics":
            exchange.response_headers = self._cors.headers(exchange)
        if exchange.path in PROBES and not self._cors.is_preflight(exchange):
            await self.probes(exchange)
            return
        # A caller with a kept connection would otherwise go on coming to a server that is draining.
        exchange.last |= not self.ready
        path = exchange.path.removesuffix("/")
        protocol, route = self._find(path)
        self._open += 1
        try:
            if self._cors.is_preflight(exchange):
                await self._cors.answer_preflight(exchange)
            else:
                await self._answer(exchange, path, protocol, route)
        except CallError as error:
            if self._is_strict(route) and error.status is Status.UNAVAILABLE:
                # The retry must come on a new connection, which may reach another replica.
                exchange.last, error.retry_after = True, RETRY_SECONDS
            await _fail(exchange, protocol, error)
        except Exception:
            await _fail(exchange, protocol, log_fault())
        finally:
            self._open -= 1
            self._idle.set()

    async def wait_until_idle(self) -> None:
        while self._open:
            self._idle = trio.Event()
            await self._idle.wait()

    def _find(self, path: str) -> tuple[HttpProtocol, Route | None]:
        for protocol, route in self._routes:
            if path == route.path or (isinstance(route, LookupRoute) and path.startswith(f"{route.path}/")):
                return protocol, route
        return self._routes[0][0], None

    async def _answer(self, exchange: Exchange, path: str, protocol: HttpProtocol, route: Route | None) -> None:
        if route is None:
            known = ", ".join((*(route.path for _, route in self._routes), *PROBES))
            raise Refusal(f"there is no route {excerpt(exchange.path)}: the routes are {known}", 404, "unknown_url")
        if exchange.method != route.method:
            refusal = Refusal(f"this route takes {route.method}", 405, "method_not_allowed")
            await exchange.respond(405, JSON, encode(protocol.error_body(refusal)), {"allow": route.method})
        elif isinstance(route, LookupRoute):
            with self._metrics.counting_refusals():
                self._identify(exchange)
            name = path[len(route.path) + 1 :]
            await exchange.respond(200, JSON, encode(route.describe(name, self._dispatcher.loaded)))
        else:
            with self._counted(exchange) as (caller, hold):
                if isinstance(route, AnswerRoute):
                    reply = await self._read(exchange, caller, hold, lambda *given: encode(route.answer(*given)))
                    await self._reply(exchange, hold, reply)
                elif isinstance(route, TokenizeRoute):
                    await self._tokenize(exchange, route, caller, hold)
                else:
                    await self._generate(exchange, route, caller, hold)

    @contextmanager
    def _counted(self, exchange: Exchange) -> Iterator[tuple[Caller, Hold]]:
        """Authenticate a POST and count it as open during the block. Gives its caller and its memory account."""
        with self._metrics.counting_refusals():
            caller = self._identify(exchange)
            # Requests need their own limit: admission counts a call only from its Start to its Finish.
            if not self._posts.has_room(caller.name):
                cause = f"the server is full: {self._posts.total} requests are open"
                raise CallError(Status.RESOURCE_EXHAUSTED, cause, RETRY_SECONDS)
            self._dispatcher.check_room(caller)
        self._posts.add(caller.name, 1)
        try:
            with self._dispatcher.memory.hold(caller.name) as hold:
                yield caller, hold
        finally:
            self._posts.add(caller.name, -1)

    async def _generate(self, exchange: Exchange, route: GenerateRoute, caller: Caller, hold: Hold) -> None:
        request, size = await self._read(exchange, caller, hold, lambda *given: _weighed(route.read(*given)))
        with self._metrics.counting_refusals():
            hold.grow(HELD_A_MESSAGE_BYTE * size, "the prompts and rules", Use.MESSAGES)
            self._dispatcher.check_room(caller, calls=len(request.starts))
        with Choices(request, caller, hold, self._dispatcher, self._writers, self._is_strict(route)) as choices:
            await choices.answer(exchange, route.id_header)

    async def _tokenize(self, exchange: Exchange, route: TokenizeRoute, caller: Caller, hold: Hold) -> None:
        request = await self._read(exchange, caller, hold, route.read)

        def write(counted: Counted) -> bytes:
            warnings = [rename_fields(warning, request.name_of) for warning in counted.warnings]
            return encode(request.reply(counted.tokens, warnings))

        try:
            with self._metrics.counting_refusals():
                hold.grow(HELD_A_MESSAGE_BYTE * request.start.ByteSize(), "the prompt", Use.MESSAGES)
                reply = await self._dispatcher.tokenize(request.start, caller, write)
        except CallError as error:
            raise renamed(error, request.name_of) from None
        await self._reply(exchange, hold, reply)

    async def _read(
        self, exchange: Exchange, caller: Caller, hold: Hold, read: Callable[[Fields, LoadedModel], Read]
    ) -> Read:
        """Receive and parse the body, return what `read` makes of it, and stop counting the body's memory."""
        with self._metrics.counting_refusals():
            body, loaded = await exchange.read_body(hold), self._dispatcher.loaded
            # A byte of JSON is less work than a byte of prompt.
            size = 0 if len(body) <= LIGHT_BODY_BYTES else len(body)
            result = await self._dispatcher.threads.run(caller.name, size, lambda: read(parse_body(body), loaded))
        hold.shrink(hold.size, Use.MESSAGES)
        return result

    async def _reply(self, exchange: Exchange, hold: Hold, reply: bytes) -> None:
        with self._metrics.counting_refusals():
            hold.grow(len(reply), "the reply")
        await exchange.respond(200, JSON, reply)

    def _is_strict(self, route: Route | None) -> bool:
        return self._strict or (isinstance(route, GenerateRoute) and route.strict)

    def _identify(self, exchange: Exchange) -> Caller:
        headers = exchange.headers
        return self._callers.identify(headers, exchange.connection.certificate_name(), headers.get("x-api-key"))


def _weighed(request: HttpRequest) -> tuple[HttpRequest, int]:
    """The request, and the size of its `Start`s. One that several choices share counts once."""
    return request, sum(start.ByteSize() for start in {id(start): start for start in request.starts}.values())


async def _fail(exchange: Exchange, protocol: HttpProtocol, error: CallError) -> None:
    if exchange.error_event:
        await exchange.write(exchange.error_event(error))
    elif not exchange.begun:
        await exchange.respond(
            error_status(error), JSON, encode_in_pieces(protocol.error_body(error)), error_headers(error)
        )

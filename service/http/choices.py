"""One HTTP request's calls, one a choice. They are answered together, and if one fails, all do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import trio

from service.calls.call import Call
from service.calls.dispatcher import Dispatcher, here_or_in_thread
from service.calls.writers import Writers
from service.http.errors import renamed
from service.http.exchange import Exchange
from service.http.protocol import JSON, AcceptedChoice, HttpRequest, ReplyWriter, encode
from service.network.callers import Caller
from stopline.v1 import generation_pb2 as pb
from stopping.errors import rename_fields


class Choices:
    """Leaving the `with` block frees every call, however it is left."""

    def __init__(self, request: HttpRequest, caller: Caller, dispatcher: Dispatcher, writers: Writers) -> None:
        self._request, self._caller, self._dispatcher = request, caller, dispatcher
        self._calls: list[Call] = []
        self._news = trio.Event()
        self._wake = partial(writers.wake, self._announce) if request.stream else self._announce

    def __enter__(self) -> Choices:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls:
            call.drop()

    async def answer(self, exchange: Exchange) -> None:
        """Raises `CallError`, also after the response has begun."""
        request, calls = self._request, self._calls
        # The first choice is checked and admitted for all of them, so that no request is too large for an idle server.
        for starts in (request.starts[:1], request.starts[1:]):
            for start in starts:
                call = self._dispatcher.open(start, self._caller, self._wake, request.stream, admitted=bool(calls))
                calls.append(call)
                if call.error:
                    break
            await self._until(lambda call: call.started is not None)
        writer = request.writer([self._choice(index) for index in range(len(calls))], self._dispatcher.loaded)
        headers = {"x-request-id": calls[0].id}
        if request.stream:
            # The second header keeps nginx from collecting the events.
            headers |= {"cache-control": "no-cache", "x-accel-buffering": "no"}
            await exchange.begin(200, "text/event-stream", headers)
            await self._stream(writer, exchange)
        else:
            await self._until(lambda call: call.over)
            deltas = [call.take_delta() or pb.Delta() for call in calls]
            finishes = [call.finish for call in calls if call.finish is not None]
            body = await here_or_in_thread(
                not calls[0].request.logprobs, lambda: encode(writer.whole(deltas, finishes))
            )
            await exchange.respond(200, JSON, body, headers)

    def _choice(self, index: int) -> AcceptedChoice:
        call, name_of = self._calls[index], partial(self._request.name_of, index)
        assert call.started is not None
        return AcceptedChoice(
            call.request, call.started, [rename_fields(warning, name_of) for warning in call.warnings]
        )

    async def _stream(self, writer: ReplyWriter, exchange: Exchange) -> None:
        running = dict(enumerate(self._calls))
        while running:
            self._news = news = trio.Event()
            for index, call in list(running.items()):
                over, delta = call.over, call.take_delta() or pb.Delta()
                chunk = partial(writer.chunk, index, delta, call.finish)
                await exchange.write(await here_or_in_thread(not delta.prompt_logprobs, chunk))
                if over and call.error:
                    raise renamed(call.error, partial(self._request.name_of, index))
                if over:
                    del running[index]
            if running:
                await news.wait()
        await exchange.write(writer.last_chunks())

    async def _until(self, reached: Callable[[Call], bool]) -> None:
        while True:
            self._news = trio.Event()
            for index, call in enumerate(self._calls):
                # A stream reports a truncation after its Finish.
                if call.error and not (self._request.stream and call.finish is not None):
                    raise renamed(call.error, partial(self._request.name_of, index))
            if all(map(reached, self._calls)):
                return
            await self._news.wait()

    def _announce(self) -> None:
        self._news.set()

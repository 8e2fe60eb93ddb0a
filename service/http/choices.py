"""One HTTP request's calls, one a choice. They are answered together, and if one fails, all do."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import trio

from service.calls.call import Call
from service.calls.dispatcher import Dispatcher, here_or_in_thread
from service.calls.writers import Writers
from service.http.exchange import Exchange
from service.http.order import Order
from service.http.replies import Replies, encode
from service.network.callers import Caller
from stopline.v1 import generation_pb2 as pb

JSON = "application/json"


class Choices:
    """Leaving the `with` block frees every call, however it is left."""

    def __init__(self, order: Order, caller: Caller, front: Dispatcher, writers: Writers) -> None:
        self._order, self._caller, self._front = order, caller, front
        self._calls: list[Call] = []
        self._news = trio.Event()
        self._wake = partial(writers.wake, self._announce) if order.stream else self._announce

    def __enter__(self) -> Choices:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls:
            call.drop()

    async def answer(self, exchange: Exchange) -> None:
        """Raises `CallError`, also after the response has begun."""
        # The first choice is checked and admitted for all of them, so that no request is too large for an idle server.
        for starts in (self._order.starts[:1], self._order.starts[1:]):
            for start in starts:
                call = self._front.open(start, self._caller, self._wake, self._order.stream, admitted=bool(self._calls))
                self._calls.append(call)
                if call.error:
                    break
            await self._until(lambda call: call.started is not None)
        replies, headers = Replies(self._order, self._calls, self._front.served), {"x-request-id": self._calls[0].id}
        if self._order.stream:
            # The second header keeps nginx from collecting the events.
            await exchange.begin(
                200, "text/event-stream", headers | {"cache-control": "no-cache", "x-accel-buffering": "no"}
            )
            await self._stream(replies, exchange)
        else:
            await self._until(lambda call: call.over)
            deltas = [call.take_delta() or pb.Delta() for call in self._calls]
            scored = self._calls[0].request.logprobs
            body = await here_or_in_thread(not scored, lambda: encode(replies.whole(deltas)))
            await exchange.respond(200, JSON, body, headers)

    async def _stream(self, replies: Replies, exchange: Exchange) -> None:
        running = dict(enumerate(self._calls))
        while running:
            self._news = news = trio.Event()
            for index, call in list(running.items()):
                over, delta = call.over, call.take_delta() or pb.Delta()
                chunk = partial(replies.chunk, index, delta, call.finish is not None)
                await exchange.write(await here_or_in_thread(not delta.prompt_logprobs, chunk))
                if over and call.error:
                    raise self._order.reword(call.error, index)
                if over:
                    del running[index]
            if running:
                await news.wait()
        await exchange.write(replies.last_chunks())

    async def _until(self, reached: Callable[[Call], bool]) -> None:
        while True:
            self._news = trio.Event()
            for index, call in enumerate(self._calls):
                # A stream reports a truncation after its Finish.
                if call.error and not (self._order.stream and call.finish is not None):
                    raise self._order.reword(call.error, index)
            if all(map(reached, self._calls)):
                return
            await self._news.wait()

    def _announce(self) -> None:
        self._news.set()

"""Runs one HTTP request's calls, one for each choice, and sends their reply. If one call fails, all do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import trio

from service.calls.call import Call, Wake
from service.calls.dispatcher import Dispatcher, Result
from service.calls.group import CallGroup
from service.calls.memory import Hold
from service.calls.writers import Writers
from service.http.errors import renamed
from service.http.exchange import Exchange
from service.http.long_json import encode_in_pieces
from service.http.protocol import JSON, AcceptedChoice, HttpRequest, Json, ReplyWriter
from service.http.strict import SentOutput, find_unfinished, is_shut_down
from service.network.callers import Caller
from stopline.v1 import generation_pb2 as pb
from stopping.errors import rename_fields

# Well within the time after which proxies and clients give up on a silent stream.
KEEP_ALIVE_SECONDS = 5
_GROUPS = itertools.count(1)


class Choices:
    """Owns the calls. Leaving the `with` block, for any reason, drops them all."""

    def __init__(
        self, request: HttpRequest, caller: Caller, hold: Hold, dispatcher: Dispatcher, writers: Writers, strict: bool
    ) -> None:
        self._request, self._dispatcher, self._strict = request, dispatcher, strict
        number = next(_GROUPS) if len(request.starts) > 1 else 0
        self._group = CallGroup(caller, hold, request.stream, keeps_output=strict or not request.stream, number=number)
        self._calls: list[Call] = []
        self._news = trio.Event()
        self._wake: Wake = partial(writers.wake, self._announce) if request.stream else lambda _: self._announce()

    def __enter__(self) -> Choices:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls:
            call.drop()

    async def answer(self, exchange: Exchange, id_header: str) -> None:
        """Run the calls and send the reply. Raises `CallError`, even after the response has begun."""
        request, calls = self._request, self._calls
        # The first choice is validated and admitted on behalf of all, so that an idle server never refuses a request
        # for its number of choices.
        for starts in (request.starts[:1], request.starts[1:]):
            for start in starts:
                call = self._dispatcher.open(start, self._group, self._wake)
                calls.append(call)
                if call.error:
                    break
            await self._until(lambda call: call.started is not None)
        headers = dict.fromkeys(("x-request-id", id_header), calls[0].id)
        if request.stream:
            writer = self._writer()
            await exchange.begin_stream(headers, writer.error_event)
            try:
                await self._stream(exchange, writer)
            finally:
                if stall := exchange.stall:
                    for call in calls:
                        call.fail(stall)
        else:
            await self._until(lambda call: call.over)
            deltas = [call.take_delta() or pb.Delta() for call in calls]
            if self._strict:
                await self._refuse_unfinished(deltas)
            body = await self._write_whole(deltas, lambda: encode_in_pieces(self._whole(deltas)))
            await exchange.respond(200, JSON, body, headers)

    def _writer(self) -> ReplyWriter:
        return self._request.writer([self._choice(index) for index in range(len(self._calls))], self._dispatcher.loaded)

    def _whole(self, deltas: Sequence[pb.Delta]) -> Json:
        return self._writer().whole(deltas, [call.finish for call in self._calls if call.finish is not None])

    async def _write_whole(self, deltas: Sequence[pb.Delta], write: Callable[[], Result]) -> Result:
        size = sum(_work_for(call, delta, is_first=True) for call, delta in zip(self._calls, deltas, strict=True))
        return await self._dispatcher.threads.run(self._group.caller.name, size, write)

    def _choice(self, index: int) -> AcceptedChoice:
        call, name_of = self._calls[index], partial(self._request.name_of, index)
        assert call.started is not None
        return AcceptedChoice(
            call.request,
            call.started,
            [rename_fields(warning, name_of) for warning in call.warnings],
            call.prompt.scores,
        )

    async def _stream(self, exchange: Exchange, writer: ReplyWriter) -> None:
        running, written_at = dict(enumerate(self._calls)), trio.current_time()
        sent, silent = [SentOutput() for _ in self._calls], set(running)
        while running:
            self._news = news = trio.Event()
            for index, call in list(running.items()):
                over, delta, interrupted = call.over, call.take_delta() or pb.Delta(), self._is_interrupted(call)
                if self._strict:
                    sent[index].add(delta)
                # Some clients read no further than a finish_reason, and would never see the error.
                chunk = partial(writer.chunk, index, delta, None if interrupted else call.finish)
                size = _work_for(call, delta, is_first=index in silent)
                if events := await self._dispatcher.threads.run(self._group.caller.name, size, chunk):
                    silent.discard(index)
                    await exchange.write(events)
                    written_at = trio.current_time()
                if over and call.error and not interrupted:
                    raise renamed(call.error, partial(self._request.name_of, index))
                if over:
                    del running[index]
            if running:
                with trio.move_on_at(written_at + KEEP_ALIVE_SECONDS):
                    await news.wait()
                if trio.current_time() >= written_at + KEEP_ALIVE_SECONDS:
                    await exchange.write(writer.keep_alive())
                    written_at = trio.current_time()
        if self._strict:
            await self._refuse_unfinished([output.joined() for output in sent])
        await exchange.write(writer.last_chunks())

    async def _refuse_unfinished(self, deltas: Sequence[pb.Delta]) -> None:
        """In strict mode, once every call has finished: raise `Unfinished` if a cut reply could pass as complete."""
        if error := find_unfinished(self._request, self._calls, deltas):
            error.reply = await self._write_whole(deltas, partial(self._whole, deltas))
            raise error

    def _is_interrupted(self, call: Call) -> bool:
        """Whether a shutdown will fail the request. That wins over `fail_on_truncation`, since a retry can succeed."""
        return self._strict and is_shut_down(call)

    async def _until(self, reached: Callable[[Call], bool]) -> None:
        while True:
            self._news = trio.Event()
            for index, call in enumerate(self._calls):
                # A stream reports a truncation after its Finish.
                reported_later = (self._request.stream and call.finish is not None) or self._is_interrupted(call)
                if call.error and not reported_later:
                    raise renamed(call.error, partial(self._request.name_of, index))
            if all(map(reached, self._calls)):
                return
            await self._news.wait()

    def _announce(self) -> None:
        self._news.set()


def _work_for(call: Call, delta: pb.Delta, is_first: bool) -> int:
    """The cost of writing a delta, for `Threads.run`: the number of tokens and log probabilities in it."""
    if not (is_first or delta.logprobs):
        return 0
    # A choice's first part may echo its prompt.
    echoed = len(call.request.prompt) if is_first and not call.prompt.start.HasField("chat") else 0
    return (echoed + len(delta.logprobs)) * (call.request.scoring.top + 1)

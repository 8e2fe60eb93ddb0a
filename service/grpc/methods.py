"""The methods of `GenerationService`. This is asyncio code, because grpc.aio is: see `service.processes.bridge`."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
import trio

from service.calls.call import Call
from service.calls.dispatcher import Dispatcher
from service.calls.group import CallGroup
from service.calls.memory import HELD_A_MESSAGE_BYTE, Hold, Use
from service.calls.replies import describe, write_field, write_prompt_logprobs, write_tokens
from service.calls.validation import MAX_STEER_BYTES, MAX_STEERS, MAX_STEERS_A_SECOND, read_steer
from service.calls.writers import Writers
from service.errors import CallError, Status, log_fault
from service.grpc.listening import Listener
from service.grpc.parsing import Parsed, parse
from service.grpc.receiving import Receiver
from service.network.callers import Caller, Callers
from service.processes.bridge import in_trio, note_call
from service.settings import Settings
from service.shares import Shares
from service.telemetry.metrics import Metrics
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Reason
from stopping.errors import invalid

SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

# Seconds that a finished stream may stay unread, on top of the stall timeout.
LINGER = 30
# A message of this size parses sooner than a thread starts on it.
QUICK_BYTES = 32 << 10

Context = grpc.aio.ServicerContext[Any, Any]
Method = Callable[[Context, Caller], Awaitable[bytes | None]]
Result = TypeVar("Result")


class GenerationService:
    """Parses and serializes messages itself, since grpcio would answer a malformed one with an exception's text."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        nursery: trio.Nursery,
        callers: Callers,
        writers: Writers,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._dispatcher, self._nursery, self._callers, self._metrics = dispatcher, nursery, callers, metrics
        self._settings, self._writers, self._receiver = settings, writers, Receiver(settings.idle_timeout)
        self._listener = Listener(dispatcher.memory)
        self._streams: dict[type, Shares] = defaultdict(lambda: Shares(2 * settings.max_requests))

    def handler(self) -> grpc.GenericRpcHandler:
        # On the wire, a unary call is a stream of one message. Declared as a stream, it lets us decide when to read.
        # Otherwise gRPC would buffer every message whole before the server could refuse it.
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_stream_rpc_method_handler(partial(self._handle, self._generate)),
            "Complete": grpc.stream_unary_rpc_method_handler(partial(self._handle, self._complete)),
            "Describe": grpc.stream_unary_rpc_method_handler(partial(self._handle, self._describe)),
            "Tokenize": grpc.stream_unary_rpc_method_handler(partial(self._handle, self._tokenize)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _handle(self, method: Method, _: object, context: Context) -> bytes | None:
        """Wrap every method: authenticate first, and turn any failure into a status that leaks no exception's text."""
        note_call()
        try:
            return await method(context, self._identify(context))
        except CallError as failure:
            # Its traceback would keep the request's message for as long as grpcio keeps the call.
            error = failure.with_traceback(None)
        except grpc.aio.BaseError:
            return None  # The call is over, and there is nobody to tell.
        except Exception:
            if context.done():
                return None
            error = log_fault()
        # This trailer lets a client tell our status from one that a proxy or a broken connection produced.
        trailers = [("stopline-status", error.status.name)]
        if error.field:
            trailers.append(("stopline-field", error.field))
        if error.retry_after:
            trailers.append(("grpc-retry-pushback-ms", str(round(error.retry_after * 1000))))
        return await context.abort(grpc.StatusCode[error.status.name], str(error), tuple(trailers))

    def _identify(self, context: Context) -> Caller:
        headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
        names = (context.peer_identities() or ()) if self._settings.tls_client_ca else ()
        with self._metrics.counting_refusals():
            return self._callers.identify(headers, next((name.decode(errors="replace") for name in names), None))

    async def _receive(self, kind: type[Parsed], context: Context, caller: Caller) -> tuple[Parsed, Hold]:
        """Read a call's first message, or an empty one. The stream and its memory are counted until the call ends."""
        with self._metrics.counting_refusals():
            # Streams need their own limit: admission counts a call only from its Start to its Finish.
            streams = self._streams[kind]
            if not streams.has_room(caller.name):
                raise CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {streams.total} streams are open", 1)
            streams.add(caller.name, 1)
            hold = self._dispatcher.memory.hold(caller.name)

            def release() -> None:
                streams.add(caller.name, -1)
                hold.close()

            _when_done(context, release)
            data = await self._receiver.read(context, caller.name) or b""
            hold.grow(HELD_A_MESSAGE_BYTE * len(data), "this message", Use.MESSAGES)
            return await self._parse(kind, data, caller), hold

    async def _parse(self, kind: type[Parsed], data: bytes, caller: Caller) -> Parsed:
        if len(data) <= QUICK_BYTES:
            return parse(kind, data)
        return await self._in_thread(
            caller, len(data), partial(parse, kind, data, self._dispatcher.loaded.model.context)
        )

    async def _in_thread(self, caller: Caller, size: int, work: Callable[[], Result]) -> Result:
        return await in_trio(self._nursery, partial(self._dispatcher.threads.run, caller.name, size, work))

    async def _generate(self, context: Context, caller: Caller) -> None:
        first, hold = await self._receive(pb.GenerateRequest, context, caller)
        with self._metrics.counting_refusals():
            if first.WhichOneof("kind") != "start":
                raise CallError(Status.INVALID_ARGUMENT, "the first message must be start")
        news, handler, timed = asyncio.Event(), asyncio.current_task(), False

        def wake(urgent: bool) -> None:
            nonlocal timed
            self._writers.wake(news.set, urgent)
            if call.over and not timed and not context.done():
                timed = True
                self._cut_off_if_unread(context, handler)

        group = CallGroup(caller, hold, streamed=True, keeps_output=False)
        call = self._dispatcher.open(first.start, group, wake, context.time_remaining())
        listener = asyncio.create_task(self._listen(call, context))
        try:
            await self._send_replies(call, news, context)
        finally:
            # A cancel, a deadline and a lost connection all come this way.
            call.drop()
            listener.cancel()

    async def _complete(self, context: Context, caller: Caller) -> bytes:
        (request, hold), news = await self._receive(pb.CompleteRequest, context, caller), asyncio.Event()
        group = CallGroup(caller, hold, streamed=False, keeps_output=True)
        call = self._dispatcher.open(request.start, group, lambda _: news.set(), context.time_remaining())
        try:
            while not call.over:
                news.clear()
                await news.wait()
        finally:
            call.drop()
        if call.error:
            raise call.error
        output = write_field(pb.CompleteResponse.OUTPUT_FIELD_NUMBER, await self._take_delta(call))
        reply = output + pb.CompleteResponse(started=call.started, finish=call.finish).SerializeToString()
        self._cut_off_if_unread(context)
        return reply

    async def _describe(self, context: Context, caller: Caller) -> bytes:
        return describe(self._dispatcher.loaded).SerializeToString()

    async def _tokenize(self, context: Context, caller: Caller) -> bytes:
        request, hold = await self._receive(pb.TokenizeRequest, context, caller)
        with self._metrics.counting_refusals():
            write = partial(write_tokens, self._dispatcher.loaded)
            reply = await in_trio(self._nursery, partial(self._dispatcher.tokenize, request.start, caller, write))
            hold.grow(2 * len(reply), "the reply")
        self._cut_off_if_unread(context)
        return reply

    def _cut_off_if_unread(self, context: Context, handler: asyncio.Task[Any] | None = None) -> None:
        """Reset the call if its reply stays unread, since a status cannot be sent past a blocked write."""
        if handler := handler or asyncio.current_task():
            timer = handler.get_loop().call_later(self._settings.stall_timeout + LINGER, handler.cancel)
            _when_done(context, timer.cancel)

    async def _take_delta(self, call: Call) -> list[bytes]:
        """The call's next `Delta`, with any prompt log probabilities, as serialized pieces."""
        delta, scores = call.take_delta(), call.prompt.scores
        pieces = [] if delta is None else [delta.SerializeToString()]
        if rows := scores.rows:
            scores.rows, write = (), partial(write_prompt_logprobs, call.request.prompt, rows)
            pieces += await self._in_thread(call.group.caller, len(rows) * len(rows[0]), write)
        return pieces

    async def _send_replies(self, call: Call, news: asyncio.Event, context: Context) -> None:
        announced = False
        while True:
            news.clear()
            # Read before the last Delta is taken, since more may come in while a write is pending.
            over = call.over
            if call.started is not None and not announced:
                announced = True
                await context.write(pb.GenerateResponse(started=call.started).SerializeToString())
            if announced and (pieces := await self._take_delta(call)):
                await context.write(write_field(pb.GenerateResponse.DELTA_FIELD_NUMBER, pieces))
            if over:
                break
            await news.wait()
        if call.finish is not None:
            await context.write(pb.GenerateResponse(finish=call.finish).SerializeToString())
        if call.error:
            raise call.error

    async def _listen(self, call: Call, context: Context) -> None:
        """Pass on what the caller sends after its start. A half-close only means that there is no more."""
        times: list[float] = []
        try:
            while (data := await self._listener.read(context, call.group.caller.name)) is not None:
                _count_message(times)
                if len(data) > MAX_STEER_BYTES:
                    raise invalid(
                        "steer", f" has {len(data)} bytes but the limit is {MAX_STEER_BYTES}: add fewer stops"
                    )
                message = await self._parse(pb.GenerateRequest, data, call.group.caller)
                match message.WhichOneof("kind"):
                    case "steer":
                        await in_trio(self._nursery, partial(call.steer, read_steer(message.steer)))
                    case "cancel":
                        call.end(Reason.CANCELLED)
                    case _:
                        raise InvalidRequest("after start, a message must be steer or cancel")
        except InvalidRequest as error:
            call.fail(CallError.from_invalid(error))
        except CallError as error:
            call.fail(error)
        except grpc.aio.BaseError:
            pass  # The call is over.


def _when_done(context: Any, callback: Callable[[], None]) -> None:
    """Run `callback` however the call ends, but not before its last reply has been written."""
    context.add_done_callback(lambda _: callback())


def _count_message(times: list[float]) -> None:
    times.append(now := time.monotonic())
    if len(times) > MAX_STEERS:
        raise CallError(Status.RESOURCE_EXHAUSTED, f"a call may send at most {MAX_STEERS} steers")
    if len(times) > MAX_STEERS_A_SECOND and now - times[-1 - MAX_STEERS_A_SECOND] < 1:
        raise CallError(Status.RESOURCE_EXHAUSTED, f"a call may send at most {MAX_STEERS_A_SECOND} steers a second")

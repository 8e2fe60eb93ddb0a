"""The gRPC methods. This is asyncio code, because grpc.aio is: see `service.processes.bridge`."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
import trio
from google.protobuf.message import DecodeError, Message

from service.calls.call import Call
from service.calls.dispatcher import Dispatcher
from service.calls.replies import describe
from service.calls.validation import MAX_STEERS, MAX_STEERS_A_SECOND, read_steer
from service.calls.writers import Writers
from service.errors import CallError, Status, log_fault
from service.network.callers import Caller, Callers
from service.processes.bridge import in_trio
from service.settings import Settings
from service.telemetry.metrics import Metrics
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Reason

SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

# Seconds that a finished stream may stay unread, on top of the stall timeout.
LINGER = 30
TOKENS_AT_ONCE = 1 << 15

Context = grpc.aio.ServicerContext[Any, Any]
Method = Callable[[Any, Context, Caller], Awaitable[bytes | None]]
Parsed = TypeVar("Parsed", bound=Message)


class GenerationService:
    """Messages come and go as bytes: grpcio would answer one that does not parse with its own exception's text."""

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
        self._settings = settings
        self._streams, self._writers = 0, writers

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_stream_rpc_method_handler(partial(self._handle, self._generate)),
            "Complete": grpc.unary_unary_rpc_method_handler(partial(self._handle, self._complete)),
            "Describe": grpc.unary_unary_rpc_method_handler(partial(self._handle, self._describe)),
            "Tokenize": grpc.unary_unary_rpc_method_handler(partial(self._handle, self._tokenize)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _handle(self, method: Method, request: Any, context: Context) -> bytes | None:
        """Every method's way in and out: the caller is known first, and only our own words go back."""
        try:
            return await method(request, context, self._identify(context))
        except CallError as failure:
            error = failure
        except grpc.aio.BaseError:
            return None  # The call is over, and there is nobody to tell.
        except Exception:
            if context.done():
                return None
            error = log_fault()
        # The first tells a client this status from one that a proxy or a broken connection made up.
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

    async def _generate(self, _: object, context: Context, caller: Caller) -> None:
        # The dispatcher counts a call from its start to its Finish, and a stream is open for longer at both ends.
        self._streams += 1
        try:
            with self._metrics.counting_refusals():
                if (others := self._streams - 1) >= 2 * self._settings.max_requests:
                    raise CallError(Status.RESOURCE_EXHAUSTED, f"the server is full: {others} streams are open", 1)
                start = await self._read_start(context)
            await self._stream(start, context, caller)
        finally:
            self._streams -= 1

    async def _read_start(self, context: Context) -> pb.Start:
        try:
            async with asyncio.timeout(self._settings.idle_timeout):
                first = await _read(context)
        except TimeoutError:
            raise CallError(
                Status.DEADLINE_EXCEEDED, f"no start came within {self._settings.idle_timeout:g} s"
            ) from None
        if first is None or first.WhichOneof("kind") != "start":
            raise CallError(Status.INVALID_ARGUMENT, "the first message must be start")
        return first.start

    async def _stream(self, start: pb.Start, context: Context, caller: Caller) -> None:
        news, handler = asyncio.Event(), asyncio.current_task()
        cut_offs: list[asyncio.TimerHandle] = []

        def wake() -> None:
            self._writers.wake(news.set)
            # No status can pass a write that is never read, so in the end such a stream is reset.
            if handler and call.over and not cut_offs:
                cut_offs.append(handler.get_loop().call_later(self._settings.stall_timeout + LINGER, handler.cancel))

        call = self._dispatcher.open(start, caller, wake, streamed=True, time_left=context.time_remaining())
        listener = asyncio.create_task(self._listen(call, context))
        try:
            await _send_replies(call, news, context)
        finally:
            # A cancel, a deadline and a lost connection all come this way.
            call.drop()
            listener.cancel()
            for cut_off in cut_offs:
                cut_off.cancel()

    async def _complete(self, data: bytes, context: Context, caller: Caller) -> bytes:
        with self._metrics.counting_refusals():
            start, news = _parse(pb.CompleteRequest, data).start, asyncio.Event()
        call = self._dispatcher.open(start, caller, news.set, streamed=False, time_left=context.time_remaining())
        try:
            while not call.over:
                news.clear()
                await news.wait()
        finally:
            call.drop()
        if call.error:
            raise call.error
        output = call.take_delta() or pb.Delta()
        return pb.CompleteResponse(started=call.started, output=output, finish=call.finish).SerializeToString()

    async def _describe(self, data: bytes, context: Context, caller: Caller) -> bytes:
        return describe(self._dispatcher.loaded).SerializeToString()

    async def _tokenize(self, data: bytes, context: Context, caller: Caller) -> bytes:
        with self._metrics.counting_refusals():
            start = _parse(pb.TokenizeRequest, data).start
            return await in_trio(self._nursery, partial(self._write_tokens, start))

    async def _write_tokens(self, start: pb.Start) -> bytes:
        tokens, warnings = await self._dispatcher.tokenize(start)
        reply = pb.TokenizeResponse(context_tokens=self._dispatcher.loaded.model.context, warnings=map(str, warnings))
        # Protobuf holds the GIL for as long as one list takes, and a million tokens would stall every stream.
        for at in range(0, len(tokens), TOKENS_AT_ONCE):
            reply.token_ids.extend(tokens[at : at + TOKENS_AT_ONCE])
            await trio.lowlevel.checkpoint()
        return reply.SerializeToString()

    async def _listen(self, call: Call, context: Context) -> None:
        """Pass on what the caller sends after its start. A half-close only means that there is no more."""
        times: list[float] = []
        try:
            while (message := await _read(context)) is not None:
                _count_message(times)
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


def _count_message(times: list[float]) -> None:
    times.append(now := time.monotonic())
    if len(times) > MAX_STEERS:
        raise CallError(Status.RESOURCE_EXHAUSTED, f"a call may send at most {MAX_STEERS} steers")
    if len(times) > MAX_STEERS_A_SECOND and now - times[-1 - MAX_STEERS_A_SECOND] < 1:
        raise CallError(Status.RESOURCE_EXHAUSTED, f"a call may send at most {MAX_STEERS_A_SECOND} steers a second")


async def _send_replies(call: Call, news: asyncio.Event, context: Context) -> None:
    announced = False
    while True:
        news.clear()
        # Read before the last Delta is taken, since more may come in while a write is pending.
        over = call.over
        if call.started is not None and not announced:
            announced = True
            await context.write(pb.GenerateResponse(started=call.started).SerializeToString())
        if announced and (delta := call.take_delta()) is not None:
            await context.write(pb.GenerateResponse(delta=delta).SerializeToString())
        if over:
            break
        await news.wait()
    if call.finish is not None:
        await context.write(pb.GenerateResponse(finish=call.finish).SerializeToString())
    if call.error:
        raise call.error


async def _read(context: Context) -> pb.GenerateRequest | None:
    data = await context.read()
    return _parse(pb.GenerateRequest, data) if isinstance(data, bytes) else None


def _parse(kind: type[Parsed], data: bytes) -> Parsed:
    try:
        return kind.FromString(data)
    except DecodeError:
        cause = f"the message is not a valid {kind.__name__}: is each string UTF-8?"
        raise CallError(Status.INVALID_ARGUMENT, cause) from None

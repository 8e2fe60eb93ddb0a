"""The gRPC methods. This is asyncio code, because grpc.aio is: see `service.bridge`."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any, NoReturn, TypeVar

import grpc
import trio
from google.protobuf.message import DecodeError, Message

from service.bridge import in_trio
from service.call import Call
from service.errors import CallError, Status
from service.front import Front
from service.replies import describe
from service.validation import read_steer
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Reason

SERVICE = pb.DESCRIPTOR.services_by_name["GenerationService"].full_name

Context = grpc.aio.ServicerContext[Any, Any]
Parsed = TypeVar("Parsed", bound=Message)


class GenerationService:
    """Messages come and go as bytes: grpcio would answer one that does not parse with its own exception's text."""

    def __init__(self, front: Front, nursery: trio.Nursery) -> None:
        self._front, self._nursery = front, nursery

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Generate": grpc.stream_stream_rpc_method_handler(partial(_with_status, self._generate)),
            "Complete": grpc.unary_unary_rpc_method_handler(partial(_with_status, self._complete)),
            "Describe": grpc.unary_unary_rpc_method_handler(partial(_with_status, self._describe)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    async def _generate(self, _: object, context: Context) -> None:
        first = await _read(context)
        if first is None or first.WhichOneof("kind") != "start":
            raise CallError(Status.INVALID_ARGUMENT, "the first message must be start")
        news = asyncio.Event()
        call = self._front.open(first.start, context.time_remaining(), news.set, streaming=True)
        listener = asyncio.create_task(self._listen(call, context))
        try:
            await _send_replies(call, news, context)
        finally:
            # A cancel, a deadline and a lost connection all come this way.
            call.drop()
            listener.cancel()

    async def _complete(self, data: bytes, context: Context) -> bytes:
        start, over = _parse(pb.CompleteRequest, data).start, asyncio.Event()
        call = self._front.open(start, context.time_remaining(), over.set, streaming=False)
        try:
            await over.wait()
        finally:
            call.drop()
        if call.error:
            raise call.error
        output = call.take_delta() or pb.Delta()
        return pb.CompleteResponse(started=call.started, output=output, finish=call.finish).SerializeToString()

    async def _describe(self, data: bytes, context: Context) -> bytes:
        return describe(self._front.served).SerializeToString()

    async def _listen(self, call: Call, context: Context) -> None:
        """Pass on what the caller sends after its start. A half-close only means that there is no more."""
        try:
            while (message := await _read(context)) is not None:
                match message.WhichOneof("kind"):
                    case "steer":
                        await in_trio(self._nursery, partial(call.steer, read_steer(message.steer)))
                    case "cancel":
                        call.end(Reason.CANCELLED)
                    case _:
                        raise InvalidRequest("after start, a message must be steer or cancel")
        except InvalidRequest as error:
            call.fail(CallError(Status.INVALID_ARGUMENT, str(error)))
        except grpc.aio.BaseError:
            pass  # The call is over.


async def _send_replies(call: Call, news: asyncio.Event, context: Context) -> None:
    announced = False
    while True:
        await news.wait()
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
        raise InvalidRequest(f"the message is not a valid {kind.__name__}: is each string UTF-8?") from None


async def _with_status(method: Any, request: Any, context: Context) -> Any:
    try:
        return await method(request, context)
    except InvalidRequest as error:
        await _abort(context, CallError(Status.INVALID_ARGUMENT, str(error)))
    except CallError as error:
        await _abort(context, error)


async def _abort(context: Context, error: CallError) -> NoReturn:
    await context.abort(grpc.StatusCode[error.status.name], str(error))

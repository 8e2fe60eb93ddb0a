"""Encodes requests as bytes before anything is measured, and sends them over HTTP or gRPC."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from service.calls.validation import MAX_STEERS_A_SECOND
from service.grpc.methods import SERVICE
from stopline.v1 import generation_pb2 as pb

PATIENCE = 600
# How much of the start of a reply is kept, and of its end.
KEPT_BYTES = 1 << 16
_REFUSALS = ("400", "404", "413", "431", "INVALID_ARGUMENT")
_FULL = ("429", "RESOURCE_EXHAUSTED")


class Request(NamedTuple):
    route: str
    data: bytes
    headers: dict
    steers: tuple = ()

    def by(self, caller):
        return self._replace(headers=self.headers | {"stopline-caller": caller})


@dataclass
class Encoded:
    """A string's JSON, made directly. The encoder would take longer over it than the server does."""

    data: bytes


class Outcome(NamedTuple):
    status: str
    words: str = ""

    @property
    def kind(self):
        """One of: served, refused (the request is invalid), turned away (the server is full), or failed."""
        if self.status in ("200", "OK"):
            return "served"
        if self.status in _FULL:
            # gRPC gives this status for a message that is too large, and we do for too many steers.
            return "turned away" if "the server is full" in self.words else "refused"
        return "refused" if self.status in _REFUSALS else "failed"


def encode(route, body):
    body = dict(body)
    headers, steers = body.pop("headers", {}), body.pop("steers", ())
    if route.startswith("/"):
        return Request(route, _json(body), headers)
    # The three methods' first messages are alike on the wire.
    later = tuple(pb.GenerateRequest(steer=steer).SerializeToString() for steer in steers)
    return Request(route, pb.GenerateRequest(start=body).SerializeToString(), headers, later)


def _json(body):
    found = []

    def mark(value):
        found.append(value.data)
        return "\1"

    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False, default=mark).encode()
    for text in found:
        data = data.replace(rb'"\u0001"', text, 1)
    return data


def open_channel(server):
    return grpc.aio.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)])


async def send(server, channel, request):
    if request.route.startswith("/"):
        return await asyncio.wait_for(_post(server.http_port, request), PATIENCE)
    method, given = (channel.stream_stream, _paced(request)) if request.steers else (channel.unary_stream, request.data)
    call = method(f"/{SERVICE}/{request.route}")(given, timeout=PATIENCE, metadata=tuple(request.headers.items()))
    try:
        with suppress(grpc.RpcError):
            async for _ in call:
                pass
        outcome = Outcome((await call.code()).name, await call.details())
        # grpc.aio makes this up if a call ends during a write. A fault of the server's would show in its log.
        if request.steers and outcome == ("INTERNAL", "Internal error from Core"):
            return Outcome("INVALID_ARGUMENT", "the call was ended while steers were being sent")
        return outcome
    finally:
        call.cancel()


async def _paced(request):
    yield request.data
    for steer in request.steers:
        await asyncio.sleep(1.5 / MAX_STEERS_A_SECOND)
        yield steer
    # Time for a refusal to come.
    await asyncio.sleep(1)
    yield pb.GenerateRequest(cancel={}).SerializeToString()


async def _post(port, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    headers = {"host": "sweep", "connection": "close", "content-length": len(request.data)} | request.headers
    lines = [f"POST {request.route} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    head = tail = b""
    try:
        writer.writelines(["\r\n".join(lines).encode(), request.data])
        with suppress(ConnectionError):
            while part := await reader.read(1 << 20):
                head, tail = head + part[: KEPT_BYTES - len(head)], (tail + part[-KEPT_BYTES:])[-KEPT_BYTES:]
    finally:
        writer.transport.abort()
    status, body = head[9:12].decode() or "dropped", head.partition(b"\r\n\r\n")[2]
    # A stream that fails has already sent its status.
    if status == "200" and (error := tail.partition(b'data: {"error"')[2]):
        status, body = "429" if b"rate_limit" in error else "400" if b"invalid_request" in error else "500", error
    return Outcome(status, body.decode(errors="replace"))

"""The gRPC server, with health and reflection, behind an interface for Trio code."""

from __future__ import annotations

import math

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from service.calls.validation import MAX_MESSAGE_BYTES
from service.errors import CannotStart
from service.grpc.methods import SERVICE, GenerationService
from service.grpc.reflection import reflection_handlers
from service.network.ports import address, listen
from service.processes.bridge import in_asyncio
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb

_OPTIONS = [
    # On by default, which lets a second server take the same port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # With this on, gRPC widens its windows until it buffers whole messages before we read them. The price of switching
    # it off is that a large upload gets at most 1 MiB for each round trip.
    ("grpc.http2.bdp_probe", 0),
    # Finds a connection whose other end has vanished.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    # This option, a minute by default, is what really ends the wait for a ping's answer.
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # Past these limits gRPC cancels calls before we see them, so callers in a burst would get no reason or retry hint.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 600),
]


class GrpcServer:
    """Health is SERVING for the empty service name while the process lives, and for ours once it is ready."""

    def __init__(self, service: GenerationService, settings: Settings, tls: grpc.ServerCredentials | None) -> None:
        options = list(_OPTIONS)
        if settings.max_connection_age:
            # With no grace set, calls on an old connection run to their end.
            options.append(
                ("grpc.max_connection_age_ms", min(math.ceil(settings.max_connection_age * 1000), 2**31 - 1))
            )
        handlers = [service.handler(), *reflection_handlers([pb.DESCRIPTOR, health_pb2.DESCRIPTOR])]
        self._server = grpc.aio.server(handlers=handlers, options=options)
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        # gRPC does not say why it could not bind.
        listen("--port", settings.host, settings.port).close()
        where = address(settings.host, settings.port)
        try:
            self.port = self._server.add_secure_port(where, tls) if tls else self._server.add_insecure_port(where)
        except RuntimeError:
            way_out = "choose another --port, or an RSA or ECDSA --tls-key" if tls else "choose another --port"
            raise CannotStart(f"cannot listen on {where}: {way_out}") from None

    async def start(self) -> None:
        await self.set_ready(False)
        await in_asyncio(self._server.start())

    async def set_ready(self, ready: bool) -> None:
        response = health_pb2.HealthCheckResponse
        await in_asyncio(self._health.set(SERVICE, response.SERVING if ready else response.NOT_SERVING))

    async def stop(self, grace: float) -> None:
        """Give replies that are on their way up to `grace` seconds, then cut whatever is left."""
        await in_asyncio(self._server.stop(grace))

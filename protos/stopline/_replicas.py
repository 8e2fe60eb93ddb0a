"""The servers that a client talks to, taken in turn."""

from __future__ import annotations

import itertools
import random
import re
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import grpc

from stopline._session import Patience
from stopline.v1.generation_pb2_grpc import GenerationServiceStub

_OPTIONS = [
    # A name with several addresses, as a headless Service has, is several replicas.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Pings detect a machine that has vanished without closing its connections.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", -1),
]


class Replicas:
    """The channels and settings that the sync and async clients share."""

    def __init__(
        self,
        addresses: str | Sequence[str],
        *,
        token: str | None = None,
        caller: str | None = None,
        tls: grpc.ChannelCredentials | None = None,
        patience: float = 30,
    ) -> None:
        """`addresses` are `host:port`. `token` is a bearer token; without one, `caller` names you in the metrics.

        A call is retried, on each replica in turn, until `patience` seconds pass with no progress. 0 never retries.
        """
        targets = [addresses] if isinstance(addresses, str) else list(addresses)
        if not targets:
            raise ValueError("addresses is empty: give at least one host:port")
        # The server would treat a bad name as anonymous, and gRPC would report a bad token as a lost connection.
        if caller and not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,63}", caller, re.ASCII):
            raise ValueError(f"caller is {caller!r}: use up to 64 ASCII letters, digits and ._@-")
        if token and not re.fullmatch(r"[!-~]+", token.strip()):
            raise ValueError("token must be one word of visible ASCII, without a name or `Bearer` before it")
        library = self._library()
        self._channels: list[Any] = [
            library.secure_channel(target, tls, _OPTIONS) if tls else library.insecure_channel(target, _OPTIONS)
            for target in targets
        ]
        self._stubs: list[Any] = [GenerationServiceStub(channel) for channel in self._channels]
        headers = {"authorization": token and f"Bearer {token.strip()}", "stopline-caller": caller}
        self._metadata = tuple((name, value) for name, value in headers.items() if value)
        self._patience, self._closed = patience, threading.Event()
        self._turns = itertools.count(random.randrange(len(targets)))

    def _library(self) -> ModuleType:
        raise NotImplementedError

    def _attempts(self, timeout: float | None) -> tuple[Iterator[Any], Patience]:
        """The stubs in the order in which one request tries them."""
        first = next(self._turns) % len(self._stubs)
        stubs = itertools.cycle(self._stubs[first:] + self._stubs[:first])
        return stubs, Patience(timeout, self._patience, len(self._stubs), self._closed)

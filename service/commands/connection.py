"""How every command reaches a server: a running one, or one that it starts for itself."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from service.commands.start_flags import read_file
from service.errors import CannotStart
from service.settings import DEFAULT_PORT, PREFIX, adapter_name

if TYPE_CHECKING:
    import grpc

    from stopline import Client, Error
    from stopline.v1 import generation_pb2 as pb

# What a server's calls fail with until its model is ready, in every release.
_LOADING = "the model is still loading"
# How long an address that fails is tried again. A starting server drops its connections once, as gRPC takes the port.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.1
_REPLY_SECONDS = 20


class NoServer(Exception):
    """No server could be reached or started. The message is for the user."""


def add_connection_flags(parser: argparse.ArgumentParser, embedded: bool = False) -> None:
    """With `embedded`, the command also takes --model, and then starts a private server."""
    group = parser.add_argument_group("server")
    where = group.add_mutually_exclusive_group().add_argument
    server = os.environ.get(f"{PREFIX}SERVER") or f"127.0.0.1:{DEFAULT_PORT}"
    where("--server", default=server, metavar="HOST:PORT", help="or STOPLINE_SERVER (default: %(default)s)")
    if embedded:
        where("--model", metavar="NAME", help="start a private server on this model or folder instead")
        group.add_argument(
            "--adapter", type=adapter_name, metavar="NAME", help="a PEFT LoRA folder or hub name, to merge into --model"
        )
        group.add_argument(
            "--serve-flags", default="", metavar="FLAGS", help='its flags, as in --serve-flags="--threads 2"'
        )
    else:
        parser.set_defaults(model=None, adapter=None, serve_flags="")
    add = group.add_argument
    add("--tls", action="store_true", help="use TLS, trusting the usual authorities")
    add("--tls-ca", type=read_file, metavar="FILE", help="use TLS, trusting the CAs in this PEM file")
    add("--tls-cert", type=read_file, metavar="FILE", help="a client certificate, for mutual TLS")
    add("--tls-key", type=read_file, metavar="FILE", help="its private key")
    group.description = "A bearer token is taken from STOPLINE_TOKEN."
    parser.set_defaults(refuse=parser.error)


def check_connection_flags(flags: argparse.Namespace) -> None:
    if (flags.tls_cert is None) != (flags.tls_key is None):
        flags.refuse("--tls-cert and --tls-key go together")
    if not flags.model and re.match("https?://", flags.server):
        flags.refuse("--server is the gRPC port's HOST:PORT, not a URL")
    if flags.serve_flags and not flags.model:
        flags.refuse("--serve-flags needs --model")
    if flags.adapter and not flags.model:
        flags.refuse("--adapter needs --model: or give the adapter as --model, if it names its base")
    if flags.model and _uses_tls(flags):
        flags.refuse("the --tls flags are for --server: a private server is on loopback, without TLS")
    if not re.fullmatch("[!-~]*", _token()):
        flags.refuse("STOPLINE_TOKEN must be visible ASCII characters")


@contextmanager
def connect(flags: argparse.Namespace, patience: float = 30) -> Iterator[Client]:
    """A client of a server whose model has loaded. `patience` is as in `Client`. Raises `NoServer`."""
    from service.commands.private_server import private_server
    from stopline import Client

    check_connection_flags(flags)
    # The client's warnings are about how Python spells a list of stops, which a flag cannot get wrong.
    warnings.filterwarnings("ignore", r"stopping\.stop_")
    with ExitStack() as stack:
        try:
            where = stack.enter_context(private_server(flags)) if flags.model else flags.server
        except CannotStart as error:
            raise NoServer(f"the server did not start: {error}") from None
        addresses = [address.strip() for address in where.split(",")]
        wait_for_model(flags, addresses)
        yield stack.enter_context(Client(addresses, token=_token(), tls=_credentials(flags), patience=patience))


def wait_for_model(
    flags: argparse.Namespace, addresses: Sequence[str], timeout: float | None = None
) -> tuple[pb.DescribeResponse, float]:
    """Describe the first of these servers to be ready, and wait for as long as any of them is loading its model.

    Also returns the seconds of that wait, which are fewer than `timeout`. Raises `NoServer`.
    """
    from stopline import Client, Error

    where, began, is_waiting = ",".join(addresses), time.monotonic(), False
    deadline, give_up = began + (timeout or math.inf), None
    while True:
        errors, asked = [], time.monotonic()
        for address in addresses:
            # A new channel each time, because one that has failed waits before it connects again.
            with Client(address, token=_token(), tls=_credentials(flags), patience=0) as client:
                try:
                    # A very short timeout is for the answer, and must not fail a server that is ready.
                    described = client.describe(timeout=min(_REPLY_SECONDS, max(deadline - asked, 2)))
                except Error as error:
                    errors.append(error)
                else:
                    return described, asked - began if is_waiting else 0
        if any(error.details == _LOADING for error in errors):
            if not is_waiting:
                print(f"the model is loading at {where}: waiting for it", file=sys.stderr, flush=True)
            is_waiting, give_up = True, None
        else:
            give_up = give_up or time.monotonic() + _GRACE_SECONDS
            answered = [error for error in errors if not _is_unreachable(error)]
            if answered or time.monotonic() > give_up:
                first = (answered or errors)[0]
                if is_waiting and not answered:
                    raise NoServer(f"the server at {where} stopped while loading its model: its log has the cause")
                raise NoServer(explain(first.code, first.details, where))
        time.sleep(_POLL_SECONDS)
        if is_waiting and time.monotonic() >= deadline:
            raise NoServer(f"the model at {where} is still loading after {timeout:g} s: raise --timeout, or drop it")


def _is_unreachable(error: Error) -> bool:
    """Whether the error is from gRPC's transport. A server's own refusals all begin with these words."""
    return error.code.name == "UNAVAILABLE" and not error.details.startswith(("the server ", "the model "))


def open_channel(flags: argparse.Namespace) -> grpc.Channel:
    """For a command that shows one call's replies as they are, with no second attempt."""
    import grpc

    options, tls = [("grpc.max_receive_message_length", -1)], _credentials(flags)
    return grpc.secure_channel(flags.server, tls, options) if tls else grpc.insecure_channel(flags.server, options)


def metadata() -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {_token()}"),) if _token() else ()


def explain(code: grpc.StatusCode, details: str, server: str) -> str:
    """A failed call's status as one line, with the way out where there is a usual one."""
    status = code.name
    if status == "UNAVAILABLE" and re.search("connect to|connections to all|resolv", details):
        return f"no server answers at {server}: start one with `stopline serve`, or check --server and the --tls flags"
    if "http2 header with status" in details:
        return f"{server} answers HTTP, not gRPC: give the server's --port, which is {DEFAULT_PORT} unless it was set"
    return f"{status}: {details}" + (": set STOPLINE_TOKEN to yours" if status == "UNAUTHENTICATED" else "")


def _token() -> str:
    return os.environ.get(f"{PREFIX}TOKEN", "").strip()


def _uses_tls(flags: argparse.Namespace) -> bool:
    return bool(flags.tls or flags.tls_ca is not None or flags.tls_cert is not None)


def _credentials(flags: argparse.Namespace) -> grpc.ChannelCredentials | None:
    import grpc

    return grpc.ssl_channel_credentials(flags.tls_ca, flags.tls_key, flags.tls_cert) if _uses_tls(flags) else None

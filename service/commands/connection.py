"""How every command reaches a server: a running one, or one that it starts for itself."""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING

from service.commands.start_flags import read_file
from service.settings import DEFAULT_PORT, PREFIX, adapter_name

if TYPE_CHECKING:
    import grpc

    from stopline import Client

_READY = re.compile(r"ready: .* on gRPC (\S+) and")
# These would put the private server where others can reach it, or where this command cannot.
_NOT_INHERITED = ("TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "TOKEN_FILE", "PROBE_PORT")


class NoServer(Exception):
    """The message is one line, for the user."""


def add_connection_flags(parser: argparse.ArgumentParser, embedded: bool = False) -> None:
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
    add("--tls-ca", type=read_file, metavar="FILE", help="use TLS, trusting these")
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
    """A client whose server has answered once. Raises `NoServer`."""
    from stopline import Client, Error

    check_connection_flags(flags)
    # The client's warnings are about how Python spells a list of stops, which a flag cannot get wrong.
    warnings.filterwarnings("ignore", r"stopping\.stop_")
    with ExitStack() as stack:
        where = stack.enter_context(_private_server(flags)) if flags.model else flags.server
        addresses, token, tls = [address.strip() for address in where.split(",")], _token(), _credentials(flags)
        try:
            with Client(addresses, token=token, tls=tls, patience=0.5) as probe:
                probe.describe(timeout=20)
        except Error as error:
            raise NoServer(explain(error.code, error.details, where)) from None
        yield stack.enter_context(Client(addresses, token=token, tls=tls, patience=patience))


def open_channel(flags: argparse.Namespace) -> grpc.Channel:
    """For a command that shows one call's replies as they are, with no second attempt."""
    import grpc

    options, tls = [("grpc.max_receive_message_length", -1)], _credentials(flags)
    return grpc.secure_channel(flags.server, tls, options) if tls else grpc.insecure_channel(flags.server, options)


def metadata() -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {_token()}"),) if _token() else ()


def explain(code: grpc.StatusCode, details: str, server: str) -> str:
    status = code.name
    if status == "UNAVAILABLE" and re.search("connect to|resolv", details):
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


def serve_words(flags: argparse.Namespace) -> list[str]:
    """The private server's flags. Raises `ValueError` if --serve-flags cannot be split."""
    adapter = [f"--adapter={flags.adapter}"] if flags.adapter else []
    return [f"--model={flags.model}", *adapter, *shlex.split(flags.serve_flags)]


@contextmanager
def _private_server(flags: argparse.Namespace) -> Iterator[str]:
    try:
        command = [sys.executable, "-P", "-m", "service.commands", "serve", *serve_words(flags)]
    except ValueError as error:
        raise NoServer(f"--serve-flags: {error}") from None
    command += ["--host", "127.0.0.1", "--port", "0", "--http-port", "0", "--log-level", "info", "--log-format", "text"]
    environment = {name: value for name, value in os.environ.items() if name.removeprefix(PREFIX) not in _NOT_INHERITED}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=environment,
        text=True,
        errors="replace",
        # Ctrl-C is for the command, which ends the server when it has saved its work.
        start_new_session=True,
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    ) as process:
        try:
            assert process.stderr
            yield _wait_until_ready(process.stderr)
        finally:
            process.kill()


def _wait_until_ready(log: IO[str]) -> str:
    last = "it gave no cause"
    for line in log:
        if ready := _READY.search(line):
            # A pipe that nobody read would fill, and stop the server.
            threading.Thread(target=_discard, args=(os.dup(log.fileno()),), daemon=True).start()
            return ready[1]
        if " INFO " in line:
            print(line.partition(" INFO ")[2], end="", file=sys.stderr)
        # These say that the answers may not be the fine-tune's.
        elif "the adapter " in (warning := line.partition(" WARNING ")[2]):
            print(f"warning: {warning}", end="", file=sys.stderr)
        last = line.rpartition(" ERROR ")[2].strip() or last
    raise NoServer(f"the server did not start: {last}")


def _discard(pipe: int) -> None:
    while os.read(pipe, 65536):
        pass
    os.close(pipe)


_set_process_option = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _end_with_parent() -> None:
    """PR_SET_PDEATHSIG: a command that is killed leaves no server behind."""
    if _set_process_option:
        _set_process_option(1, signal.SIGKILL)

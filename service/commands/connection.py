"""How a command reaches a server: a running one, or one that it starts for itself."""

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
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, TYPE_CHECKING

from service.commands.start_flags import read_file
from service.settings import DEFAULT_PORT, PREFIX

if TYPE_CHECKING:
    from stopline import Client

_READY = re.compile(r"ready: .* on gRPC (\S+) and")
# These would put the private server where others can reach it, or where this command cannot.
_NOT_INHERITED = ("TLS_CERT", "TLS_KEY", "TLS_CLIENT_CA", "TOKEN_FILE", "PROBE_PORT")


class NoServer(Exception):
    """The message is one line, for the user."""


def add_connection_flags(parser: argparse.ArgumentParser, embedded: bool) -> None:
    group = parser.add_argument_group("server")
    where = group.add_mutually_exclusive_group().add_argument
    server = os.environ.get(f"{PREFIX}SERVER") or f"127.0.0.1:{DEFAULT_PORT}"
    where(
        "--server", default=server, metavar="HOST:PORT", help="or STOPLINE_SERVER; with commas (default: %(default)s)"
    )
    if embedded:
        where("--model", metavar="NAME", help="start a private server on this model or folder instead")
        group.add_argument(
            "--serve-flags", default="", metavar="FLAGS", help='its flags, as in --serve-flags="--threads 2"'
        )
    else:
        parser.set_defaults(model=None, serve_flags="")
    add = group.add_argument
    add("--token", default=os.environ.get(f"{PREFIX}TOKEN"), help="a bearer token; better given as STOPLINE_TOKEN")
    add("--tls", action="store_true", help="use TLS, trusting the usual authorities")
    add("--ca", type=read_file, metavar="FILE", help="use TLS, trusting these")
    add("--cert", type=read_file, metavar="FILE", help="a client certificate, for mutual TLS")
    add("--key", type=read_file, metavar="FILE", help="its private key")


@contextmanager
def connect(flags: argparse.Namespace, patience: float = 30) -> Iterator[Client]:
    """A client whose server has answered once. Raises `NoServer`."""
    import grpc

    from stopline import Client, Error

    if (flags.cert is None) != (flags.key is None):
        raise NoServer("--cert and --key go together")
    secure = flags.tls or flags.ca or flags.cert
    if flags.serve_flags and not flags.model:
        raise NoServer("--serve-flags needs --model")
    if secure and flags.model:
        raise NoServer("TLS is for --server: a private server is on loopback, without it")
    if flags.token and not re.fullmatch(r"\s*[!-~]+\s*", flags.token):
        raise NoServer("the token must be visible ASCII characters")
    tls = grpc.ssl_channel_credentials(flags.ca, flags.key, flags.cert) if secure else None
    with ExitStack() as stack:
        where = stack.enter_context(_private_server(flags.model, flags.serve_flags)) if flags.model else flags.server
        addresses = [address.strip() for address in where.split(",")]
        try:
            with Client(addresses, token=flags.token, tls=tls, patience=0.5) as probe:
                probe.describe(timeout=20)
        except Error as error:
            if error.code.name == "UNAUTHENTICATED" or "loading" in error.details:
                raise NoServer(str(error)) from None
            way_out = "check the TLS flags" if secure else "start one with `stopline serve`, or pass --server"
            raise NoServer(f"no server answers at {where}: {way_out}") from None
        yield stack.enter_context(Client(addresses, token=flags.token, tls=tls, patience=patience))


@contextmanager
def _private_server(model: str, serve_flags: str) -> Iterator[str]:
    try:
        command = [sys.executable, "-P", "-m", "service.commands", "serve", "--model", model, *shlex.split(serve_flags)]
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

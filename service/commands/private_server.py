"""The server that a command starts for itself when it is given --model. Run as a module, this file is that server."""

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
from contextlib import contextmanager
from typing import IO

from service.commands import serve
from service.errors import CannotStart
from service.settings import Settings, add_flags, read_settings

_READY = re.compile(r"ready: .* on gRPC (\S+) and")
# These come last, so they win over --serve-flags, variables and a config file.
_FIXED = ("--host=127.0.0.1", "--port=0", "--http-port=0", "--log-level=info", "--log-format=text")
# From a variable or a config file, these are meant for a public server. They would lock this command out, take that
# server's port, let web pages call a server that has no tokens, or put another model's name on the results.
_NOT_INHERITED = (
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "token_file",
    "probe_port",
    "cors_origins",
    "served_model_name",
)


def private_settings(flags: argparse.Namespace) -> Settings:
    """The settings that the private server will have. Exits for bad --serve-flags, and raises `CannotStart`."""
    return read_settings(_parse(_words(flags)), os.environ, flags_only=_NOT_INHERITED)


@contextmanager
def private_server(flags: argparse.Namespace) -> Iterator[str]:
    """Yields the gRPC address once the model is ready, and kills the server on leaving. Raises `CannotStart`."""
    # Checked here, because only the last line of the server's own output would be shown.
    private_settings(flags)
    command = [sys.executable, "-P", "-m", __name__, *_words(flags)]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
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


def _words(flags: argparse.Namespace) -> list[str]:
    adapter = [f"--adapter={flags.adapter}"] if flags.adapter else []
    try:
        return [f"--model={flags.model}", *adapter, *shlex.split(flags.serve_flags), *_FIXED]
    except ValueError as error:
        raise CannotStart(f"--serve-flags: {error}") from None


def _parse(words: list[str]) -> argparse.Namespace:
    add_flags(parser := argparse.ArgumentParser("--serve-flags", usage='%(prog)s="FLAGS OF `stopline serve`"'))
    return parser.parse_args(words)


def _wait_until_ready(log: IO[str]) -> str:
    last = "it gave no cause"
    for line in log:
        if ready := _READY.search(line):
            # A pipe that nobody read would fill, and stop the server.
            threading.Thread(target=_discard, args=(os.dup(log.fileno()),), daemon=True).start()
            return ready[1]
        if " INFO " in line:
            print(line.partition(" INFO ")[2], end="", file=sys.stderr)
        # Warnings about the adapter are passed on, since the answers may not be the fine-tune's.
        elif "the adapter " in (warning := line.partition(" WARNING ")[2]):
            print(f"warning: {warning}", end="", file=sys.stderr)
        last = line.rpartition(" ERROR ")[2].strip() or last
    raise CannotStart(last)


def _discard(pipe: int) -> None:
    while os.read(pipe, 65536):
        pass
    os.close(pipe)


_set_process_option = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def _end_with_parent() -> None:
    """PR_SET_PDEATHSIG: a command that is killed leaves no server behind."""
    if _set_process_option:
        _set_process_option(1, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(serve.run(_parse(sys.argv[1:]), flags_only=_NOT_INHERITED))

"""The `stopline` command. A subcommand imports what is slow only when it runs, so that help is quick."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import stopline
from service.commands.connection import NoServer

INTERRUPTED = 130
COMMANDS = ("serve", "generate", "chat", "doctor", "batch", "report", "calibrate")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("stopline", description="An LLM inference server whose generations end correctly.")
    parser.add_argument("--version", action="version", version=f"stopline {stopline.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = importlib.import_module(f"{__name__}.{name}")
        summary, _, more = (command.__doc__ or "").partition("\n\n")
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=more, allow_abbrev=False)
        subparser.set_defaults(run=command.run)
        command.add_flags(subparser)
    flags = parser.parse_args(arguments)
    # gRPC's own log would repeat, less clearly, what is reported anyway.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        return int(flags.run(flags))
    except NoServer as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1

"""Serve a model over gRPC and OpenAI-compatible HTTP.

Every flag is also an environment variable and a key of the --config file: --http-port is STOPLINE_HTTP_PORT and
http-port. A flag wins over its variable, and the variable over the file. vLLM's common flags, such as --max-model-len
and -tp, either work or say what to use instead.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
from collections.abc import Collection

from service.errors import CannotStart
from service.network.ports import listen
from service.processes.placement import read_placement
from service.settings import add_flags, read_settings
from service.telemetry.logs import configure_logging

__all__ = ["add_flags", "run"]

# These libraries would size their thread pools by the node's cores, and take those cores from the model.
_QUIET_LIBRARIES = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}


def run(flags: argparse.Namespace, flags_only: Collection[str] = ()) -> int:
    """Returns only if the server cannot start. `flags_only` is as in `read_settings`."""
    warnings: list[str] = []
    try:
        settings = read_settings(flags, os.environ, flags_only=flags_only, warn=warnings.append)
        placement = read_placement(settings, os.environ)
    except CannotStart as error:
        print(f"stopline serve: error: {error}", file=sys.stderr)
        return 2
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    configure_logging(settings.log_format, settings.log_level)

    if placement and placement.rank:
        from service.follower import follow

        status = follow(settings, placement)
    else:
        log = logging.getLogger("stopline")
        for warning in warnings:
            log.warning("%s", warning)
        try:
            # The imports below take a second or two. With the port open, a client waits instead of finding no server.
            held_port = listen("--port", settings.host, settings.port)
        except CannotStart as error:
            log.error("%s", error)
            return 1
        from service.server import serve

        status = serve(settings, held_port)
    logging.shutdown()
    # An ordinary exit would wait for the threads of an interrupted download.
    os._exit(status)

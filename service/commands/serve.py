"""Serve a model over gRPC and OpenAI-compatible HTTP.

Every flag is also an environment variable: --http-port is STOPLINE_HTTP_PORT.
"""

from __future__ import annotations

import argparse
import logging
import os
import sys

from service.errors import CannotStart
from service.processes.placement import read_placement
from service.settings import add_flags, read_settings
from service.telemetry.logs import configure_logging

__all__ = ["add_flags", "run"]

# Their thread pools would be sized by the node's cores, and would only take cores from the model.
_QUIET_LIBRARIES = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1", "GRPC_ENABLE_FORK_SUPPORT": "0"}


def run(flags: argparse.Namespace) -> int:
    try:
        settings = read_settings(flags, os.environ)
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
        from service.server import serve

        status = serve(settings)
    logging.shutdown()
    # An ordinary exit would wait for the threads of an interrupted download.
    os._exit(status)

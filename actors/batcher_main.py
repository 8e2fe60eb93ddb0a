"""The batcher's process: `python -m actors.batcher_main SOCKET OPTIONS`.

It is a fresh interpreter, because gRPC does not survive a fork. It exits when the front end closes its standard input.
It ignores SIGINT and SIGTERM, which a terminal or a supervisor sends to the whole process group, so that the front end
can drain first.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.core import Engine
    from engine.options import Options


def main() -> int:
    tie_to_front_end()

    # These imports are slow, so they come after the signals are set up.
    from actors.messages import LoadFailed, Loading
    from actors.wire import encode
    from engine.backend import CannotServe
    from engine.loading import load_engine
    from engine.options import Options

    connection, options = socket.socket(fileno=int(sys.argv[1])), Options(**json.loads(sys.argv[2]))
    try:
        engine = load_engine(options, lambda news: connection.sendall(encode([Loading(news)])))
    except (CannotServe, MemoryError, OSError) as error:
        connection.sendall(encode([LoadFailed(explain(error))]))
        return 1
    serve(engine, options, connection)
    return 0


def tie_to_front_end() -> None:
    """Ignore SIGINT and SIGTERM, and exit as soon as standard input closes."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_front_end, daemon=True).start()


def explain(error: Exception) -> str:
    return "too little memory to load the model" if isinstance(error, MemoryError) else str(error)


def serve(engine: Engine, options: Options, connection: socket.socket) -> None:
    """Send `Ready`, and run the batcher actor until the front end has gone."""
    import trio

    from actors.batcher import run_batcher
    from actors.messages import Ready
    from actors.wire import Wire, encode
    from engine.backend import BLOCK
    from engine.loading import weights_digest

    backend, blocks = engine.backend, engine.scheduler.total_blocks
    ready = Ready(
        backend.name,
        backend.device,
        backend.vocabulary_size,
        engine.context,
        blocks,
        blocks * BLOCK,
        weights_digest(options, backend),
        backend.capabilities,
    )
    # Otherwise a full garbage collection would walk everything that loading has built, and stall the running streams.
    gc.freeze()
    connection.sendall(encode([ready]))

    async def run() -> None:
        wire = Wire(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))
        await run_batcher(engine, wire, wire)

    trio.run(run)


def _exit_with_front_end() -> None:
    """Watch standard input, because nothing reads the socket while a model loads or a step hangs."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    sys.exit(main())

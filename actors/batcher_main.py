"""The batcher's process: `python -m actors.batcher_main SOCKET OPTIONS`.

It is a fresh interpreter, because gRPC does not survive a fork. The front end decides when it ends: it ignores the
signals that a terminal or a supervisor sends to the whole group, and exits when its standard input closes.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import socket
import sys
import threading


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_front_end, daemon=True).start()

    # These take a while, and so come after the signals are dealt with.
    import trio

    from actors.batcher import run_batcher
    from actors.messages import LoadFailed, Loading, Ready
    from actors.wire import Wire, encode
    from engine.backend import BLOCK, CannotServe
    from engine.loading import load_engine, weights_digest
    from engine.options import Options

    connection, options = socket.socket(fileno=int(sys.argv[1])), Options(**json.loads(sys.argv[2]))
    try:
        engine = load_engine(options, lambda news: connection.sendall(encode([Loading(news)])))
    except (CannotServe, MemoryError, OSError) as error:
        cause = "too little memory to load the model" if isinstance(error, MemoryError) else str(error)
        connection.sendall(encode([LoadFailed(cause)]))
        return 1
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
    # A full collection would walk all that loading has built, in the middle of somebody's stream.
    gc.freeze()
    connection.sendall(encode([ready]))

    async def serve() -> None:
        wire = Wire(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))
        await run_batcher(engine, wire, wire)

    trio.run(serve)
    return 0


def _exit_with_front_end() -> None:
    """The socket would say the same, but nobody reads it while a model loads or a step hangs."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    sys.exit(main())

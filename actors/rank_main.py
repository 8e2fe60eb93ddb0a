"""The process of one tensor-parallel rank: `python -m actors.rank_main WATCH OPTIONS PLACE RELEASE [SOCKET]`.

Rank 0 is also the batcher, and talks to the front end on SOCKET. On the socket WATCH, every rank sends heartbeats to
the front end that started it, and finally the reason why it stops. When one rank ends, all do.
"""

from __future__ import annotations

import gc
import json
import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import NoReturn

from actors.batcher_main import explain, serve, tie_to_front_end


def main() -> None:
    tie_to_front_end()

    from actors.messages import SILENCE, SILENCE_WHILE_LOADING, Beat, Loading, Message, Stopped
    from actors.wire import encode

    watch, sending, serving = socket.socket(fileno=int(sys.argv[1])), threading.Lock(), threading.Event()

    # A front end that is frozen must not keep this process from ending.
    watch.settimeout(5)

    def tell(message: Message) -> None:
        with sending, suppress(OSError):
            watch.sendall(encode([message]))

    def beat() -> None:
        while True:
            tell(Beat(serving.is_set()))
            time.sleep(1)

    def stop(cause: str) -> NoReturn:
        tell(Stopped(cause))
        os._exit(1)

    threading.Thread(target=beat, daemon=True).start()

    from engine.backend import CannotServe
    from engine.loading import load_backend, start_engine
    from engine.options import Options
    from engine.parallel.agreement import require_same_release
    from engine.parallel.group import Group
    from engine.parallel.leading import Leader, follow
    from engine.parallel.meeting import Place
    from engine.parallel.peers import Peers

    options, place = Options(**json.loads(sys.argv[2])), Place(**json.loads(sys.argv[3]))
    peers = Peers(place.rank, SILENCE_WHILE_LOADING, stop)

    def report(news: str) -> None:
        tell(Loading(news))

    def begin_serving() -> None:
        gc.freeze()
        peers.patience = SILENCE
        serving.set()
        tell(Beat(True))

    try:
        report(f"rank {place.rank} of {place.size} is waiting for the others at {place.address}:{place.port}")
        group = Group(place, peers)
        require_same_release(sys.argv[4], group)
        own = load_backend(options, report, group)
        if place.rank:
            follow(own, group, begin_serving)
        leader = Leader(own, group)
        engine = start_engine(leader, options, report)
        leader.begin_serving()
        begin_serving()
        serve(engine, options, socket.socket(fileno=int(sys.argv[5])))
    except (CannotServe, MemoryError, OSError) as error:
        peers.fail(explain(error))
    except Exception as error:
        traceback.print_exc()
        peers.fail(traceback.format_exception_only(error)[0].partition("\n")[0][:300])
    # An ordinary exit would wait for collectives to be torn down.
    os._exit(0)


if __name__ == "__main__":
    main()

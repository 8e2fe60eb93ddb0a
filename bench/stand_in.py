"""`stopline serve` with a fake engine, whose every step takes `STEP` seconds and no CPU.

The front end and the batcher actor are the real ones. As on a GPU, a second step can be queued behind the running one.
"""

import socket
import sys
import time
from types import SimpleNamespace

import trio

from actors.batcher import run_batcher
from actors.batcher_main import tie_to_front_end
from actors.messages import Ready
from actors.wire import Wire, encode
from engine.interface import Capabilities, Sampled

STEP = 0.012
PROGRAM = (sys.executable, "-m", "bench.stand_in")
CONTEXT, CACHE_TOKENS = 4096, 1 << 20


class Device:
    """The part of `Engine` that the batcher uses. Each request's output is its prompt, repeated."""

    overlaps = True

    def __init__(self):
        self.scheduler = SimpleNamespace(running=0, used_blocks=0, preemptions=0)
        self._prompts, self._said, self._credited, self._flights = {}, {}, set(), []

    def __len__(self):
        return len(self._prompts)

    @property
    def in_flight(self):
        return len(self._flights)

    def admit(self, request, tokens, *_):
        self._prompts[request], self._said[request] = tokens, 0
        self.scheduler.running = len(self)

    def grant(self, request, *_):
        self._credited.add(request)

    def renew(self, request):
        if not (self._flights and request in self._flights[-1][1]):
            self._credited.add(request)

    def pause(self, request):
        pass

    def release(self, request):
        del self._prompts[request], self._said[request]
        self._credited.discard(request)
        self.scheduler.running = len(self)

    def launch(self):
        self.launch_ahead(set())

    def launch_ahead(self, renewed):
        if requests := self._credited | renewed:
            begins = max([time.monotonic(), *(ends for ends, _ in self._flights)])
            self._flights.append((begins + STEP, requests))
            self._credited = set()

    def due(self):
        return list(self._flights[0][1] & self._prompts.keys())

    def is_done(self):
        return time.monotonic() >= self._flights[0][0]

    def collect(self):
        due, (ends, _), results = self.due(), self._flights.pop(0), []
        time.sleep(max(0, ends - time.monotonic()))
        for request in due:
            prompt, said = self._prompts[request], self._said[request]
            self._said[request] += 1
            results.append(Sampled(request, (prompt[said % len(prompt)],), (False,), (), (), 0))
        return results


async def be_the_batcher(connection):
    ready = Ready(
        "stand-in", "none", 1024, CONTEXT, CACHE_TOKENS // 16, CACHE_TOKENS, b"", Capabilities(0, False, True)
    )
    connection.sendall(encode([ready]))
    wire = Wire(trio.SocketStream(trio.socket.from_stdlib_socket(connection)))
    await run_batcher(Device(), wire, wire)


def be_the_front_end():
    from service.commands import main
    from service.processes import batcher

    open_module = batcher.open_module
    batcher.open_module = lambda _, *rest: open_module("bench.stand_in", *rest)
    return main()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        sys.exit(be_the_front_end())
    tie_to_front_end()
    trio.run(be_the_batcher, socket.socket(fileno=int(sys.argv[1])))

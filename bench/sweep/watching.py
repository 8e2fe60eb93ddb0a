"""Runs a server under a memory cap, and measures what a load costs its front end."""

import asyncio
import http.client
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from bench.sweep.models import BUILDERS, CONTEXT
from bench.sweep.sending import encode, open_channel, send
from service.calls.memory import BYTES_A_CACHED_TOKEN, MB, USUAL_BYTES
from tests.running import serving

# The default of --request-memory, with a KV cache of one context.
REQUEST_MB = (USUAL_BYTES + BYTES_A_CACHED_TOKEN * CONTEXT) // MB
# Restart a server that has kept this much memory from earlier loads, since reusing it would hide new growth.
MOST_KEPT_MB = 48
SETTLING_SECONDS = 20
_FLAGS = ("--threads", 1, "--tool-syntax", "hermes", "--step-tokens", 4096, "--kv-cache-tokens", CONTEXT)
_BUSY = ("request_memory_bytes", "requests_running", "requests_waiting", "waiting_tokens")


@dataclass
class Cost:
    result: object = None
    megabytes: float = 0
    seconds: float = 0
    # The most CPU time that passed while one /live waited.
    stall: float = 0
    # The most that the server's own count reached, if that was watched.
    counted_megabytes: float = 0
    tokens: int = 0
    faults: list = field(default_factory=list)


class Subject:
    """Keeps one server running, and starts another when it has died, has grown, or has the wrong model."""

    def __init__(self, folder, cap_megabytes):
        self._folder, self._cap = folder, cap_megabytes
        self._stack, self._model = ExitStack(), None

    def close(self):
        self._stack.close()
        self._model = None

    def server(self, model):
        if model == self._model and self._is_alive() and (self._is_fresh() or self._is_fresh(collected=True)):
            return self._server
        self.close()
        if not (folder := self._folder / model).exists():
            BUILDERS[model](folder)
        self._server = self._stack.enter_context(serving(folder, *_FLAGS))
        self._model, self._front, self._log_read = model, psutil.Process(self._server.process.pid), 0
        # The first format builds tables of the vocabulary, once in the life of a process.
        self._send_small(guided_regex="a")
        self._fresh = self._megabytes()
        return self._server

    def measure(self, model, load, counted=False):
        """Measure `load(send)`, an async function, until the server is idle again."""
        server, cost, done = self.server(model), Cost(), threading.Event()
        tokens, size = self._metrics()["completion_tokens_total"], self._megabytes()
        # This resets the process's peak RSS.
        Path(f"/proc/{self._front.pid}/clear_refs").write_text("5")
        began = self._seconds()
        with ThreadPoolExecutor() as pool:
            watches = [self._cap_memory, self._probe, *[self._read_count] * counted]
            for watch in watches:
                pool.submit(watch, cost, done)
            try:
                cost.result = asyncio.run(self._run(load))
                cost.tokens = self._settle(cost)["completion_tokens_total"] - tokens
                cost.seconds, cost.megabytes = self._seconds() - began, self._megabytes("VmHWM") - size
            except (OSError, psutil.Error, http.client.HTTPException, TypeError):
                if self._is_alive():
                    raise
                cost.faults.append("the server died")
            finally:
                done.set()
        log = server.log[self._log_read :]
        self._log_read += len(log)
        if "Traceback" in log:
            cost.faults.append(f"the log has a fault: {log[log.index('Traceback') :][:3000]}")
        if cost.faults:
            self.close()
        return cost

    def _is_fresh(self, collected=False):
        # The server collects its garbage when the next request comes.
        if collected:
            self._send_small()
        return self._megabytes() < self._fresh + MOST_KEPT_MB

    def _send_small(self, **more):
        request = encode("/v1/completions", {"prompt": "hi", "max_tokens": 1} | more)
        asyncio.run(self._run(lambda send: send(request)))

    async def _run(self, load):
        async with open_channel(self._server) as channel:
            return await load(lambda request: send(self._server, channel, request))

    def _settle(self, cost):
        deadline = time.monotonic() + SETTLING_SECONDS
        while busy := [name for metrics in [self._metrics()] for name in _BUSY if metrics[name]]:
            if time.monotonic() > deadline:
                cost.faults.append(f"stopline_{busy[0]} is not back at 0")
                break
            time.sleep(0.05)
        return self._metrics()

    def _cap_memory(self, cost, done):
        while not done.wait(0.01):
            if self._megabytes() > self._cap:
                cost.faults.append(f"killed at the cap of {self._cap} MB")
                self._front.kill()
                return

    def _probe(self, cost, done):
        connection = http.client.HTTPConnection("127.0.0.1", self._server.http_port)
        with suppress(OSError, psutil.Error, http.client.HTTPException):
            while not done.wait(0.04):
                before = self._seconds()
                connection.request("GET", "/live")
                connection.getresponse().read()
                cost.stall = max(cost.stall, self._seconds() - before)
        connection.close()

    def _read_count(self, cost, done):
        while not done.wait(0.1):
            cost.counted_megabytes = max(cost.counted_megabytes, self._metrics()["request_memory_bytes"] / MB)

    def _metrics(self):
        samples = re.findall(r"^stopline_(\w+) (\S+)$", self._server.get("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in samples}

    def _megabytes(self, key="VmRSS"):
        return int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{self._front.pid}/status").read_text())[1]) / 1024

    def _seconds(self):
        return sum(self._front.cpu_times()[:2])

    def _is_alive(self):
        return self._server.process.poll() is None

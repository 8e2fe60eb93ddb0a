"""One run of ghz against a server on loopback, with what the server counted meanwhile.

No config names the proto, so every run also checks that reflection gives ghz all that it needs.
"""

import json
import math
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from stopping import Reason

CONFIGS = Path(__file__).parent
ROOT = CONFIGS.parent.parent
GHZ = ROOT / ".tools/bin/ghz"
# ghz's spellings.
OK, REFUSED = "OK", "ResourceExhausted"
# As in the Deployment's readiness probe.
HEALTH_TIMEOUT = 3.0
HEALTH_PERIOD = 0.25


@dataclass(frozen=True)
class Run:
    name: str
    # From the first call's start to the last call's end.
    seconds: float
    # Each call's latency in seconds, by its status.
    latencies: dict[str, list[float]]
    errors: dict[str, int]
    # The server's count of each finish reason. ghz reads no replies, so an OK tells it nothing about the answer.
    finishes: Counter[str]
    # Each health check's latency; infinite if it failed.
    health: list[float]
    # The seconds to each answer's first token, from the server's request log.
    first_tokens: tuple[float, ...] = ()

    def count(self, status):
        return len(self.latencies.get(status, ()))

    def faults(self, statuses, reasons):
        """What is wrong with this run, if calls may end only with these statuses and answers for these reasons."""
        for status in sorted(self.latencies.keys() - statuses):
            example = next((error for error in self.errors if f"code = {status} " in error), "no message")
            yield f"{self.count(status)} calls ended with {status} ({example})"
        for reason in sorted(self.finishes.keys() - reasons):
            yield f"{self.finishes[reason]} answers ended for the reason {reason}"
        if not self.count(OK):
            yield "no call ended with OK"
        if self.finishes.total() != self.count(OK):
            yield f"ghz saw {self.count(OK)} answers but the server finished {self.finishes.total()}"
        if math.inf in self.health:
            yield f"{self.health.count(math.inf)} of {len(self.health)} health checks failed"


def percentile(values, share):
    """By nearest rank."""
    return sorted(values)[math.ceil(share * len(values)) - 1]


def run(server, config, *flags, name=None, keep=None, request_log=None):
    """Run a config, with `flags` over it. ghz's own report is kept in the folder `keep`."""
    name = name or config
    command = [GHZ, "--config", CONFIGS / f"{config}.toml", "--format", "json", *map(str, flags), server.address]
    logged = len(_first_tokens(request_log))
    before, over = _finishes(server), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        health = threads.submit(_watch_health, server, over)
        try:
            done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        finally:
            over.set()
    # ghz exits with 0 however its calls end, so this is a fault in the config or the connection.
    if done.returncode:
        raise SystemExit(f"{name}: ghz failed: {done.stderr.strip()}")
    if server.process.poll() is not None:
        raise SystemExit(f"{name}: the server exited with status {server.process.returncode}:\n{server.log}")
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
        (keep / f"{name}.json").write_text(done.stdout)
    report, latencies = json.loads(done.stdout), {}
    for call in report["details"] or ():
        latencies.setdefault(call["status"], []).append(call["latency"] / 1e9)
    finishes = _finishes(server) - before
    seconds, first_tokens = report["total"] / 1e9, _first_tokens(request_log)[logged:]
    return Run(name, seconds, latencies, report["errorDistribution"], finishes, health.result(), first_tokens)


def _first_tokens(request_log):
    lines = map(json.loads, request_log.read_text().splitlines()) if request_log else ()
    # A call whose deadline came before any token has waited for all its time.
    return tuple(line["first_token_seconds"] or line["seconds"] for line in lines)


def _finishes(server):
    reasons = (reason.name.lower() for reason in Reason)
    return Counter({reason: int(server.metric("stopline_finished_total", reason=reason)) for reason in reasons})


def _watch_health(server, over):
    """Ask for readiness by gRPC and by HTTP in turn, each time on a new connection as a kubelet does."""

    def by_grpc():
        with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            request = HealthCheckRequest(service="stopline.v1.GenerationService")
            return HealthStub(channel).Check(request, timeout=HEALTH_TIMEOUT).status == HealthCheckResponse.SERVING

    def by_http():
        server.get("/health")
        return True

    latencies = []
    while not (latencies and over.wait(HEALTH_PERIOD)):
        for check in (by_grpc, by_http):
            start = time.monotonic()
            try:
                ready = check()
            except (grpc.RpcError, OSError):
                ready = False
            latency = time.monotonic() - start
            latencies.append(latency if ready and latency <= HEALTH_TIMEOUT else math.inf)
    return latencies

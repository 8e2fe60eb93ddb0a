"""Times the whole server on the same workload as the engine alone, with a gRPC stream for each request."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

from bench.gpu.baseline import require_checkpoint
from bench.gpu.kernels import require_no_fallback
from bench.gpu.shapes import SAMPLINGS
from tests.running import serving

SERVER_TARGET = 0.9
# One Python client cannot read messages as fast as a GPU produces them.
CLIENTS = 4


def time_streams(run, figures):
    require_checkpoint(run)
    requests, alone, missed = run.shape.workload(), run.figures_of("engine"), []
    flags = *run.server_flags, "--max-running", len(requests), "--no-prefix-caching"
    with serving(run.checkpoint, *flags) as server, ExitStack() as stack:
        require_no_fallback(server.log.splitlines())
        command, pipes = [sys.executable, "-m", "bench.gpu.client", server.address], subprocess.PIPE
        clients = [
            stack.enter_context(subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True)) for _ in range(CLIENTS)
        ]
        front = server.processes()[0]
        _ask(clients, [(tokens, 2) for tokens, _ in requests[:16]], SAMPLINGS["Qwen's sampling"])
        for name, settings in SAMPLINGS.items():
            began, spent = time.perf_counter(), sum(front.cpu_times()[:2])
            tokens = _ask(clients, requests, settings)
            figures[f"{name}: tokens/s"] = rate = tokens / (time.perf_counter() - began)
            figures[f"{name}: µs of the front end a token"] = (sum(front.cpu_times()[:2]) - spent) / tokens * 1e6
            if engine_rate := alone.get(f"{name}: tokens/s"):
                figures[f"{name}: share of the engine's rate"] = rate / engine_rate
                if rate < SERVER_TARGET * engine_rate:
                    missed.append(f"with {name}, the server is under {SERVER_TARGET:.0%} of the engine alone")
    return missed


def _ask(clients, requests, settings):
    for index, client in enumerate(clients):
        print(json.dumps([requests[index :: len(clients)], settings]), file=client.stdin, flush=True)
    tokens = sum(int(client.stdout.readline()) for client in clients)
    assert tokens == sum(count for _, count in requests), "some tokens never came"
    return tokens

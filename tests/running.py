"""A real `stopline serve` process, for tests and benchmarks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from stopline.v1.generation_pb2_grpc import GenerationServiceStub

STOPLINE = str(Path(sys.executable).with_name("stopline"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 180


def eventually(condition, what="the condition"):
    """Wait for something that must come, with a patience that only a fault uses up."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} never came"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_until_ready(self):
        def ports():
            assert self.process.poll() is None, self.log
            return re.search(r"ready: .* on gRPC \S+:(\d+) and HTTP \S+?:(\d+)", self.log)

        self.port, self.http_port = map(int, eventually(ports, "readiness").groups())
        self.address = f"127.0.0.1:{self.port}"
        self.channel = grpc.insecure_channel(self.address, [("grpc.max_receive_message_length", -1)])
        self.stub = GenerationServiceStub(self.channel)

    def get(self, path):
        with urllib.request.urlopen(f"http://127.0.0.1:{self.http_port}{path}", timeout=PATIENCE) as response:
            return response.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        samples = [s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples]
        assert any(sample.name == name for sample in samples), f"there is no metric {name}"
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_until_idle(self):
        names = ("stopline_requests_running", "stopline_requests_waiting", "stopline_kv_cache_usage_ratio")
        eventually(lambda: not any(map(self.metric, (*names, "stopline_request_memory_bytes"))), "idleness")

    def processes(self):
        front = psutil.Process(self.process.pid)
        return [front, *front.children(recursive=True)]

    def batcher(self):
        return next(process for process in self.processes() if is_batcher(process))


def is_batcher(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return "actors.batcher_main" in process.cmdline()


def serving(model, *flags, env=None, wait=True, program=(STOPLINE,)):
    """Serves on free loopback ports, unless `flags` name others."""
    command = [*program, "serve", "--model", str(model), "--port", "0", "--http-port", "0", *map(str, flags)]
    return started(command, env, wait)


@contextlib.contextmanager
def started(command, env=None, wait=True):
    """Any command that starts a server."""
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (env or {}), start_new_session=True
        )
        server = Server(process, Path(log.name))
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            if hasattr(server, "channel"):
                server.channel.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

"""Starts llama-server on loopback, and times requests to it."""

import contextlib
import json
import subprocess
import time
import urllib.request

import psutil

from bench.timing import Timed, together
from engine.machine import usable_cores
from tests.running import eventually
from tests.workloads import free_port


class LlamaServer:
    name = "llama-server"

    def __init__(self, process, port, flash_attention):
        self.process, self._url = psutil.Process(process.pid), f"http://127.0.0.1:{port}"
        self.setting = f"-fa {flash_attention}"

    def is_ready(self):
        assert self.process.status() != psutil.STATUS_ZOMBIE, "llama-server has exited: can it read this file?"
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self._url}/health", timeout=2):
            return True
        return False

    def run(self, requests):
        return together(self.timed, requests)

    def timed(self, start):
        """The same request as stopline gets. Samplers that llama-server has on by default are switched off."""
        sampling = start.sampling
        body = {"prompt": list(start.tokens.ids), "n_predict": start.stopping.max_tokens, "ignore_eos": True}
        body |= {"temperature": sampling.temperature, "stream": True, "cache_prompt": False}
        if sampling.temperature:
            body |= {"top_p": sampling.top_p, "top_k": 0, "min_p": 0}
        request = urllib.request.Request(f"{self._url}/completion", json.dumps(body).encode())
        began, arrivals = time.perf_counter(), []
        with urllib.request.urlopen(request, timeout=1800) as response:
            for line in response:
                if line.startswith(b"data: "):
                    arrivals.append(time.perf_counter())
                    last = line
        # The last message has the counts and no token.
        return Timed(began, arrivals[:-1], json.loads(last[6:])["tokens_predicted"])


@contextlib.contextmanager
def llama_server(program, gguf, slots, slot_tokens, flash_attention):
    port = free_port()
    command = [program, "-m", gguf, "--host", "127.0.0.1", "--port", port, "-np", slots, "-c", slots * slot_tokens]
    command += ["--cache-ram", 0, "-fa", flash_attention, "--threads", usable_cores()]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        peer = LlamaServer(process, port, flash_attention)
        eventually(peer.is_ready, "llama-server")
        yield peer
    finally:
        process.kill()
        process.wait()

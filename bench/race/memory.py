"""Measures the memory of a server's processes, in megabytes of PSS."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from bench.timing import megabytes

ALLOWANCE = 400


def watch_start(server, began):
    """Wait for a server that has just been started. Memory is sampled meanwhile, which slows the start a little."""
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        ready = pool.submit(lambda: server.wait_until_ready() or time.perf_counter())
        while not ready.done():
            with contextlib.suppress(psutil.Error):
                peak = max(peak, megabytes(server.processes()))
            time.sleep(0.05)
    seconds, held = ready.result() - began, megabytes(server.processes())
    return {"ready_seconds": seconds, "ready_mb": held, "loading_peak_mb": max(peak, held)}


def touched_cache(server):
    """The resident megabytes of the KV cache, found as the only anonymous mapping of its size. None if that fails."""
    # The log rounds to 10 MB.
    size = float(re.search(r"KV cache of \d+ tokens.*?([\d.]+) GB", server.log)[1]) * 1e9
    mappings = server.batcher().memory_maps(grouped=False)
    found = [each for each in mappings if each.path == "[anon]" and abs(each.size - size) < 8e6]
    return found[0].pss / 1e6 if len(found) == 1 else None

"""Times the engine alone, with no front end."""

import math
import statistics
import time

import numpy as np
import torch

from bench.gpu.baseline import require_checkpoint
from bench.gpu.kernels import open_triton, require_close_logits, require_no_fallback
from bench.gpu.shapes import SAMPLINGS
from engine.checkpoint import open_checkpoint
from engine.interface import Constraint, Failed, Sampling, Scoring
from engine.loading import Options, start_engine

BANDWIDTH_TARGET = 0.8


def time_engine(run, figures):
    require_checkpoint(run)
    shape, news, missed = run.shape, [], []
    bandwidth = _bandwidth(shape.probe_bytes, run.device)
    backend = open_triton(run, run.checkpoint, shape.requests, news.append)
    engine = start_engine(backend, Options("", max_running=shape.requests, prefix_caching=False), news.append)
    require_no_fallback(news)
    prompt, requests = shape.single_prompt(), shape.workload()
    require_close_logits(backend, prompt, *np.load(run.folder / "logits.npy"), figures)

    spec = open_checkpoint(run.checkpoint).spec(False)
    step_bytes = 2 * sum(math.prod(weight.shape) for weight in set(spec.weights()) - {spec.embedding})
    step_bytes += (len(prompt) + shape.single[1] // 2) * backend.cache_bytes_per_token
    figures["memory bandwidth, GB/s"] = bandwidth / 1e9
    serve(engine, [(tokens, 2) for tokens, _ in requests[:16]], SAMPLINGS["Qwen's sampling"])
    for name, settings in SAMPLINGS.items():
        step = statistics.median(serve(engine, [(prompt, shape.single[1])], settings)[1:])
        figures[f"{name}: ms a token at batch 1"] = step * 1e3
        figures[f"{name}: share of the bandwidth limit"] = share = step_bytes / bandwidth / step
        figures[f"{name}: tokens/s"] = sum(count for _, count in requests) / sum(serve(engine, requests, settings))
        if share < BANDWIDTH_TARGET:
            missed.append(f"with {name}, batch 1 is under {BANDWIDTH_TARGET:.0%} of the limit")
    return missed


def serve(engine, requests, settings):
    """Queue all requests at once, and run them with overlapping steps. Returns each step's seconds."""
    times, left = [time.perf_counter()], {}
    for request, (prompt, count) in enumerate(requests):
        engine.admit(request, prompt, len(prompt), Sampling(**settings, seed=request), Scoring())
        engine.grant(request, len(prompt), (Constraint(),))
        left[request] = count
    while len(engine):
        if not engine.in_flight:
            engine.launch()
        engine.launch_ahead({request for request in engine.due() if left[request] > 1})
        for result in engine.collect():
            if isinstance(result, Failed):
                raise RuntimeError(result.cause)
            left[result.request] -= 1
            (engine.renew if left[result.request] else engine.release)(result.request)
        times.append(time.perf_counter())
    return np.diff(times).tolist()


def _bandwidth(size, device):
    """Bytes a second: the better of a large copy, counting both directions, and a large read."""
    source = torch.rand(size // 4, device=device)
    target, repeats, wait = torch.empty_like(source), 10, torch.get_device_module(device).synchronize

    def seconds(work):
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        wait()
        return (time.perf_counter() - start) / repeats

    works = (lambda: target.copy_(source), 2 * size), (source.sum, size)
    return max(moved / statistics.median(seconds(work) for _ in range(5)) for work, moved in works)

"""From a checkpoint folder and the operator's choices to a warm engine."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from engine import machine
from engine.backend import BLOCK, GPU_SIZING, Backend, CannotServe, Chunk, Report, blocks_for, gigabytes
from engine.core import Engine
from engine.cpu import support as cpu_support
from engine.gpu import support as gpu_support
from engine.models import unread
from engine.models.families import read_config, read_spec
from engine.models.spec import Unsupported
from engine.scheduler import Scheduler
from engine.weights.safetensors import list_tensors
from engine.weights.stored import StoredTensor

# Left free for activations, logits and the front end.
HEADROOM = 300_000_000


@dataclass(frozen=True, slots=True)
class Options:
    folder: str
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    max_running: int = 256
    prefix_caching: bool = True
    trust_remote_code: bool = False


def load_engine(options: Options, report: Report) -> Engine:
    return start_engine(load_backend(options, report), options, report)


def start_engine(backend: Backend, options: Options, report: Report) -> Engine:
    """Give a loaded back end its cache and its scheduler."""
    context, blocks = _size_cache(backend, options)
    size = gigabytes(blocks * BLOCK * backend.cache_bytes_per_token)
    report(f"context of {context} tokens; KV cache of {blocks * BLOCK} tokens, {size} when full")
    backend.allocate(blocks)
    report("warming up (a first start also compiles the kernels)" if backend.compiles_on_first_step else "warming up")
    backend.forward([Chunk([0], 0, [0], 1)])
    step_tokens = options.step_tokens or backend.sizing.step_tokens
    return Engine(backend, Scheduler(blocks, step_tokens, options.max_running, options.prefix_caching), context)


def load_backend(options: Options, report: Report) -> Backend:
    folder = Path(options.folder)
    tensors = list_tensors(folder)
    threads = options.threads or machine.usable_cores()
    if options.backend == "kernels" and options.device == "cuda":
        raise CannotServe("--backend kernels runs on the CPU only: drop it, or drop --device cuda")
    on_cpu = options.backend == "kernels" or options.device == "cpu" or (options.device == "auto" and not _has_cuda())
    if options.backend == "triton" and on_cpu:
        cause = "--device is cpu" if options.device == "cpu" else "none was found"
        raise CannotServe(f"--backend triton runs on a GPU only, but {cause}: use --backend auto")
    if not on_cpu and options.backend != "torch" and (backend := _load_triton(options, tensors, report)):
        return backend
    if on_cpu and options.backend != "torch":
        try:
            spec = read_spec(folder, tensors, options.trust_remote_code)
            cpu_support.check_spec(spec)
        except Unsupported as reason:
            if options.backend == "kernels":
                raise CannotServe(f"the CPU kernels cannot run this model ({reason}): use --backend torch") from None
            report(f"the CPU kernels cannot run this model ({reason}), so torch will")
        else:
            from engine.cpu.backend import KernelBackend

            report(f"loading weights for the CPU kernels, on {threads} threads")
            return KernelBackend(spec, tensors, threads, report)
    return _load_torch(options, tensors, "cpu" if on_cpu else "cuda", threads, report)


def _load_torch(
    options: Options, tensors: dict[str, StoredTensor], device: str, threads: int, report: Report
) -> Backend:
    from engine.transformers.backend import TorchBackend, knows_quantization

    folder = Path(options.folder)
    config = read_config(folder)
    unread.refuse_unscaled(tensors, config, knows_quantization)
    report(f"loading weights with torch, on {device}")
    backend = TorchBackend(folder, sum(t.count for t in tensors.values()), device, threads, options.trust_remote_code)
    if names := unread.needed(backend.left_over, tensors, config):
        way_out = "check that config.json is the one that belongs to these weights"
        if unread.quantized({name: tensors[name] for name in names if name in tensors}, config):
            way_out = "use a 16-bit checkpoint"
        raise CannotServe(f"the model has no place for {unread.describe(names)}, which would go unread: {way_out}")
    return backend


def _load_triton(options: Options, tensors: dict[str, StoredTensor], report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    if not _has_cuda():
        raise CannotServe("--device is cuda but torch finds no CUDA device: use --device cpu")
    try:
        spec = read_spec(Path(options.folder), tensors, options.trust_remote_code)
        gpu_support.check_spec(spec)
    except Unsupported as reason:
        if options.backend == "triton":
            raise CannotServe(f"the Triton kernels cannot run this model ({reason}): use --backend torch") from None
        report(f"the Triton kernels cannot run this model ({reason}), so torch will")
        return None
    from engine.gpu.backend import open_backend

    step_tokens = options.step_tokens or GPU_SIZING.step_tokens
    return open_backend(spec, tensors, "cuda", step_tokens, options.max_running, report)


def _has_cuda() -> bool:
    # Importing torch takes seconds and much memory, which a machine without the driver need not pay.
    if not (any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))) or shutil.which("nvidia-smi")):
        return False
    import torch

    return torch.cuda.is_available()


def _size_cache(backend: Backend, options: Options) -> tuple[int, int]:
    """The context to serve, and the number of blocks."""
    context, tokens = options.max_context or backend.context, options.kv_cache_tokens
    if context > backend.context:
        raise CannotServe(f"--max-context is {context} but the model's context is {backend.context}: lower it")
    free = max(0, backend.free_memory() - HEADROOM)
    if tokens is None:
        useful = backend.sizing.most_cache_tokens or options.max_running * context
        room = int(free * backend.sizing.cache_share)
        tokens = max(context, min(useful, room // backend.cache_bytes_per_token // BLOCK * BLOCK))
    elif options.max_context and tokens < context:
        raise CannotServe(f"--kv-cache-tokens is {tokens} but --max-context is {context}: it must hold one context")
    size = blocks_for(tokens) * BLOCK * backend.cache_bytes_per_token
    way_out = "lower --kv-cache-tokens" if options.kv_cache_tokens else "lower --max-context"
    machine.require_memory(f"a KV cache of {tokens} tokens needs", size, free, way_out)
    return min(context, tokens), blocks_for(tokens)

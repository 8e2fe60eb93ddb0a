"""From a checkpoint folder and the operator's choices to a warm engine."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from engine import machine
from engine.backend import BLOCK, Backend, CannotServe, Chunk, blocks_for, gigabytes
from engine.core import Engine
from engine.cpu.architecture import Unsupported, read_architecture
from engine.scheduler import Scheduler
from engine.weights import list_tensors

# The default cache: this many tokens if they fit in half the free memory, and never less than one context.
DEFAULT_CACHE_TOKENS = 16_384
# Left free for activations, logits and the front end.
HEADROOM = 300_000_000

Report = Callable[[str], None]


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
    backend = load_backend(options, report)
    context, blocks = _size_cache(backend, options)
    size = gigabytes(blocks * BLOCK * backend.cache_bytes_per_token)
    report(f"context of {context} tokens; KV cache of {blocks * BLOCK} tokens, {size} when full")
    backend.allocate(blocks)
    report("warming up (a first start also compiles the kernels)" if backend.name == "kernels" else "warming up")
    backend.forward([Chunk([0], 0, [0], 1)])
    step_tokens = options.step_tokens or (256 if backend.device == "cpu" else 2048)
    return Engine(backend, Scheduler(blocks, step_tokens, options.max_running, options.prefix_caching), context)


def load_backend(options: Options, report: Report) -> Backend:
    folder = Path(options.folder)
    tensors = list_tensors(folder)
    threads = options.threads or machine.usable_cores()
    if options.backend == "kernels" and options.device == "cuda":
        raise CannotServe("--backend kernels runs on the CPU only: drop it, or drop --device cuda")
    on_cpu = options.backend == "kernels" or options.device == "cpu" or (options.device == "auto" and not _has_cuda())
    if on_cpu and options.backend != "torch":
        try:
            architecture = read_architecture(folder, tensors, options.trust_remote_code)
        except Unsupported as reason:
            if options.backend == "kernels":
                raise CannotServe(f"the CPU kernels cannot run this model ({reason}): use --backend torch") from None
            report(f"the CPU kernels cannot run this model ({reason}), so torch will")
        else:
            from engine.cpu.backend import KernelBackend

            report(f"loading weights for the CPU kernels, on {threads} threads")
            return KernelBackend(architecture, tensors, threads, report)
    from engine.torch_backend import TorchBackend

    device = "cpu" if on_cpu else "cuda"
    report(f"loading weights with torch, on {device}")
    return TorchBackend(folder, sum(t.count for t in tensors.values()), device, threads, options.trust_remote_code)


def _has_cuda() -> bool:
    # Importing torch takes seconds and much memory, which a machine without the driver need not pay.
    if not (os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/kfd") or shutil.which("nvidia-smi")):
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
        tokens = max(context, min(DEFAULT_CACHE_TOKENS, free // 2 // backend.cache_bytes_per_token))
    elif options.max_context and tokens < context:
        raise CannotServe(f"--kv-cache-tokens is {tokens} but --max-context is {context}: it must hold one context")
    size = blocks_for(tokens) * BLOCK * backend.cache_bytes_per_token
    way_out = "lower --kv-cache-tokens" if options.kv_cache_tokens else "lower --max-context"
    machine.require_memory(f"a KV cache of {tokens} tokens needs", size, free, way_out)
    return min(context, tokens), blocks_for(tokens)

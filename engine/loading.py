"""From a checkpoint and the operator's choices to a warm engine."""

from __future__ import annotations

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import machine
from engine.backend import BLOCK, GPU_SIZING, Backend, CannotServe, Chunk, Report, blocks_for, gigabytes
from engine.core import Engine
from engine.cpu import support as cpu_support
from engine.gpu import support as gpu_support
from engine.models import unread
from engine.models.families import read_config, read_spec
from engine.models.gguf import read_gguf
from engine.models.spec import ModelSpec, Unsupported
from engine.scheduler import Scheduler
from engine.weights.gguf_shards import digest_shards
from engine.weights.safetensors import list_tensors
from engine.weights.stored import StoredTensor, digest

# Left free for activations, logits and the front end.
HEADROOM = 300_000_000


@dataclass(frozen=True, slots=True)
class Options:
    # A folder of safetensors files, or a GGUF file.
    path: str
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    # Whether steps may be shortened for those who are decoding, which puts off others' first tokens.
    short_steps: bool = True
    max_running: int = 256
    prefix_caching: bool = True
    trust_remote_code: bool = False
    quantize: str | None = None
    kv_cache_dtype: str = "auto"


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
    short = backend.sizing.short_step_tokens if options.short_steps and not options.step_tokens else None
    scheduler: Scheduler[Any] = Scheduler(
        blocks, step_tokens, options.max_running, options.prefix_caching, short_step_tokens=short
    )
    return Engine(backend, scheduler, context)


def load_backend(options: Options, report: Report) -> Backend:
    weights = _Weights(options)
    threads = options.threads or machine.usable_cores()
    if options.backend == "kernels" and options.device == "cuda":
        raise CannotServe("--backend kernels runs on the CPU only: drop it, or drop --device cuda")
    on_cpu = options.backend == "kernels" or options.device == "cpu" or (options.device == "auto" and not _has_cuda())
    if options.backend == "triton" and on_cpu:
        cause = "--device is cpu" if options.device == "cpu" else "none was found"
        raise CannotServe(f"--backend triton runs on a GPU only, but {cause}: use --backend auto")
    _refuse_clashes(options, weights, on_cpu)
    backend = None
    if options.backend != "torch":
        backend = _load_kernels(options, weights, threads, report) if on_cpu else _load_triton(options, weights, report)
    return backend or _load_torch(options, weights.tensors, "cpu" if on_cpu else "cuda", threads, report)


def weights_digest(options: Options, backend: Backend) -> bytes:
    """Of the weights, and of the options that change what they answer. Resume tokens store it, so it cannot change."""
    weights = _Weights(options)
    plain = digest_shards(weights.tensors) if weights.gguf else digest(weights.tensors)
    changes = [f"quantize {options.quantize}"] if options.quantize else []
    if not backend.capabilities.accelerated and (cache := _cpu_cache_dtype(options, weights)) != "float32":
        changes.append(f"cache {cache}")
    return hashlib.sha256(plain + ", ".join(changes).encode()).digest() if changes else plain


class _Weights:
    """A folder of safetensors files, or a GGUF file."""

    def __init__(self, options: Options) -> None:
        self._path, self._trust_remote_code = Path(options.path), options.trust_remote_code
        self.gguf = read_gguf(self._path) if self._path.is_file() else None
        self.tensors = self.gguf.tensors if self.gguf else list_tensors(self._path)
        self.block_types = sorted({stored.dtype for stored in self.tensors.values() if stored.in_blocks})

    def spec(self) -> ModelSpec:
        """Raises `Unsupported`."""
        return self.gguf.spec if self.gguf else read_spec(self._path, self.tensors, self._trust_remote_code)


def _cpu_cache_dtype(options: Options, weights: _Weights) -> str:
    if options.kv_cache_dtype != "auto":
        return options.kv_cache_dtype
    return "float16" if options.quantize or weights.block_types else "float32"


def _kernels_only_flag(options: Options, on_cpu: bool) -> str | None:
    """A flag that no other back end can honour. torch's cache is float32 on a CPU, and a GPU's is bfloat16."""
    if options.quantize:
        return f"--quantize {options.quantize}"
    if options.kv_cache_dtype == "float16" or (options.kv_cache_dtype == "float32" and not on_cpu):
        return f"--kv-cache-dtype {options.kv_cache_dtype}"
    return None


def _refuse_clashes(options: Options, weights: _Weights, on_cpu: bool) -> None:
    if weights.gguf and options.backend == "torch":
        raise CannotServe("--backend torch cannot run a GGUF file: drop it, or use the model's safetensors checkpoint")
    if options.quantize and weights.block_types:
        types = ", ".join(weights.block_types)
        raise CannotServe(f"--quantize is for 16-bit or 32-bit weights, but these are already {types}: drop it")
    if flag := _kernels_only_flag(options, on_cpu):
        if options.backend in ("torch", "triton"):
            raise CannotServe(f"{flag} is for the CPU kernels, but --backend is {options.backend}: drop one of them")
        if not on_cpu:
            raise CannotServe(f"{flag} is for the CPU kernels, but a GPU would be used: drop it, or use --device cpu")


def _load_kernels(options: Options, weights: _Weights, threads: int, report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    try:
        spec = weights.spec()
        cpu_support.check_spec(spec)
    except Unsupported as reason:
        cause = f"the CPU kernels cannot run this model ({reason})"
        if weights.gguf:
            raise CannotServe(f"{cause}: use its safetensors checkpoint") from None
        if flag := _kernels_only_flag(options, on_cpu=True):
            raise CannotServe(f"{cause}, and {flag} is only for them: drop it") from None
        if options.backend == "kernels":
            raise CannotServe(f"{cause}: use --backend torch") from None
        report(f"{cause}, so torch will")
        return None
    from engine.cpu.backend import KernelBackend

    report(f"loading weights for the CPU kernels, on {threads} threads")
    cache_dtype = _cpu_cache_dtype(options, weights)
    return KernelBackend(spec, weights.tensors, threads, report, quantize=options.quantize, cache_dtype=cache_dtype)


def _load_torch(
    options: Options, tensors: dict[str, StoredTensor], device: str, threads: int, report: Report
) -> Backend:
    from engine.transformers.backend import TorchBackend, knows_quantization

    folder = Path(options.path)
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


def _load_triton(options: Options, weights: _Weights, report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    if not _has_cuda():
        raise CannotServe("--device is cuda but torch finds no CUDA device: use --device cpu")
    way_out = "use --device cpu, or the model's safetensors checkpoint" if weights.gguf else "use --backend torch"
    try:
        spec = weights.spec()
        gpu_support.check_spec(spec)
    except Unsupported as reason:
        if options.backend == "triton" or weights.gguf:
            raise CannotServe(f"the Triton kernels cannot run this model ({reason}): {way_out}") from None
        report(f"the Triton kernels cannot run this model ({reason}), so torch will")
        return None
    from engine.gpu.backend import open_backend

    step_tokens = options.step_tokens or GPU_SIZING.step_tokens
    try:
        return open_backend(spec, weights.tensors, "cuda", step_tokens, options.max_running, report)
    except gpu_support.FailedCheck as failure:
        if weights.gguf:
            raise CannotServe(f"{failure}: {way_out}") from None
        report(f"warning: {failure}, so torch will run the model")
        return None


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

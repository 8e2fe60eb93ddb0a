"""From a checkpoint and the operator's choices to a warm engine."""

from __future__ import annotations

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import machine
from engine.adapters import adapter_digest, with_adapter
from engine.backend import GPU_SIZING, Backend, CannotServe, Chunk, Report
from engine.checkpoint import Checkpoint, open_checkpoint
from engine.core import Engine
from engine.cpu import support as cpu_support
from engine.gpu import support as gpu_support
from engine.models import unread
from engine.models.spec import Unsupported
from engine.scheduler import Scheduler
from engine.sizing import size_memory
from engine.states import States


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
    # A PEFT LoRA folder, to merge into the weights.
    adapter: str | None = None


def load_engine(options: Options, report: Report) -> Engine:
    return start_engine(load_backend(options, report), options, report)


def start_engine(backend: Backend, options: Options, report: Report) -> Engine:
    """Give a loaded back end its cache and its scheduler."""
    sizes = size_memory(backend, options.max_context, options.kv_cache_tokens, options.max_running, report)
    backend.allocate(sizes.blocks, sizes.slots)
    report("warming up (a first start also compiles the kernels)" if backend.compiles_on_first_step else "warming up")
    backend.forward([Chunk([0], 0, [0], 1)])
    step_tokens = options.step_tokens or backend.sizing.step_tokens
    short = backend.sizing.short_step_tokens if options.short_steps and not options.step_tokens else None
    states = States(sizes.slots, sizes.idle_snapshots) if sizes.slots else None
    scheduler: Scheduler[Any] = Scheduler(
        sizes.blocks, step_tokens, sizes.seats, options.prefix_caching, short_step_tokens=short, states=states
    )
    return Engine(backend, scheduler, sizes.context)


def load_backend(options: Options, report: Report) -> Backend:
    weights = _open(options, report)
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
    return backend or _load_torch(options, weights, "cpu" if on_cpu else "cuda", threads, report)


def weights_digest(options: Options, backend: Backend) -> bytes:
    """Of the weights, and of the options that change what they answer. Resume tokens store it, so it cannot change."""
    weights = open_checkpoint(Path(options.path))
    plain = weights.digest()
    changes = [f"quantize {options.quantize}"] if options.quantize else []
    if not backend.capabilities.accelerated and (cache := _cpu_cache_dtype(options, weights)) != "float32":
        changes.append(f"cache {cache}")
    if options.adapter:
        changes.append(f"adapter {adapter_digest(Path(options.adapter))}")
    return hashlib.sha256(plain + ", ".join(changes).encode()).digest() if changes else plain


def _open(options: Options, report: Report) -> Checkpoint:
    checkpoint = open_checkpoint(Path(options.path), report)
    return with_adapter(checkpoint, Path(options.adapter), report) if options.adapter else checkpoint


def _cpu_cache_dtype(options: Options, weights: Checkpoint) -> str:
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


def _refuse_clashes(options: Options, weights: Checkpoint, on_cpu: bool) -> None:
    if weights.gguf_spec and options.backend == "torch":
        raise CannotServe("--backend torch cannot run a GGUF file: drop it, or use the model's safetensors checkpoint")
    if options.quantize and weights.block_types:
        types = ", ".join(weights.block_types)
        raise CannotServe(f"--quantize is for 16-bit or 32-bit weights, but these are already {types}: drop it")
    if flag := _kernels_only_flag(options, on_cpu):
        if options.backend in ("torch", "triton"):
            raise CannotServe(f"{flag} is for the CPU kernels, but --backend is {options.backend}: drop one of them")
        if not on_cpu:
            raise CannotServe(f"{flag} is for the CPU kernels, but a GPU would be used: drop it, or use --device cpu")


def _load_kernels(options: Options, weights: Checkpoint, threads: int, report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    try:
        spec = weights.spec(options.trust_remote_code)
        cpu_support.check_spec(spec)
    except Unsupported as reason:
        cause = f"the CPU kernels cannot run this model ({reason})"
        if weights.gguf_spec:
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


def _load_torch(options: Options, checkpoint: Checkpoint, device: str, threads: int, report: Report) -> Backend:
    import torch

    from engine.transformers.backend import TorchBackend, free_on
    from engine.transformers.loading import knows_quantization, load_model

    if device == "cuda" and not torch.cuda.is_available():
        raise CannotServe("--device is cuda but torch finds no CUDA device: use --device cpu")
    config, tensors = checkpoint.config, checkpoint.tensors
    unread.refuse_unscaled(tensors, config, knows_quantization)
    report(f"loading weights with torch, on {device}")
    torch.set_num_threads(threads)
    size = sum(t.count for t in tensors.values()) * (4 if device == "cpu" else 2)
    machine.require_memory("the weights need", size, free_on(device), "use a smaller model")
    dtype = torch.float32 if device == "cpu" else None
    model, left_over = load_model(checkpoint.path, config, tensors, device, dtype, options.trust_remote_code)
    backend = TorchBackend(model, device)
    if names := unread.needed(left_over, tensors, config):
        way_out = "check that config.json is the one that belongs to these weights"
        if unread.quantized({name: tensors[name] for name in names if name in tensors}, config):
            way_out = "use a 16-bit checkpoint"
        raise CannotServe(f"the model has no place for {unread.describe(names)}, which would go unread: {way_out}")
    return backend


def _load_triton(options: Options, weights: Checkpoint, report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    if not _has_cuda():
        raise CannotServe("--device is cuda but torch finds no CUDA device: use --device cpu")
    way_out = "use --device cpu, or the model's safetensors checkpoint" if weights.gguf_spec else "use --backend torch"
    try:
        spec = weights.spec(options.trust_remote_code)
        gpu_support.check_spec(spec)
    except Unsupported as reason:
        if options.backend == "triton" or weights.gguf_spec:
            raise CannotServe(f"the Triton kernels cannot run this model ({reason}): {way_out}") from None
        report(f"the Triton kernels cannot run this model ({reason}), so torch will")
        return None
    from engine.gpu.opening import open_backend

    step_tokens = options.step_tokens or GPU_SIZING.step_tokens
    try:
        return open_backend(spec, weights.tensors, "cuda", step_tokens, options.max_running, report)
    except gpu_support.FailedCheck as failure:
        if weights.gguf_spec:
            raise CannotServe(f"{failure}: {way_out}") from None
        report(f"warning: {failure}, so torch will run the model")
        return None


def _has_cuda() -> bool:
    # Importing torch takes seconds and much memory, which a machine without the driver need not pay.
    if not (any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))) or shutil.which("nvidia-smi")):
        return False
    import torch

    return torch.cuda.is_available()

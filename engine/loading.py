"""Start-up: chooses a back end for the checkpoint and the operator's options, loads it, and warms up the engine."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
from contextlib import nullcontext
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
from engine.models.shares import Share
from engine.models.spec import Unsupported
from engine.models.split_spec import split_spec
from engine.options import Options, cpu_cache_dtype, flag_against_kernels, kernels_only_flag, refuse_clashes
from engine.parallel.agreement import require_same_model
from engine.ranks import ALONE, Ranks
from engine.scheduler import Scheduler
from engine.sizing import size_memory
from engine.states import States


def load_engine(options: Options, report: Report) -> Engine:
    return start_engine(load_backend(options, report), options, report)


def start_engine(backend: Backend, options: Options, report: Report) -> Engine:
    """Allocate a loaded back end's KV cache, run a warm-up step, and build the scheduler."""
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


def load_backend(options: Options, report: Report, ranks: Ranks = ALONE) -> Backend:
    """Load the model on the first back end that can run it. Raises `CannotServe`.

    With tensor parallelism this loads one rank's shard, and all ranks choose the same back end.
    """
    weights = _open(options, report)
    threads = options.threads or max(1, machine.usable_cores() // ranks.sharing_cores)
    if options.backend == "kernels" and options.device.startswith("cuda"):
        raise CannotServe(f"--backend kernels runs on the CPU only: drop it, or drop --device {options.device}")
    on_cpu = options.backend == "kernels" or options.device == "cpu" or (options.device == "auto" and not _has_cuda())
    if options.backend == "triton" and on_cpu:
        cause = "--device is cpu" if options.device == "cpu" else "none was found"
        raise CannotServe(f"--backend triton runs on a GPU only, but {cause}: use --backend auto")
    refuse_clashes(options, weights, on_cpu)
    device, backend = "cpu" if on_cpu else _take_gpu(options.device, ranks), None
    if ranks.size > 1:
        require_same_model(options, weights, on_cpu, ranks)
        ranks.use_device(device)
    if options.backend != "torch" and on_cpu:
        backend = _load_kernels(options, weights, threads, report)
    elif options.backend != "torch":
        backend = _load_triton(options, weights, device, report, ranks)
    return backend or _load_torch(options, weights, device, threads, report, ranks)


def weights_digest(options: Options, backend: Backend) -> bytes:
    """A hash of the weights, and of the options that change the model's answers.

    Resume tokens store it, so its definition must never change. It leaves out the device, --dtype and the number of
    ranks, so that a CPU and a GPU accept each other's resume tokens.
    """
    weights = open_checkpoint(Path(options.path))
    plain = weights.digest()
    changes = [f"quantize {options.quantize}"] if options.quantize else []
    if not backend.capabilities.accelerated and (cache := cpu_cache_dtype(options, weights)) != "float32":
        changes.append(f"cache {cache}")
    if options.adapter:
        changes.append(f"adapter {adapter_digest(Path(options.adapter))}")
    return hashlib.sha256(plain + ", ".join(changes).encode()).digest() if changes else plain


def _open(options: Options, report: Report) -> Checkpoint:
    checkpoint = open_checkpoint(Path(options.path), report)
    return with_adapter(checkpoint, Path(options.adapter), report) if options.adapter else checkpoint


def _load_kernels(options: Options, weights: Checkpoint, threads: int, report: Report) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    if flag := flag_against_kernels(options):
        report(f"the CPU kernels cannot honour {flag}, so torch will run the model")
        return None
    try:
        spec = weights.spec(options.trust_remote_code)
        cpu_support.check_spec(spec)
    except Unsupported as reason:
        cause = f"the CPU kernels cannot run this model ({reason})"
        if weights.gguf_spec:
            raise CannotServe(f"{cause}: use its safetensors checkpoint") from None
        if flag := kernels_only_flag(options, on_cpu=True):
            raise CannotServe(f"{cause}, and {flag} is only for them: drop it") from None
        if options.backend == "kernels":
            raise CannotServe(f"{cause}: use --backend torch") from None
        report(f"{cause}, so torch will")
        return None
    from engine.cpu.backend import KernelBackend

    report(f"loading weights for the CPU kernels, on {threads} threads")
    cache_dtype = cpu_cache_dtype(options, weights)
    return KernelBackend(spec, weights.tensors, threads, report, quantize=options.quantize, cache_dtype=cache_dtype)


def _load_torch(
    options: Options, checkpoint: Checkpoint, device: str, threads: int, report: Report, ranks: Ranks
) -> Backend:
    if not importlib.util.find_spec("torch"):
        raise CannotServe("this model needs torch, which is not installed: in a clone, run `make install-server`")
    import torch

    from engine.gpu.sampled import sampled_on_device
    from engine.parallel.splitting import ModelPart
    from engine.torch_weights import TorchWeights
    from engine.transformers.backend import TorchBackend
    from engine.transformers.loading import knows_quantization

    config, tensors = checkpoint.config, checkpoint.tensors
    unread.refuse_unscaled(tensors, config, knows_quantization)
    if part := ModelPart(config, tensors, options.trust_remote_code, ranks) if ranks.size > 1 else None:
        config, tensors = part.config, part.tensors
    report(f"loading weights with torch, on {device}")
    torch.set_num_threads(threads)
    named = "float32" if options.dtype == "auto" and device == "cpu" else options.dtype
    dtype = None if named == "auto" else getattr(torch, named)
    building = part.building if part else nullcontext
    weights = TorchWeights(checkpoint.path, config, tensors, device, dtype, options.trust_remote_code, ranks, building)
    model, left_over = (None if device == "cpu" else weights.in_8_bits(report)) or weights.widened()
    if part:
        part.join(model)
    backend = TorchBackend(model, device)
    if names := unread.needed(left_over, tensors, config):
        way_out = "check that config.json is the one that belongs to these weights"
        if unread.quantized({name: tensors[name] for name in names if name in tensors}, config):
            way_out = "use a 16-bit checkpoint"
        raise CannotServe(f"the model has no place for {unread.describe(names)}, which would go unread: {way_out}")
    # Only rank 0 samples.
    if device != "cpu" and ranks.rank == 0:
        return sampled_on_device(backend, options.max_running, report)
    return backend


def _load_triton(options: Options, weights: Checkpoint, device: str, report: Report, ranks: Ranks) -> Backend | None:
    """Returns None, and reports why, if the model is left to torch."""
    way_out = "use --device cpu, or the model's safetensors checkpoint" if weights.gguf_spec else "use --backend torch"
    tensors, refusal = weights.tensors, None
    try:
        spec = weights.spec(options.trust_remote_code)
        gpu_support.check_spec(spec)
        if ranks.size > 1:
            spec, tensors = split_spec(spec, tensors, Share(ranks.rank, ranks.size))
    except Unsupported as error:
        refusal = str(error)
    # Triton may be missing on only one host, and then every rank must fall back.
    if reason := next(filter(None, ranks.gather(refusal)), None):
        if options.backend == "triton" or weights.gguf_spec:
            raise CannotServe(f"the Triton kernels cannot run this model ({reason}): {way_out}")
        report(f"the Triton kernels cannot run this model ({reason}), so torch will")
        return None
    import torch

    from engine.gpu.opening import open_backend

    step_tokens = options.step_tokens or GPU_SIZING.step_tokens
    dtype = torch.bfloat16 if options.dtype == "auto" else getattr(torch, options.dtype)
    try:
        return open_backend(spec, tensors, device, step_tokens, options.max_running, report, dtype, ranks)
    except gpu_support.FailedCheck as failure:
        if weights.gguf_spec:
            raise CannotServe(f"{failure}: {way_out}") from None
        report(f"warning: {failure}, so torch will run the model")
        return None


def _take_gpu(asked: str, ranks: Ranks) -> str:
    """Make this rank's GPU the current device, which Triton's launches, streams and graphs use. Returns its name.

    The ranks on one host take consecutive GPUs, starting at `asked`.
    """
    if not _has_cuda():
        raise CannotServe(f"--device is {asked} but torch finds no CUDA device: use --device cpu")
    if not (first := asked.partition(":")[2]) and ranks.size == 1:
        return "cuda"
    import torch

    if (index := int(first or 0) + ranks.local_rank) >= (count := torch.cuda.device_count()):
        wish, way_out = f"--device is {asked}", "use one of those"
        if ranks.size > 1:
            wish, way_out = f"rank {ranks.rank} needs cuda:{index}", "give each rank a GPU, or lower --tensor-parallel"
        raise CannotServe(f"{wish} but the last GPU that torch finds is cuda:{count - 1}: {way_out}")
    torch.cuda.set_device(index)
    return f"cuda:{index}"


def _has_cuda() -> bool:
    # Look for a driver first, because importing torch takes seconds and much memory.
    if not (any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))) or shutil.which("nvidia-smi")):
        return False
    import torch

    return torch.cuda.is_available()

"""The engine's start-up options, and the checks for those that cannot be combined."""

from __future__ import annotations

from dataclasses import dataclass

from engine.backend import CannotServe
from engine.checkpoint import Checkpoint


@dataclass(frozen=True, slots=True)
class Options:
    # A folder of safetensors files, or a GGUF file.
    path: str
    backend: str = "auto"
    # "auto", "cpu", "cuda" or "cuda:N".
    device: str = "auto"
    # The type that the model computes in. "auto" is float32 on a CPU, bfloat16 on Triton, and the checkpoint's own type
    # for torch on a GPU.
    dtype: str = "auto"
    threads: int | None = None
    max_context: int | None = None
    kv_cache_tokens: int | None = None
    step_tokens: int | None = None
    # Whether steps may be shortened while requests decode. That evens out their tokens, but delays prefills.
    short_steps: bool = True
    max_running: int = 256
    prefix_caching: bool = True
    trust_remote_code: bool = False
    quantize: str | None = None
    kv_cache_dtype: str = "auto"
    # A PEFT LoRA folder, to merge into the weights.
    adapter: str | None = None
    # How many ranks share the model.
    tensor_parallel: int = 1


def cpu_cache_dtype(options: Options, weights: Checkpoint) -> str:
    if options.kv_cache_dtype != "auto":
        return options.kv_cache_dtype
    return "float16" if options.quantize or weights.block_types else "float32"


def kernels_only_flag(options: Options, on_cpu: bool) -> str | None:
    """A flag that is set and that only the CPU kernels support, or None.

    The other back ends cannot quantize, and always keep the KV cache in the type that they compute in.
    """
    if options.quantize:
        return f"--quantize {options.quantize}"
    in_float32 = on_cpu and options.dtype in ("auto", "float32")
    if options.kv_cache_dtype == "float16" or (options.kv_cache_dtype == "float32" and not in_float32):
        return f"--kv-cache-dtype {options.kv_cache_dtype}"
    return None


def flag_against_kernels(options: Options) -> str | None:
    """A flag that is set and that the CPU kernels do not support, or None. They run in float32, in one process."""
    if options.tensor_parallel > 1:
        return f"--tensor-parallel {options.tensor_parallel}"
    return f"--dtype {options.dtype}" if options.dtype in ("bfloat16", "float16") else None


def refuse_clashes(options: Options, weights: Checkpoint, on_cpu: bool) -> None:
    """Raise `CannotServe` if the options conflict with each other, with the checkpoint or with the device."""
    if weights.gguf_spec and options.backend == "torch":
        raise CannotServe("--backend torch cannot run a GGUF file: drop it, or use the model's safetensors checkpoint")
    if options.quantize and weights.block_types:
        types = ", ".join(weights.block_types)
        raise CannotServe(f"--quantize is for 16-bit or 32-bit weights, but these are already {types}: drop it")
    if flag := kernels_only_flag(options, on_cpu):
        if options.backend in ("torch", "triton"):
            raise CannotServe(f"{flag} is for the CPU kernels, but --backend is {options.backend}: drop one of them")
        if not on_cpu:
            raise CannotServe(f"{flag} is for the CPU kernels, but a GPU would be used: drop it, or use --device cpu")
    if on_cpu and (against := flag_against_kernels(options)):
        if flag := "--backend kernels" if options.backend == "kernels" else flag:
            raise CannotServe(f"the CPU kernels cannot honour {against}, and {flag} is only for them: drop one of them")
        if weights.gguf_spec:
            way_out = "drop it, or use the model's safetensors checkpoint"
            raise CannotServe(f"the CPU kernels cannot honour {against}, and only they run GGUF on a CPU: {way_out}")

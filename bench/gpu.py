"""`python -m bench.gpu`: check and time the Triton back end, on random weights in Llama-3.1-8B's shape.

It times the engine, without the front end. It exits with 1 if a check fails, 2 if there is no GPU, and 3 if all is
correct but a target is missed.
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from engine.backend import GPU_SIZING, Backend, Chunk, Floats, blocks_for
from engine.core import Engine
from engine.interface import Constraint, Failed, Sampling, Scoring
from engine.loading import Options, start_engine
from engine.models.families import read_config, read_spec
from engine.models.spec import ModelSpec
from engine.weights.stored import StoredTensor

BANDWIDTH_TARGET, GENERATE_TARGET = 0.75, 5.0
# In bfloat16 both we and transformers are some way from float32. We may be this many times as far.
ERROR_ALLOWANCE = 2.0
DECODED_IN_CHECK = 4

# A prompt, and how many tokens to generate for it.
Request = tuple[list[int], int]


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    requests: int
    # The least and the most tokens, drawn evenly.
    prompts: tuple[int, int]
    outputs: tuple[int, int]
    # The prompt of the check and of the batch-1 run, and the latter's output.
    single: tuple[int, int]
    probe_bytes: int


SHAPES = {
    "llama-3.1-8b": Shape(
        {
            "vocab_size": 128_256,
            "hidden_size": 4096,
            "intermediate_size": 14_336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500_000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        },
        requests=256,
        prompts=(32, 1024),
        outputs=(32, 512),
        single=(256, 256),
        probe_bytes=1 << 31,
    ),
    "tiny": Shape(
        {
            "vocab_size": 128,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": 64,
            "initializer_range": 0.2,
        },
        requests=2,
        prompts=(2, 12),
        outputs=(1, 3),
        single=(24, 3),
        probe_bytes=1 << 16,
    ),
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    shape = SHAPES[parser.parse_args(arguments).shape]
    if not torch.cuda.is_available():
        print("torch finds no GPU, so nothing was checked or timed", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    return run(shape, "cuda")


def run(shape: Shape, device: str) -> int:
    # Triton is not installed on every platform, and the lack of a GPU is the more useful thing to be told.
    from engine.gpu.backend import TritonBackend
    from engine.gpu.checks import check_kernels
    from engine.gpu.model import DeviceModel

    chance, vocabulary = random.Random(0), range(shape.config["vocab_size"])
    requests = [
        (chance.choices(vocabulary, k=chance.randint(*shape.prompts)), chance.randint(*shape.outputs))
        for _ in range(shape.requests)
    ]
    prompt = chance.choices(vocabulary, k=shape.single[0])
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape.config, bos_token_id=None, eos_token_id=None)
    with torch.device(device):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    spec = _spec(theirs)
    check_kernels(spec, device, torch.bfloat16)
    print("every kernel matches plain torch")

    # transformers goes first, while it has the device's memory to itself.
    bandwidth = _bandwidth(shape.probe_bytes, device)
    exact, rounded = (_their_logits(theirs, prompt, dtype) for dtype in (torch.float32, torch.bfloat16))
    their_seconds, their_batch = _time_generate(theirs, requests)
    weights = theirs.state_dict()
    weight_bytes = sum(tensor.nbytes for name, tensor in weights.items() if name != spec.embedding.name)
    model = DeviceModel(spec, lambda weight: weights[weight.name], device, torch.bfloat16)
    del theirs
    weights.clear()
    gc.collect()

    news: list[str] = []
    backend = TritonBackend(model, GPU_SIZING.step_tokens, shape.requests, news.append)
    engine = start_engine(backend, Options("", max_running=shape.requests, prefix_caching=False), news.append)
    print(*news, sep="\n")
    error, their_error = _error(_our_logits(backend, prompt), exact), _error(rounded, exact)
    print(f"logits against float32: error {error:.4f}, where transformers in bfloat16 has {their_error:.4f}")
    if any(line.startswith("warning") for line in news) or not error <= ERROR_ALLOWANCE * their_error:
        print("FAILED: a check did not pass, so the engine was not timed")
        return 1

    _serve(engine, [(tokens, 2) for tokens, _ in requests[:16]])
    step = statistics.median(_serve(engine, [(prompt, shape.single[1])])[1:])
    step_bytes = weight_bytes + (len(prompt) + shape.single[1] // 2) * backend.cache_bytes_per_token
    share = step_bytes / bandwidth / step
    seconds, tokens = sum(_serve(engine, requests)), sum(count for _, count in requests)
    ratio = their_seconds / seconds
    print(f"memory bandwidth: {bandwidth / 1e9:.0f} GB/s")
    print(f"batch 1: {step * 1e3:.2f} ms a token, {share:.0%} of the limit (target on an H100: {BANDWIDTH_TARGET:.0%})")
    print(f"generate, in batches of {their_batch}: {tokens / their_seconds:.0f} tokens/s")
    print(f"{len(requests)} requests: {tokens / seconds:.0f} tokens/s, {ratio:.1f}x (target: {GENERATE_TARGET:.0f}x)")
    return 0 if share >= BANDWIDTH_TARGET and ratio >= GENERATE_TARGET else 3


def _spec(model: Any) -> ModelSpec:
    """Read as a checkpoint's is, though no weights are written."""
    tensors = {
        name: StoredTensor(Path(), "BF16", tuple(t.shape), 0, t.nbytes) for name, t in model.state_dict().items()
    }
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        return read_spec(read_config(Path(folder)), tensors, trust_remote_code=False)


def _seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def _bandwidth(size: int, device: str) -> float:
    """Bytes a second: the better of a large copy, counting both directions, and a large read."""
    source = torch.rand(size // 4, device=device)
    target, repeats = torch.empty_like(source), 10

    def rate(work: Callable[[], object], moved: int) -> float:
        times = [_seconds(lambda: [work() for _ in range(repeats)], device) for _ in range(5)]
        return repeats * moved / statistics.median(times)

    return max(rate(lambda: target.copy_(source), 2 * size), rate(source.sum, size))


@torch.no_grad()
def _their_logits(model: Any, tokens: list[int], dtype: torch.dtype) -> Floats:
    # `model.to` would round RoPE's frequencies too.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    logits: Floats = model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy()
    return logits


def _our_logits(backend: Backend, tokens: list[int]) -> Floats:
    """A prefill in two chunks, and then single tokens, which replay a graph."""
    blocks = range(blocks_for(len(tokens)))[::-1]
    prefilled = len(tokens) - DECODED_IN_CHECK
    ends = [prefilled // 2, *range(prefilled, len(tokens) + 1)]
    spans = zip([0, *ends], ends, strict=False)
    return np.concatenate([backend.forward([Chunk(tokens[a:b], a, blocks, b - a)]) for a, b in spans])


def _error(got: Floats, want: Floats) -> float:
    """That of the worst row."""
    return float((np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max())


def _time_generate(model: Any, requests: list[Request]) -> tuple[float, int]:
    """Seconds for all the requests, in the largest batches that fit, and that size."""

    def generate(batch: list[Request]) -> None:
        longest = max(len(prompt) for prompt, _ in batch)
        padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt, _ in batch], device=model.device)
        count = max(count for _, count in batch)
        mask = (padded >= 0).long()
        model.generate(padded.clamp(min=0), attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)

    def attempt(size: int) -> float:
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        return _seconds(lambda: [*map(generate, batches)], model.device.type)

    generate([(prompt, 2) for prompt, _ in requests[:2]])
    size = len(requests)
    while size > 1:
        try:
            return attempt(size), size
        except torch.OutOfMemoryError:
            size //= 2
    return attempt(1), 1


def _serve(engine: Engine, requests: list[Request]) -> list[float]:
    """Generate greedily, with every request waiting from the start. Returns the seconds of each step."""
    times, left = [time.perf_counter()], {}
    for request, (prompt, count) in enumerate(requests):
        engine.admit(request, prompt, len(prompt), Sampling(temperature=0), Scoring())
        engine.grant(request, len(prompt), (Constraint(),))
        left[request] = count
    while (results := engine.step()) is not None:
        for result in results:
            if isinstance(result, Failed):
                raise RuntimeError(result.cause)
            left[result.request] -= 1
            (engine.renew if left[result.request] else engine.release)(result.request)
        times.append(time.perf_counter())
    if any(left.values()):
        raise RuntimeError("the engine stopped before every request was served")
    return list(np.diff(times))


if __name__ == "__main__":
    sys.exit(main())

"""The transformers baseline: writes the checkpoint and its reference logits, and times `generate`."""

import shutil
import time

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.gpu.kernels import their_logits
from bench.gpu.shapes import Skipped
from tests.scripted import tape

GENERATE_TARGET = 5.0
TIMED_STEPS = 24
# cuDNN attention is left out because it builds a plan for every new key length, and so at every step.
ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def write_checkpoint(run, figures):
    model = _random_model(run)
    size, free = sum(each.nbytes for each in model.parameters()), shutil.disk_usage(run.folder).free
    assert free > 1.05 * size, f"the checkpoint needs {size / 1e9:.0f} GB of disk: set TMPDIR to a folder with room"
    model.save_pretrained(run.checkpoint, max_shard_size="2GB")
    pieces = [*tape.SPECIAL_TOKENS, *tape.MARKERS, *(bytes([value]) for value in range(256)), b"__"]
    pieces += [b" %x." % number for number in range(model.config.vocab_size - len(pieces))]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tape._write_tokenizer(run.checkpoint, ids, "byte-level", tape.Dialect())
    np.save(run.folder / "logits.npy", their_logits(model, run.shape.single_prompt()))
    figures["GB"] = size / 1e9


def require_checkpoint(run):
    if not run.figures_of("checkpoint"):
        raise Skipped("the checkpoint was not written")


def _random_model(run):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**run.shape.config, bos_token_id=0, eos_token_id=0)
    with torch.device(run.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def time_generate(run, figures):
    """The requests go in order, in padded batches that are halved until they fit."""
    model, requests = _random_model(run), run.shape.workload()
    model.generation_config.eos_token_id = None
    with sdpa_kernel(ATTENTIONS):
        _seconds(model, requests[:2])
        size, seconds = len(requests), None
        while seconds is None:
            try:
                seconds = sum(_seconds(model, requests[at : at + size]) for at in range(0, len(requests), size))
            except torch.OutOfMemoryError:
                if not (size := size // 2):
                    raise
    rate = sum(count for _, count in requests) / seconds
    figures |= {"batch": size, "tokens/s": rate}
    if not (ours := run.figures_of("engine").get("greedy: tokens/s")):
        return []
    figures["the engine's rate over this"] = ours / rate
    return [f"the engine is under {GENERATE_TARGET:g} times as fast"] if ours / rate < GENERATE_TARGET else []


def _seconds(model, batch):
    """Time the first steps, and extrapolate. That favours `generate`, whose later steps have more keys to read."""
    longest, count = max(len(prompt) for prompt, _ in batch), max(count for _, count in batch)
    padded = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt, _ in batch], device=model.device)
    clock, settings = _Clock(), {"max_new_tokens": min(count, TIMED_STEPS), "do_sample": False, "pad_token_id": 0}
    model.generate(padded.clamp(min=0), attention_mask=(padded >= 0).long(), streamer=clock, **settings)
    prefill, *steps = np.diff(clock.times)
    return float(prefill + (count - 1) * np.median(steps))


class _Clock:
    """A `generate` streamer that records when the prompt, and then each step's tokens, reach the host."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass

"""The model shapes and workloads of `bench.gpu`, and the state that its parts share."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

SAMPLINGS = {
    "greedy": {"temperature": 0},
    "Llama's sampling": {"temperature": 0.6, "top_p": 0.9},
    "Qwen's sampling": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
}


@dataclass(frozen=True)
class Shape:
    config: dict
    requests: int
    # The least and the most tokens, drawn evenly.
    prompts: tuple[int, int]
    outputs: tuple[int, int]
    # The batch-1 run's prompt and output lengths. The check of logits uses the same prompt.
    single: tuple[int, int]
    probe_bytes: int

    def workload(self):
        """Each request's prompt, and how many tokens to generate for it."""
        chance = random.Random(0)
        return [
            (self._prompt(chance, chance.randint(*self.prompts)), chance.randint(*self.outputs))
            for _ in range(self.requests)
        ]

    def single_prompt(self):
        return self._prompt(random.Random(1), self.single[0])

    def _prompt(self, chance, length):
        return chance.choices(range(self.config["vocab_size"]), k=length)


LLAMA_8B = Shape(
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
)
TINY = Shape(
    {
        "vocab_size": 300,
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
    outputs=(3, 4),
    single=(24, 4),
    probe_bytes=1 << 16,
)


@dataclass(frozen=True)
class Run:
    """One run of the benchmark. With the device "cpu" it is a `--trial`."""

    device: str
    folder: Path

    @property
    def trial(self):
        return self.device == "cpu"

    @property
    def shape(self):
        return TINY if self.trial else LLAMA_8B

    @property
    def checkpoint(self):
        return self.folder / "checkpoint"

    @property
    def server_flags(self):
        """The trial's servers run on torch, since a server takes Triton on a GPU only."""
        on_cpu = ("--backend", "torch", "--threads", 1, "--run-ahead", "on")
        return ("--device", self.device, *(on_cpu if self.trial else ()))

    def result_of(self, part):
        return self.folder / f"{part}.json"

    def figures_of(self, part):
        """That part's figures. Empty if it has not run, or failed before it measured anything."""
        path = self.result_of(part)
        return json.loads(path.read_text()).get("figures", {}) if path.exists() else {}


class Skipped(Exception):
    """A part cannot run here, through no fault in what it checks."""

"""Describes the processor, and computes the roofline limit that its bandwidth and arithmetic rate set for a model."""

import json
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from engine.machine import usable_cores
from engine.weights.gguf_shards import read_shards

FEATURES = {"avx2": "AVX2", "avx512f": "AVX-512", "avx512_vnni": "VNNI", "avx_vnni": "VNNI", "amx_int8": "AMX"}
FEATURES |= {"asimd": "NEON", "asimddp": "dot product"}


def processor():
    """A virtual machine often hides the part number, so the family and the instructions are named too."""
    info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info, re.MULTILINE))
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    details = [f"family {fields['cpu family']} model {fields['model']}"] if "cpu family" in fields else []
    details += dict.fromkeys(name for flag, name in FEATURES.items() if flag in flags)
    cores, name = usable_cores(), fields.get("model name", platform.machine())
    return f"{cores} core{'s' * (cores > 1)} of {name} ({', '.join(details)})"


def measure_rates():
    """Measure in a subprocess. With numba loaded here, the server would share its pages and show a smaller PSS."""
    return json.loads(subprocess.check_output([sys.executable, "-m", "bench.limit"]))


@dataclass
class Limit:
    bytes_a_second: float
    operations_a_second: float
    # How many weights one token is multiplied by.
    weights: int
    # The bytes of the weights, without the experts.
    weight_bytes: int
    head: int
    quantized: bool
    expert_bytes: int
    # The share of the experts that a token uses.
    chosen: float

    def reading_seconds(self, streams):
        """Each stream is taken to choose its experts at random."""
        return (self.weight_bytes + self.expert_bytes * (1 - (1 - self.chosen) ** streams)) / self.bytes_a_second

    def tokens_a_second(self, streams, prompt, output):
        """The roofline rate, if a step reads each weight once, multiplies by it once a token, and attention is free.

        None for quantized weights, whose integer arithmetic's peak rate is not measured.
        """
        if self.quantized:
            return None
        prefill = streams * prompt * 2 * (self.weights - self.head) / self.operations_a_second
        step = max(self.reading_seconds(streams), streams * 2 * self.weights / self.operations_a_second)
        return streams * output / (prefill + (output - 1) * step)


def limit_for(path, rates):
    header = read_shards(path)
    tensors, keys = dict(header.tensors), {key.partition(".")[2]: value for key, value in header.metadata.items()}
    chosen = keys.get("expert_used_count", 0) / (keys.get("expert_count") or 1)
    # A step reads only a few rows of the embedding, unless that is the head too.
    embedding = tensors.pop("token_embd.weight")
    head = tensors.setdefault("output.weight", embedding)
    experts = [tensor for tensor in tensors.values() if len(tensor.shape) == 3]
    others = [tensor for tensor in tensors.values() if len(tensor.shape) != 3]
    return Limit(
        **rates,
        weights=sum(tensor.count for tensor in others) + round(chosen * sum(tensor.count for tensor in experts)),
        weight_bytes=sum(tensor.size for tensor in others),
        head=head.count,
        quantized=any(tensor.in_blocks for tensor in tensors.values()),
        expert_bytes=sum(tensor.size for tensor in experts),
        chosen=chosen,
    )

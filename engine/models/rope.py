"""Computes RoPE's frequencies from config.json, for each scaling scheme and each spelling of its keys."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from engine.models.spec import Rope, Unsupported


def read_rope(config: dict[str, Any], head_size: int, partial: bool = False) -> Rope:
    """Raises `Unsupported`. Set `partial` for a family that applies `partial_rotary_factor`."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise Unsupported("its RoPE differs from layer to layer")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if partial and 2 <= head_size * share < head_size:
        head_size, share = int(head_size * share), 1
    if share != 1 or head_size % 2:
        raise Unsupported("it rotates only part of each head")
    # Rounded to float32 at the same steps as in transformers, because the position multiplies any difference.
    pairs = np.arange(head_size // 2, dtype=np.float32)
    plain = np.float32(1) / (theta ** (2 * pairs / head_size).astype(np.float64)).astype(np.float32)
    # Dynamic scaling changes nothing until the context is exceeded, which it never is.
    if kind in ("default", "dynamic"):
        return Rope(plain, 1.0)
    trained = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    trained = trained or config["max_position_embeddings"]
    factor, scale = rope.get("factor") or config["max_position_embeddings"] / trained, 1.0
    # Every scheme blends each frequency with that frequency divided by `factor`. `kept` is the undivided share.
    if kind == "linear":
        kept = np.zeros_like(pairs)
    elif kind == "llama3":
        turns = trained * plain / (2 * math.pi)
        kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    elif kind == "yarn" and not rope.get("mscale") and rope.get("truncate", True):
        fast, slow = (
            head_size * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(theta))
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_size - 1)
        kept = 1 - (pairs - first) / (last - first or 0.001)
        scale = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    else:
        raise Unsupported(f"its RoPE scaling is a kind of {kind}")
    kept = kept.clip(0, 1)
    return Rope((plain / factor * (1 - kept) + plain * kept).astype(np.float32), scale)

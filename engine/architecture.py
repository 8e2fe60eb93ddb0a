"""Read a Llama-family config, and say why if the kernels would not compute exactly what it describes."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from engine.backend import Floats
from engine.weights import DTYPES, Stored

# What transformers assumes where config.json is silent.
_QWEN = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


class Unsupported(Exception):
    """The kernels do not cover this model. The torch back end may."""


@dataclass(frozen=True, slots=True)
class Architecture:
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    # For each layer, how many tokens a token attends to, itself included.
    windows: tuple[int, ...]
    frequencies: Floats
    rotation_scale: float
    head_norms: bool
    head: str

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shape of each of a layer's matrices, by name."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.inner, self.hidden),
            "mlp.up_proj": (self.inner, self.hidden),
            "mlp.down_proj": (self.hidden, self.inner),
        }


def read_architecture(folder: Path, tensors: dict[str, Stored], trust_remote_code: bool) -> Architecture:
    config = json.loads((folder / "config.json").read_bytes())
    family = config.get("model_type")
    if family not in _DEFAULTS:
        raise Unsupported(f"its type is {family}")
    if config.get("quantization_config"):
        raise Unsupported("it is quantized")
    if trust_remote_code and config.get("auto_map"):
        raise Unsupported("it brings its own code")
    if config.get("hidden_act", "silu") != "silu":
        raise Unsupported(f"its activation is {config['hidden_act']}")
    try:
        architecture = _architecture(_DEFAULTS[family] | config, tensors)
    except KeyError as key:
        raise Unsupported(f"its config.json has no {key}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Unsupported(f"its config.json has a value that makes no sense: {error}") from None
    _check_tensors(architecture, tensors, _biased(config))
    return architecture


def _architecture(config: dict[str, Any], tensors: dict[str, Stored]) -> Architecture:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    kv_heads = config.get("num_key_value_heads") or heads
    # The kernels check no bounds, so what they index by is checked here.
    counts = (heads, kv_heads, head_size, config["num_hidden_layers"], config["max_position_embeddings"])
    windows = _windows(config)
    if not all(isinstance(count, int) and count > 0 for count in (*counts, *windows)):
        raise ValueError("sizes must be positive whole numbers")
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads")
    if len(windows) != config["num_hidden_layers"]:
        raise ValueError("layer_types does not list every layer")
    frequencies, rotation_scale = _rotation(config, head_size)
    return Architecture(
        vocabulary=config["vocab_size"],
        hidden=config["hidden_size"],
        inner=config["intermediate_size"],
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=config["max_position_embeddings"],
        epsilon=float(config.get("rms_norm_eps", 1e-6)),
        windows=windows,
        frequencies=frequencies,
        rotation_scale=rotation_scale,
        head_norms=config["model_type"] == "qwen3",
        head=EMBEDDING if config.get("tie_word_embeddings") and HEAD not in tensors else HEAD,
    )


def _biased(config: dict[str, Any]) -> tuple[str, ...]:
    """How the names of the matrices with a bias begin."""
    family = config["model_type"]
    if family == "qwen2":
        return "self_attn.q", "self_attn.k", "self_attn.v"
    attention = ("self_attn.",) if family != "mistral" and config.get("attention_bias") else ()
    return attention + (("mlp.",) if family == "llama" and config.get("mlp_bias") else ())


def _windows(config: dict[str, Any]) -> tuple[int, ...]:
    layers, context = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    family = config["model_type"]
    if family == "llama" or (family != "mistral" and not config.get("use_sliding_window")):
        sliding = [False for _ in layers]
    elif config.get("layer_types"):
        sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    else:
        sliding = [family == "mistral" or layer >= config["max_window_layers"] for layer in layers]
    return tuple((config["sliding_window"] or context) if slides else context for slides in sliding)


def _rotation(config: dict[str, Any], head_size: int) -> tuple[Floats, float]:
    """RoPE: the angle that each pair of a head turns by per position, and a factor on its length."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in rope.values()):
        raise Unsupported("its RoPE differs from layer to layer")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1 or head_size % 2:
        raise Unsupported("it rotates only part of each head")
    # Rounded to float32 at the same steps as in transformers, since a position multiplies any difference.
    pairs = np.arange(head_size // 2, dtype=np.float32)
    plain = np.float32(1) / (theta ** (2 * pairs / head_size).astype(np.float64)).astype(np.float32)
    # Dynamic scaling changes nothing until the context is exceeded, which it never is.
    if kind in ("default", "dynamic"):
        return plain, 1.0
    trained = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    trained = trained or config["max_position_embeddings"]
    factor, scale = rope.get("factor") or config["max_position_embeddings"] / trained, 1.0
    # Each scheme slows every pair by `factor` to some degree: `kept` is the share of it that is not slowed.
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
    return (plain / factor * (1 - kept) + plain * kept).astype(np.float32), scale


def _check_tensors(model: Architecture, tensors: dict[str, Stored], biased: tuple[str, ...]) -> None:
    table = (model.vocabulary, model.hidden)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, model.head: table, FINAL_NORM: (model.hidden,)}
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), model.hidden)
    if model.head_norms:
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), model.head_size)
    for layer in range(len(model.windows)):
        prefix = f"model.layers.{layer}"
        shapes |= {f"{prefix}.{name}.weight": (size,) for name, size in norms.items()}
        for name, shape in model.matrices().items():
            shapes[f"{prefix}.{name}.weight"] = shape
            if name.startswith(biased):
                shapes[f"{prefix}.{name}.bias"] = shape[:1]
            elif f"{prefix}.{name}.bias" in tensors:
                raise Unsupported(f"its config.json does not call for {prefix}.{name}.bias")
    for name, expected in shapes.items():
        if name not in tensors or tensors[name].shape != expected:
            raise Unsupported(f"it has no tensor {name} of shape {expected}")
        if tensors[name].dtype not in DTYPES:
            raise Unsupported(f"{name} is stored as {tensors[name].dtype}")

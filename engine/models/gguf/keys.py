"""Translates a GGUF file's architecture keys into a transformers config. An unknown key is refused, not ignored."""

from __future__ import annotations

import math
from typing import Any

from engine.models.decoder import Config
from engine.models.spec import Unsupported

# Keys that are safe to ignore: the embedding gives the vocabulary's size, no supported model has a layer norm, and the
# other two are only informative.
_HARMLESS = ("vocab_size", "attention.layer_norm_epsilon", "rope.scaling.finetuned", "tensor_data_layout")
# Keys that are safe to ignore only when they have these values.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "use_parallel_residual": False,
}


class Keys:
    """The keys under an architecture's prefix. Reading a key removes it, so that unread ones can be refused."""

    def __init__(self, metadata: dict[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._left = {key.removeprefix(self._prefix): v for key, v in metadata.items() if key.startswith(self._prefix)}

    def take(self, key: str, default: Any) -> Any:
        return self._left.pop(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, default, (int,)))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, default, (int, float)))

    def layer_flags(self, key: str, depth: int, default: list[bool]) -> list[bool]:
        flags = self.take(key, default)
        if not isinstance(flags, list) or len(flags) != depth or not {0, 1}.issuperset(flags):
            raise Unsupported(f"its {self._prefix}{key} is {flags!r:.40}, and not a flag for each of {depth} layers")
        return list(map(bool, flags))

    def layer_pattern(self, key: str, depth: int, period: int) -> list[bool]:
        """A flag for each layer. The key may instead give a period, in which only the last layer is False."""
        if type(self._left.get(key)) is int:
            period = self.take(key, period)
        # As in llama.cpp, a period of 0 makes every flag True.
        return self.layer_flags(key, depth, [not period or (layer + 1) % period > 0 for layer in range(depth)])

    def allow(self, values: dict[str, Any]) -> None:
        """Mark each of these keys as read if it has the given value, which the architecture implies anyway."""
        self._left = {key: value for key, value in self._left.items() if value != values.get(key)}

    def refuse_the_rest(self) -> None:
        for key, value in self._left.items():
            if key not in _HARMLESS and value != _NEUTRAL.get(key):
                raise Unsupported(f"the kernels would ignore {self._prefix}{key}, which is {value!r:.40}")

    def _positive(self, key: str, default: float | None, types: tuple[type, ...]) -> Any:
        value = self.take(key, default)
        if value is None:
            raise Unsupported(f"it has no key {self._prefix}{key}")
        # A size may be given for each layer.
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        # llama.cpp reads 0 as not set.
        if value == 0 and default is not None:
            return default
        if type(value) not in types or not 0 < value < math.inf:
            raise Unsupported(f"its {self._prefix}{key} is {value!r:.40}")
        return value


def read_config(keys: Keys, may_draft: bool) -> Config:
    """The config keys that all architectures have. `sliding_window` is 0 if there is none. Raises `Unsupported`.

    With `may_draft`, the file's last layers may be draft (MTP) layers, which are not counted as the model's.
    """
    hidden, heads, context = map(keys.count, ("embedding_length", "attention.head_count", "context_length"))
    head_size = keys.count("attention.key_length", hidden // heads)
    if keys.count("attention.value_length", head_size) != head_size:
        raise Unsupported("its keys and values differ in size")
    layers, drafts = keys.count("block_count"), keys.count("nextn_predict_layers", 0) if may_draft else 0
    if drafts >= layers:
        raise Unsupported(f"{drafts} of its {layers} layers are for drafting tokens")
    return {
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": layers - drafts,
        "num_nextn_predict_layers": drafts,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": context,
        "sliding_window": min(keys.count("attention.sliding_window", 0), context),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _read_rope(keys, context),
    }


def _read_rope(keys: Keys, context: int) -> Config:
    # Older files give only a factor, and under another key.
    kind = keys.take("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1))
    if kind not in ("none", "linear", "yarn"):
        raise Unsupported(f"its RoPE scaling is {kind!r:.40}")
    # The converter writes this key both for a factor that replaces YaRN's own and for one that multiplies it.
    usual = 1 + 0.1 * math.log(max(factor, 1))
    if not math.isclose(keys.number("rope.scaling.yarn_attn_factor", usual), usual, rel_tol=1e-6):
        raise Unsupported("it does not say whether its yarn_attn_factor replaces YaRN's own or multiplies it")
    return {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.number("rope.freq_base", 10_000),
        "factor": factor,
        "original_max_position_embeddings": keys.count("rope.scaling.original_context_length", context),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1),
    }

"""Builds the spec for each GGUF architecture, allowing for llama.cpp's defaults and for what its converter changes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

from engine.models import gemma3, qwen3_5, qwen3_moe
from engine.models.decoder import ATTENTION, MLP, Config, decoder_spec
from engine.models.gguf.keys import Keys
from engine.models.gguf.names import GEMMA3_NAMES, NAMES, QWEN3_5_NAMES
from engine.models.spec import DeltaSpec, ModelSpec, Unsupported

# A bound on the experts in all layers together, far above any real model's. A spec takes memory for each.
MOST_EXPERTS = 100_000


@dataclass(frozen=True, slots=True)
class Architecture:
    # Takes the keys that `read_config` left, that function's config, and the names of the file's tensors.
    read_spec: Callable[[Keys, Config, Collection[str]], ModelSpec]
    # Whether the converter reordered each query and key head, so that RoPE's pairs are neighbours.
    interleaves: bool = False
    # Whether the file's last layers may be for drafting tokens (MTP). The logits do not depend on those.
    drafts: bool = False


def _like_llama(
    keys: Keys, config: Config, stored: Collection[str], *, head_norms: bool = False, all_slide: bool = False
) -> ModelSpec:
    if keys.take("expert_count", 0):
        raise Unsupported("it is a mixture of experts")
    if not all_slide:
        _refuse_window(config)
    return decoder_spec(
        config, stored, biased=_biased(stored), slides=lambda layer: True, head_norms=head_norms, names=NAMES
    )


def _gemma3(keys: Keys, config: Config, stored: Collection[str]) -> ModelSpec:
    depth, hidden, head_size = config["num_hidden_layers"], config["hidden_size"], config["head_dim"]
    slides = keys.layer_pattern("attention.sliding_window_pattern", depth, 6)
    local = {"rope_theta": keys.number("rope.freq_base_swa", 10_000)}
    # No key holds the query scale. It is the head size, except in the 27B, which llama.cpp recognises by its depth.
    is_27b = hidden == 5376 or (depth == 62 and head_size != 256)
    own = {
        "layer_types": [gemma3.SLIDING if s and config["sliding_window"] else gemma3.FULL for s in slides],
        "rope_parameters": {gemma3.FULL: config["rope_parameters"], gemma3.SLIDING: local},
        "query_pre_attn_scalar": hidden // config["num_attention_heads"] if is_27b else head_size,
        "final_logit_softcapping": keys.take("final_logit_softcapping", 0),
        "attention_bias": bool(_biased(stored)),
    }
    # The converter has added the 1 to each norm.
    return replace(gemma3.read_spec(config | own, stored, GEMMA3_NAMES), norm_offset=0.0)


def _qwen3_moe(keys: Keys, config: Config, stored: Collection[str]) -> ModelSpec:
    _refuse_window(config)
    depth, count, chosen = config["num_hidden_layers"], keys.count("expert_count"), keys.count("expert_used_count")
    if depth * count > MOST_EXPERTS:
        raise Unsupported(f"it claims {depth * count} experts")
    own = {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": keys.count("expert_feed_forward_length", config["intermediate_size"] // chosen),
        # The converter does not record this, and every published model has it.
        "norm_topk_prob": True,
        "attention_bias": bool(_biased(stored)),
    }
    keys.allow({"expert_weights_norm": True, "expert_weights_scale": 1, "expert_gating_func": 1})
    keys.allow({"expert_group_count": 1, "expert_group_used_count": 1})
    return qwen3_moe.read_spec(config | own, stored, NAMES)


def _qwen3_5(keys: Keys, config: Config, stored: Collection[str]) -> ModelSpec:
    _refuse_window(config)
    depth, head_size = config["num_hidden_layers"], config["head_dim"]
    listed = depth + config["num_nextn_predict_layers"]
    regular = keys.layer_pattern("full_attention_interval", listed, 4)
    recurrent = keys.layer_flags("attention.recurrent_layers", listed, regular)[:depth]
    value_heads, values = keys.count("ssm.time_step_rank"), keys.count("ssm.inner_size")
    if values % value_heads:
        raise ValueError(f"{value_heads} value heads cannot share a width of {values}")
    # The first three sections are for time, height and width, which in a text are all the token's position.
    sections = keys.take("rope.dimension_sections", [])
    if not isinstance(sections, list) or any(sections[3:]):
        raise Unsupported(f"its RoPE has the sections {sections!r:.40}")
    if (rotated := keys.count("rope.dimension_count", head_size)) > head_size:
        raise ValueError(f"it rotates {rotated} elements of a head of {head_size}")
    own = {
        "layer_types": [qwen3_5.LINEAR if each else qwen3_5.FULL for each in recurrent],
        # Adding 0.5 keeps `int(head_size * factor)` from rounding down by one.
        "partial_rotary_factor": min((rotated + 0.5) / head_size, 1),
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": values // value_heads,
    }
    spec = qwen3_5.read_spec(config | own, stored, QWEN3_5_NAMES)
    # The converter has added the 1 to each norm, worked out the rates, and reordered the value heads.
    layers = tuple(
        replace(layer, attention=replace(layer.attention, log_rate=False, tiled=True))
        if isinstance(layer.attention, DeltaSpec)
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=layers, norm_offset=0.0)


def _biased(stored: Collection[str]) -> set[str]:
    """The roles that have a bias in any layer."""
    modules = {name.split(".")[-2] for name in stored if name.endswith(".bias")}
    joined = {"query", "key", "value"} if NAMES.in_layer["query_key_value"] in modules else set()
    return joined | {role for role in ATTENTION + MLP if NAMES.in_layer[role] in modules}


def _refuse_window(config: Config) -> None:
    if 0 < config["sliding_window"] < config["max_position_embeddings"]:
        raise Unsupported("it does not say which layers have its sliding window")


# By `general.architecture`. Mistral and SmolLM2 are converted to llama.
ARCHITECTURES = {
    "llama": Architecture(partial(_like_llama, all_slide=True), interleaves=True),
    "gemma3": Architecture(_gemma3),
    "qwen2": Architecture(_like_llama),
    "qwen3": Architecture(partial(_like_llama, head_norms=True)),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, drafts=True),
}

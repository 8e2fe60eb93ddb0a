"""Shards a checkpoint for the torch back end: a config with fewer heads and narrower MLPs, and the tensors to match.

Shapes alone cannot show that a layer's output is a sum over its heads: OLMo 2, for one, norms all heads together. So
only the model types listed here are split, and a test compares each with the unsplit model.
"""

from __future__ import annotations

import re

from engine.backend import CannotServe
from engine.models.decoder import Config
from engine.models.shares import Share, scaled
from engine.weights.slices import cut, zeros_like
from engine.weights.stored import Tensors, TensorSource

_DENSE = ("llama", "mistral", "ministral", "ministral3", "qwen2", "qwen3", "smollm3", "granite", "phi3", "glm4")
_GEMMA = ("gemma", "gemma2", "gemma3_text")
_EXPERTS = ("mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss", "deepseek_v3")
_HYBRIDS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
SPLIT_TYPES = (*_DENSE, *_GEMMA, *_EXPERTS, *_HYBRIDS, "gpt2")
# The modules whose results the ranks add up.
SUMMED = re.compile(r".*\.(layers|h)\.\d+\.(self_attn|linear_attn|attn|mlp)")

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.\d+\.(.*)")
_MLP = r"(mlp|block_sparse_moe)\.(experts\.\d+\.|shared_experts?\.)?"
# Output biases are kept only on rank 0, so that the all-reduce adds them once.
_ADDED_ONCE = re.compile(r".*\.(o_proj|down_proj|c_proj)[._]bias")
_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")

# How to shard a tensor: the axis, and for each fused part along it, the part's length and this rank's range of it.
# Lengths may be in any unit, such as heads.
_Cut = tuple[int, list[tuple[int, range]]]


def require_splittable(config: Config, trust_remote_code: bool) -> None:
    if (kind := config.get("model_type")) not in SPLIT_TYPES:
        cause = f"a model of type {kind}"
    elif config.get("quantization_config"):
        cause = "weights that transformers keeps quantized"
    elif trust_remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or ()):
        raise CannotServe("--tensor-parallel cannot split a model's own code: drop it, or drop --trust-remote-code")
    else:
        return
    raise CannotServe(f"--tensor-parallel cannot split {cause}: drop it")


def split_checkpoint(config: Config, full: Config, tensors: Tensors, share: Share) -> tuple[Config, Tensors]:
    """`full` is `config` with transformers' defaults. Raises `CannotServe` if the ranks do not divide the model."""
    sizes, cuts = _gpt2_plan(full, share) if full["model_type"] == "gpt2" else _plan(full, share)
    patterns = [(re.compile(pattern), each) for pattern, each in cuts.items()]

    def part_of(name: str, source: TensorSource) -> TensorSource:
        if not (inner := _IN_LAYER.search(name)):
            return source
        if share.rank and _ADDED_ONCE.fullmatch(inner[1]):
            return zeros_like(source)
        return next((_apply(each, source) for pattern, each in patterns if pattern.fullmatch(inner[1])), source)

    return {**config, **sizes}, {name: part_of(name, source) for name, source in tensors.items()}


def _plan(full: Config, share: Share) -> tuple[Config, dict[str, _Cut]]:
    heads = full["num_attention_heads"]
    kv_heads = full.get("num_key_value_heads") or heads
    sizes = {
        "num_attention_heads": len(share.of(heads, "attention heads")),
        "num_key_value_heads": len(share.of_kv_heads(kv_heads)),
        "head_dim": full.get("head_dim") or full["hidden_size"] // heads,
    }
    sizes |= {key: len(share.of(full[key], "MLP columns")) for key in _WIDTHS if full.get(key)}
    cuts = _attention_cuts(heads, kv_heads, share) | _mlp_cuts(full["model_type"], share)
    if full["model_type"] in _HYBRIDS:
        sizes |= {
            key: len(share.of(full[key], "delta heads")) for key in ("linear_num_key_heads", "linear_num_value_heads")
        }
        cuts |= _delta_cuts(full, share)
    return sizes, cuts


def _gpt2_plan(full: Config, share: Share) -> tuple[Config, dict[str, _Cut]]:
    """GPT-2's matrices are [input][output].

    Its config has no head size, so `ModelPart` narrows its attention instead.
    """
    heads, even = (full["n_head"], share.of(full["n_head"], "attention heads")), _even(share)
    return {"n_inner": len(share.of(full["n_inner"] or 4 * full["n_embd"], "MLP columns"))}, {
        r"attn\.c_attn\.weight": (1, [heads] * 3),
        r"attn\.c_attn\.bias": (0, [heads] * 3),
        r"mlp\.c_fc\.weight": (1, [even]),
        r"mlp\.c_fc\.bias|(attn|mlp)\.c_proj\.weight": (0, [even]),
    }


def _apply(wanted: _Cut, source: TensorSource) -> TensorSource:
    axis, parts = wanted
    total = sum(length for length, _ in parts)
    if axis >= len(source.shape) or source.shape[axis] % total:
        # Leave it whole. If the model uses this tensor, loading will refuse its shape.
        return source
    unit, start, spans = source.shape[axis] // total, 0, []
    for length, own in parts:
        spans.append(scaled(own, unit, start))
        start += length * unit
    return cut(source, axis, spans)


def _even(share: Share) -> tuple[int, range]:
    return share.size, range(share.rank, share.rank + 1)


def _attention_cuts(heads: int, kv_heads: int, share: Share) -> dict[str, _Cut]:
    queries, keys = (heads, share.of(heads, "attention heads")), (kv_heads, share.of_kv_heads(kv_heads))
    return {
        r"self_attn\.((q|q_b|kv_b)_proj\.(weight|bias)|sinks)": (0, [queries]),
        r"self_attn\.[kv]_proj\.(weight|bias)": (0, [keys]),
        r"self_attn\.qkv_proj\.(weight|bias)": (0, [queries, keys, keys]),
        r"self_attn\.o_proj\.weight": (1, [queries]),
    }


def _mlp_cuts(kind: str, share: Share) -> dict[str, _Cut]:
    even = _even(share)
    cuts = {
        _MLP + r"(gate_proj|up_proj|w1|w3)\.(weight|bias)": (0, [even]),
        _MLP + r"gate_up_proj\.(weight|bias)": (0, [even, even]),
        _MLP + r"(down_proj|w2)\.weight": (1, [even]),
    }
    if kind == "gpt_oss":
        # gpt-oss stores [expert][input][output], with gate and up interleaved.
        return cuts | {
            r"mlp\.experts\.gate_up_proj": (2, [even]),
            r"mlp\.experts\.(gate_up_proj_bias|down_proj)": (1, [even]),
        }
    # [expert][output][input]
    return cuts | {r"mlp\.experts\.gate_up_proj": (1, [even, even]), r"mlp\.experts\.down_proj": (2, [even])}


def _delta_cuts(full: Config, share: Share) -> dict[str, _Cut]:
    widths = (full[f"linear_num_{kind}_heads"] * full[f"linear_{kind}_head_dim"] for kind in ("key", "key", "value"))
    channels = [(width, share.of(width, "delta channels")) for width in widths]
    return {
        r"linear_attn\.(in_proj_qkv|conv1d)\.weight": (0, channels),
        # Qwen3-Next's joint projections are ordered by key head.
        r"linear_attn\.(in_proj_(z|b|a|qkvz|ba)\.weight|A_log|dt_bias)": (0, [_even(share)]),
        r"linear_attn\.out_proj\.weight": (1, [_even(share)]),
    }

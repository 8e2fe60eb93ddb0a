"""What the Llama-like families share: the keys of their configs, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from engine.models.rope import read_rope
from engine.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Projection, Unsupported, Weight

Config = dict[str, Any]

# The roles of a layer's projections.
ATTENTION, MLP = ("query", "key", "value", "output"), ("gate", "up", "down")
_MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}


def decoder_spec(
    config: Config,
    stored: Container[str],
    *,
    biased: Container[str] = (),
    slides: Callable[[int], bool] | None = None,
    head_norms: bool = False,
) -> ModelSpec:
    """The spec of a Llama-like decoder. A family that differs in more ways can `dataclasses.replace` parts of it.

    `config` includes the family's defaults, and `stored` holds the names of the checkpoint's tensors. `biased` lists
    the roles whose projections have a bias. `slides` says from a layer's index whether it has a sliding window, unless
    the config's `layer_types` does; with None, no layer has one.
    """
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    kv_heads = config.get("num_key_value_heads") or heads
    depth, context = config["num_hidden_layers"], config["max_position_embeddings"]
    windows = _windows(config, slides)
    # The kernels check no bounds, so what they index by is checked here.
    if not all(
        isinstance(count, int) and count > 0 for count in (heads, kv_heads, head_size, depth, context, *windows)
    ):
        raise ValueError("sizes must be positive whole numbers")
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads")
    if len(windows) != depth:
        raise ValueError("layer_types does not list every layer")
    rope = read_rope(config, head_size)
    vocabulary, hidden, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    epsilon = float(config.get("rms_norm_eps", 1e-6))

    def projection(layer: str, role: str, outputs: int, inputs: int) -> Projection:
        module = f"{layer}.{_MODULES[role]}"
        bias = Weight(f"{module}.bias", (outputs,))
        if role not in biased and bias.name in stored:
            raise Unsupported(f"its config.json does not call for {bias.name}")
        return Projection(Weight(f"{module}.weight", (outputs, inputs)), bias if role in biased else None)

    def layer_spec(layer: str, window: int) -> LayerSpec:
        query_norm, key_norm = (Weight(f"{layer}.self_attn.{name}_norm.weight", (head_size,)) for name in "qk")
        return LayerSpec(
            attention_norm=Weight(f"{layer}.input_layernorm.weight", (hidden,)),
            attention=AttentionSpec(
                heads,
                kv_heads,
                head_size,
                window,
                rope,
                query=projection(layer, "query", heads * head_size, hidden),
                key=projection(layer, "key", kv_heads * head_size, hidden),
                value=projection(layer, "value", kv_heads * head_size, hidden),
                output=projection(layer, "output", hidden, heads * head_size),
                head_norms=(query_norm, key_norm) if head_norms else (),
            ),
            mlp_norm=Weight(f"{layer}.post_attention_layernorm.weight", (hidden,)),
            mlp=MlpSpec(
                inner,
                activation=config.get("hidden_act", "silu"),
                gate=projection(layer, "gate", inner, hidden),
                up=projection(layer, "up", inner, hidden),
                down=projection(layer, "down", hidden, inner),
            ),
        )

    embedding, head = (Weight(name, (vocabulary, hidden)) for name in ("model.embed_tokens.weight", "lm_head.weight"))
    return ModelSpec(
        vocabulary,
        hidden,
        context,
        epsilon,
        embedding,
        layers=tuple(layer_spec(f"model.layers.{index}", window) for index, window in enumerate(windows)),
        final_norm=Weight("model.norm.weight", (hidden,)),
        head=Projection(embedding if config.get("tie_word_embeddings") and head.name not in stored else head),
    )


def _windows(config: Config, slides: Callable[[int], bool] | None) -> list[int]:
    layers, context = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    if slides is None:
        return [context for _ in layers]
    kinds = config.get("layer_types")
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else map(slides, layers)
    return [(config["sliding_window"] or context) if has_window else context for has_window in sliding]

"""Qwen3's mixtures of experts. Some layers may keep a plain MLP."""

from collections.abc import Container
from dataclasses import replace

from engine.models.decoder import ATTENTION, TRANSFORMERS_NAMES, Config, TensorNames, decoder_spec, require_sizes
from engine.models.spec import ExpertsSpec, MlpSpec, ModelSpec, Projection, Weight

# What transformers assumes where config.json is silent.
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts_per_tok": 8,
    "num_experts": 128,
}
# A bound far above any real model's. A spec takes memory for each expert, before any shape is checked.
MOST_EXPERTS = 4096


def read_spec(config: Config, stored: Container[str], names: TensorNames = TRANSFORMERS_NAMES) -> ModelSpec:
    config = DEFAULTS | config
    # transformers reads both keys, and writes the second.
    count, chosen = config.get("num_local_experts") or config["num_experts"], config["num_experts_per_tok"]
    hidden, inner = config["hidden_size"], config["moe_intermediate_size"]
    require_sizes(count, chosen, inner)
    if not chosen <= count <= MOST_EXPERTS:
        raise ValueError(f"it chooses {chosen} of {count} experts")
    spec = decoder_spec(
        config | {"layer_types": None},
        stored,
        biased=ATTENTION if config.get("attention_bias") else (),
        slides=(lambda layer: True) if config.get("use_sliding_window") else None,
        head_norms=True,
        names=names,
    )

    def expert(layer: int, index: int) -> MlpSpec:
        def projection(role: str, *shape: int) -> Projection:
            return Projection(Weight(f"{names.module(layer, role).format(index)}.weight", shape))

        gate, up = projection("expert_gate", inner, hidden), projection("expert_up", inner, hidden)
        return MlpSpec(inner, spec.layers[layer].mlp.activation, gate, up, projection("expert_down", hidden, inner))

    layers = list(spec.layers)
    for layer, plain in enumerate(layers):
        if layer not in (config.get("mlp_only_layers") or ()) and (layer + 1) % config["decoder_sparse_step"] == 0:
            router = Projection(names.weight(layer, "router", count, hidden))
            experts = tuple(expert(layer, index) for index in range(count))
            layers[layer] = replace(plain, mlp=ExpertsSpec(router, experts, chosen, bool(config.get("norm_topk_prob"))))
    return replace(spec, layers=tuple(layers))

"""Gemma 3: a norm on each side of attention and of the MLP, and a sliding window with its own RoPE in most layers."""

from collections.abc import Container
from dataclasses import replace

from engine.models.decoder import ATTENTION, TRANSFORMERS_NAMES, Config, TensorNames, decoder_spec, head_size_of
from engine.models.rope import read_rope
from engine.models.spec import LayerSpec, ModelSpec, Rope, Unsupported

# What transformers assumes where config.json is silent. The multimodal checkpoints leave out most of these.
DEFAULTS: Config = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}
NAMES = TRANSFORMERS_NAMES.with_roles(
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
SLIDING, FULL = "sliding_attention", "full_attention"


def read_spec(config: Config, stored: Container[str], names: TensorNames = NAMES) -> ModelSpec:
    config = DEFAULTS | config
    if config.get("final_logit_softcapping"):
        raise Unsupported("it caps its logits")
    if config.get("use_bidirectional_attention"):
        raise Unsupported("its attention looks ahead")
    every, hidden = config["sliding_window_pattern"], config["hidden_size"]
    kinds = config.get("layer_types") or [
        SLIDING if (i + 1) % every else FULL for i in range(config["num_hidden_layers"])
    ]
    ropes = _ropes(config)
    spec = decoder_spec(
        config | {"hidden_act": config["hidden_activation"], "layer_types": kinds},
        stored,
        biased=ATTENTION if config.get("attention_bias") else (),
        slides=lambda layer: kinds[layer] == SLIDING,
        head_norms=True,
        rope=ropes[FULL],
        names=names,
    )

    def layer_spec(index: int) -> LayerSpec:
        scale = float(config["query_pre_attn_scalar"] ** -0.5)
        norms = names.weight(index, "attention_output_norm", hidden), names.weight(index, "mlp_output_norm", hidden)
        attention = replace(spec.attentions[index], rope=ropes[kinds[index]], scale=scale)
        return replace(spec.layers[index], attention=attention, output_norms=norms)

    layers = tuple(map(layer_spec, range(len(kinds))))
    return replace(spec, layers=layers, embedding_scale=hidden**0.5, norm_offset=1.0)


def _ropes(config: Config) -> dict[str, Rope]:
    """The RoPE of each layer type. Older configs have a key for each base, and scale only full-attention layers."""
    given = config.get("rope_parameters") or {}
    full = {"rope_theta": config.get("rope_theta", 1e6)} | (given.get(FULL) or {}) | (config.get("rope_scaling") or {})
    sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | (given.get(SLIDING) or {})
    size = head_size_of(config)
    return {kind: read_rope(config | {"rope_scaling": own}, size) for kind, own in ((FULL, full), (SLIDING, sliding))}

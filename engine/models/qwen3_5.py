"""Dense Qwen3.5: mostly gated delta layers. The others have gated attention, which rotates part of each head."""

from collections.abc import Container
from dataclasses import replace

from engine.models.decoder import TRANSFORMERS_NAMES, Config, TensorNames, decoder_spec, head_size_of, require_sizes
from engine.models.rope import read_rope
from engine.models.spec import AttentionSpec, DeltaSpec, ModelSpec, Projection, Unsupported, Weight

# What transformers assumes where config.json is silent.
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
NAMES = TRANSFORMERS_NAMES.with_roles(
    delta_qkv="linear_attn.in_proj_qkv",
    delta_gate="linear_attn.in_proj_z",
    delta_strength="linear_attn.in_proj_b",
    delta_decay="linear_attn.in_proj_a",
    delta_output="linear_attn.out_proj",
    delta_convolution="linear_attn.conv1d",
    delta_norm="linear_attn.norm",
    # These two are full tensor names, with no ".weight" to add.
    delta_rate="linear_attn.A_log",
    delta_decay_bias="linear_attn.dt_bias",
)
LINEAR, FULL = "linear_attention", "full_attention"


def read_spec(config: Config, stored: Container[str], names: TensorNames = NAMES) -> ModelSpec:
    config = DEFAULTS | config
    if config.get("attention_bias"):
        raise Unsupported("its attention has biases")
    # Text has one position, so RoPE's sections for an image's height and width change nothing.
    rope = read_rope(config, head_size_of(config), partial=True)
    spec = decoder_spec(config, stored, head_norms=True, rope=rope, names=names)
    every = config["full_attention_interval"]
    kinds = config.get("layer_types") or [LINEAR if (i + 1) % every else FULL for i in range(len(spec.layers))]
    if unknown := set(kinds) - {LINEAR, FULL}:
        raise Unsupported(f"it has {min(unknown)} layers")
    layers = tuple(
        replace(layer, attention=_delta(config, names, index) if kind == LINEAR else _gated(attention))
        for index, (layer, attention, kind) in enumerate(zip(spec.layers, spec.attentions, kinds, strict=True))
    )
    return replace(spec, layers=layers, norm_offset=1.0)


def _gated(attention: AttentionSpec) -> AttentionSpec:
    plain = attention.query.weight
    return replace(attention, query=Projection(Weight(plain.name, (2 * plain.shape[0], plain.shape[1]))), gated=True)


def _delta(config: Config, names: TensorNames, layer: int) -> DeltaSpec:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    hidden, taps = config["hidden_size"], config["linear_conv_kernel_dim"]
    require_sizes(key_heads, value_heads, key_size, value_size, taps)
    if value_heads % key_heads:
        raise ValueError(f"{value_heads} value heads cannot share {key_heads} key heads")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise Unsupported(f"its activation is {activation}")
    values = value_heads * value_size
    channels = 2 * key_heads * key_size + values
    return DeltaSpec(
        key_heads,
        value_heads,
        key_size,
        value_size,
        qkv=Projection(names.weight(layer, "delta_qkv", channels, hidden)),
        gate=Projection(names.weight(layer, "delta_gate", values, hidden)),
        strength=Projection(names.weight(layer, "delta_strength", value_heads, hidden)),
        decay=Projection(names.weight(layer, "delta_decay", value_heads, hidden)),
        output=Projection(names.weight(layer, "delta_output", hidden, values)),
        convolution=names.weight(layer, "delta_convolution", channels, 1, taps),
        rate=Weight(names.module(layer, "delta_rate"), (value_heads,)),
        decay_bias=Weight(names.module(layer, "delta_decay_bias"), (value_heads,)),
        norm=names.weight(layer, "delta_norm", value_size),
    )

"""What the Llama-like families share: the keys of their configs, and the names of their tensors."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

from engine.models.rope import read_rope
from engine.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Projection, Rope, Unsupported, Weight

Config = dict[str, Any]

# The roles of a layer's projections.
ATTENTION, MLP = ("query", "key", "value", "output"), ("gate", "up", "down")


@dataclass(frozen=True, slots=True)
class TensorNames:
    """What a format calls each module. A tensor's name adds ".weight" or ".bias"."""

    embedding: str
    head: str
    final_norm: str
    # A layer's module is named "{layers}.{index}.{in_layer[role]}".
    layers: str
    in_layer: dict[str, str]

    def with_roles(self, **in_layer: str) -> TensorNames:
        return replace(self, in_layer=self.in_layer | in_layer)

    def module(self, layer: int, role: str) -> str:
        return f"{self.layers}.{layer}.{self.in_layer[role]}"

    def weight(self, layer: int, role: str, *shape: int) -> Weight:
        return Weight(f"{self.module(layer, role)}.weight", shape)


TRANSFORMERS_NAMES = TensorNames(
    embedding="model.embed_tokens",
    head="lm_head",
    final_norm="model.norm",
    layers="model.layers",
    in_layer={
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "router": "mlp.gate",
        "expert_gate": "mlp.experts.{}.gate_proj",
        "expert_up": "mlp.experts.{}.up_proj",
        "expert_down": "mlp.experts.{}.down_proj",
    },
)


def decoder_spec(
    config: Config,
    stored: Container[str],
    *,
    biased: Container[str] = (),
    slides: Callable[[int], bool] | None = None,
    head_norms: bool = False,
    rope: Rope | None = None,
    names: TensorNames = TRANSFORMERS_NAMES,
) -> ModelSpec:
    """The spec of a Llama-like decoder. A family that differs in more ways can `dataclasses.replace` parts of it.

    `config` includes the family's defaults, and `stored` holds the names of the checkpoint's tensors. `biased` lists
    the roles whose projections have a bias. `slides` says from a layer's index whether it has a sliding window, unless
    the config's `layer_types` does; with None, no layer has one. `rope` takes the place of the config's.
    """
    heads, head_size = config["num_attention_heads"], head_size_of(config)
    kv_heads = config.get("num_key_value_heads") or heads
    depth, context = config["num_hidden_layers"], config["max_position_embeddings"]
    windows = _windows(config, slides)
    require_sizes(heads, kv_heads, head_size, depth, context, *windows)
    if heads % kv_heads:
        raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads")
    if len(windows) != depth:
        raise ValueError("layer_types does not list every layer")
    turns = rope or read_rope(config, head_size)
    vocabulary, hidden, inner = config["vocab_size"], config["hidden_size"], config["intermediate_size"]
    epsilon = float(config.get("rms_norm_eps", 1e-6))

    def projection(layer: int, role: str, outputs: int, inputs: int) -> Projection:
        module = names.module(layer, role)
        bias = Weight(f"{module}.bias", (outputs,))
        if role not in biased and bias.name in stored:
            raise Unsupported(f"its config.json does not call for {bias.name}")
        return Projection(Weight(f"{module}.weight", (outputs, inputs)), bias if role in biased else None)

    def layer_spec(layer: int, window: int) -> LayerSpec:
        norm = names.weight
        query_norm, key_norm = norm(layer, "query_norm", head_size), norm(layer, "key_norm", head_size)
        return LayerSpec(
            attention_norm=norm(layer, "attention_norm", hidden),
            attention=AttentionSpec(
                heads,
                kv_heads,
                head_size,
                window,
                turns,
                query=projection(layer, "query", heads * head_size, hidden),
                key=projection(layer, "key", kv_heads * head_size, hidden),
                value=projection(layer, "value", kv_heads * head_size, hidden),
                output=projection(layer, "output", hidden, heads * head_size),
                head_norms=(query_norm, key_norm) if head_norms else (),
                scale=head_size**-0.5,
            ),
            mlp_norm=norm(layer, "mlp_norm", hidden),
            mlp=MlpSpec(
                inner,
                activation=config.get("hidden_act", "silu"),
                gate=projection(layer, "gate", inner, hidden),
                up=projection(layer, "up", inner, hidden),
                down=projection(layer, "down", hidden, inner),
            ),
        )

    embedding, head = (Weight(f"{name}.weight", (vocabulary, hidden)) for name in (names.embedding, names.head))
    return ModelSpec(
        vocabulary,
        hidden,
        context,
        epsilon,
        embedding,
        layers=tuple(layer_spec(index, window) for index, window in enumerate(windows)),
        final_norm=Weight(f"{names.final_norm}.weight", (hidden,)),
        head=Projection(embedding if config.get("tie_word_embeddings") and head.name not in stored else head),
    )


def head_size_of(config: Config) -> int:
    size: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return size


def require_sizes(*sizes: object) -> None:
    """Raise `ValueError` unless all are positive integers. The kernels index by them, and check no bounds."""
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ValueError("sizes must be positive whole numbers")


def _windows(config: Config, slides: Callable[[int], bool] | None) -> list[int]:
    layers, context = range(config["num_hidden_layers"]), config["max_position_embeddings"]
    if slides is None:
        return [context for _ in layers]
    kinds = config.get("layer_types")
    sliding = [kind == "sliding_attention" for kind in kinds] if kinds else map(slides, layers)
    return [(config["sliding_window"] or context) if has_window else context for has_window in sliding]

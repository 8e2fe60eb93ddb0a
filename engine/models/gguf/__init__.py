"""From a GGUF file to its spec. llama.cpp has its own names for a config's keys and for the tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.backend import CannotServe
from engine.models import unread
from engine.models.decoder import ATTENTION, MLP, Config, TensorNames, decoder_spec
from engine.models.gguf.keys import Keys, read_config
from engine.models.spec import ModelSpec, Rope, Unsupported, Weight
from engine.weights.gguf_shards import is_readable, read_shards
from engine.weights.stored import StoredTensor

NAMES = TensorNames(
    embedding="token_embd",
    head="output",
    final_norm="output_norm",
    layers="blk",
    in_layer={
        "attention_norm": "attn_norm",
        "query": "attn_q",
        "key": "attn_k",
        "value": "attn_v",
        "output": "attn_output",
        "query_norm": "attn_q_norm",
        "key_norm": "attn_k_norm",
        "mlp_norm": "ffn_norm",
        "gate": "ffn_gate",
        "up": "ffn_up",
        "down": "ffn_down",
    },
)
# Llama 3's scaling of RoPE, as a divisor for each frequency.
ROPE_DIVISORS = "rope_freqs.weight"
FUSED = ".attn_qkv."


@dataclass(frozen=True, slots=True)
class Architecture:
    # Whether the converter reordered each query and key head, so that RoPE's pairs are neighbours.
    interleaves: bool = False
    head_norms: bool = False
    # Whether a sliding window is for every layer. Otherwise a file does not say which layers have it.
    all_slide: bool = False


# By `general.architecture`. Mistral and SmolLM2 are converted to llama.
ARCHITECTURES = {
    "llama": Architecture(interleaves=True, all_slide=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(head_norms=True),
}


@dataclass(frozen=True, slots=True)
class GgufModel:
    metadata: dict[str, Any]
    # Every weight of the spec is here, in the right shape and a readable type. Nothing else bears on the logits.
    tensors: dict[str, StoredTensor]
    spec: ModelSpec


def read_gguf(file: Path, with_tokenizer: bool = False) -> GgufModel:
    """Raises `CannotServe`, also for a model that no spec describes, since torch cannot take over a GGUF file."""
    header = read_shards(file, with_tokenizer)
    metadata, tensors = header.metadata, header.tensors
    name = str(metadata.get("general.architecture"))
    if metadata.get("general.type") == "adapter":
        raise CannotServe(f"{file} is a LoRA adapter, not a model: merge it into its model with llama-export-lora")
    if name == "clip" or metadata.get("general.type") == "mmproj":
        raise CannotServe(f"{file} is a projector for images or sound (mmproj): give the language model's file")
    if not tensors:
        raise CannotServe(f"{file} has no weights, as a file with only a vocabulary has none: give the model's file")
    if "general.architecture" not in metadata:
        raise CannotServe(f"{file} names no architecture, so it is not a model: give the model's file")
    try:
        if name not in ARCHITECTURES:
            raise Unsupported(f"its architecture is {name[:40]!r}, not one of {', '.join(ARCHITECTURES)}")
        architecture = ARCHITECTURES[name]
        config, length_factor = read_config(Keys(metadata, name), architecture.all_slide)
        tensors = _unfuse(tensors, config)
        spec = _scale_rope(_read_spec(architecture, config, tensors), tensors.get(ROPE_DIVISORS), length_factor)
    except Unsupported as reason:
        raise CannotServe(f"{file} cannot be served ({reason}): use the model's safetensors checkpoint") from None
    for weight in spec.weights():
        if not is_readable(stored := tensors[weight.name]):
            raise CannotServe(f"{file} stores {weight.name} as {stored.dtype}: use another type, such as Q4_K_M")
    return GgufModel(metadata, _mark_interleaved(spec, tensors) if architecture.interleaves else tensors, spec)


def _unfuse(tensors: dict[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """The converter can join a layer's queries, keys and values, one below the other."""
    kv_rows = config["num_key_value_heads"] * config["head_dim"]
    parts = {"query": config["num_attention_heads"] * config["head_dim"], "key": kv_rows, "value": kv_rows}
    result = dict(tensors)
    for name, fused in tensors.items():
        names = {role: name.replace(FUSED, f".{NAMES.in_layer[role]}.") for role in parts}
        if FUSED in name and fused.shape[0] == sum(parts.values()) and tensors.keys().isdisjoint(names.values()):
            offset, row_bytes = result.pop(name).offset, fused.size // fused.shape[0]
            for role, rows in parts.items():
                result[names[role]] = replace(
                    fused, shape=(rows, *fused.shape[1:]), offset=offset, size=rows * row_bytes
                )
                offset += rows * row_bytes
    return result


def _read_spec(architecture: Architecture, config: Config, tensors: dict[str, StoredTensor]) -> ModelSpec:
    if (embedding := tensors.get(f"{NAMES.embedding}.weight")) is None:
        raise Unsupported(f"it has no tensor {NAMES.embedding}.weight")
    # A spec takes memory by these two, before any shape is compared.
    if config["num_hidden_layers"] > len(tensors) or config["head_dim"] > embedding.count:
        raise Unsupported("its sizes do not fit its tensors")
    config = config | {"vocab_size": embedding.shape[0], "tie_word_embeddings": True}
    roles = {role: f".{NAMES.in_layer[role]}.bias" for role in ATTENTION + MLP}
    biased = {role for role, ending in roles.items() if any(name.endswith(ending) for name in tensors)}
    try:
        spec = decoder_spec(
            config, tensors, biased=biased, slides=lambda layer: True, head_norms=architecture.head_norms, names=NAMES
        )
    except (ValueError, ArithmeticError) as error:
        raise Unsupported(f"it has a value that makes no sense: {error}") from None
    weights = [*spec.weights()]
    if ROPE_DIVISORS in tensors:
        weights.append(Weight(ROPE_DIVISORS, (config["head_dim"] // 2,)))
    for weight in weights:
        if weight.name not in tensors or tensors[weight.name].shape != weight.shape:
            raise Unsupported(f"it has no tensor {weight.name} of shape {weight.shape}")
    if names := sorted(tensors.keys() - {weight.name for weight in weights}):
        raise Unsupported(f"the kernels would leave {unread.describe(names)} unread")
    return spec


def _scale_rope(spec: ModelSpec, divisors: StoredTensor | None, length_factor: float) -> ModelSpec:
    plain = spec.layers[0].attention.rope
    if divisors and not (is_readable(divisors) and (divisors.floats() > 0).all()):
        raise Unsupported(f"{ROPE_DIVISORS} does not hold positive numbers")
    rope = Rope(plain.frequencies / divisors.floats() if divisors else plain.frequencies, plain.scale * length_factor)
    layers = tuple(replace(layer, attention=replace(layer.attention, rope=rope)) for layer in spec.layers)
    return replace(spec, layers=layers)


def _mark_interleaved(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return tensors | {
        weight.name: replace(tensors[weight.name], interleaved_head=layer.attention.head_size)
        for layer in spec.layers
        for projection in (layer.attention.query, layer.attention.key)
        for weight in filter(None, (projection.weight, projection.bias))
    }

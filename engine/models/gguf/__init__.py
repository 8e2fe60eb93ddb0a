"""Reads a GGUF file into a spec, translating llama.cpp's names for config keys and tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from engine.backend import CannotServe
from engine.models import unread
from engine.models.gguf.architectures import ARCHITECTURES, Architecture
from engine.models.gguf.joined import cut_up
from engine.models.gguf.keys import Keys, read_config
from engine.models.gguf.names import NAMES, ROPE_DIVISORS
from engine.models.spec import AttentionSpec, LayerSpec, ModelSpec, Rope, Unsupported, Weight
from engine.weights.gguf_shards import is_readable, read_shards
from engine.weights.stored import StoredTensor


@dataclass(frozen=True, slots=True)
class GgufModel:
    metadata: dict[str, Any]
    # Every weight of the spec is here, in the right shape and a readable type. Nothing else bears on the logits.
    tensors: dict[str, StoredTensor]
    spec: ModelSpec


def read_gguf(file: Path, with_tokenizer: bool = False) -> GgufModel:
    """Read and validate a GGUF model. Raises `CannotServe`, never `Unsupported`, since torch cannot take over."""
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
        if name == "qwen35moe":
            raise Unsupported("only the torch back end runs Qwen3.5's mixtures of experts, and it reads no GGUF")
        if name not in ARCHITECTURES:
            raise Unsupported(f"its architecture is {name[:40]!r}, not one of {', '.join(ARCHITECTURES)}")
        spec, tensors = _read_model(ARCHITECTURES[name], Keys(metadata, name), tensors)
    except Unsupported as reason:
        raise CannotServe(f"{file} cannot be served ({reason}): use the model's safetensors checkpoint") from None
    for weight in spec.weights():
        if not is_readable(stored := tensors[weight.name]):
            raise CannotServe(f"{file} stores {weight.name} as {stored.dtype}: use another type, such as Q4_K_M")
    return GgufModel(metadata, tensors, spec)


def _read_model(
    architecture: Architecture, keys: Keys, tensors: dict[str, StoredTensor]
) -> tuple[ModelSpec, dict[str, StoredTensor]]:
    config, length_factor = read_config(keys, architecture.drafts), keys.number("rope.scaling.attn_factor", 1)
    depth, drafts = config["num_hidden_layers"], config["num_nextn_predict_layers"]
    if (embedding := tensors.get(f"{NAMES.embedding}.weight")) is None:
        raise Unsupported(f"it has no tensor {NAMES.embedding}.weight")
    if drafts and NAMES.weight(0, "attention_norm").name not in tensors:
        raise Unsupported("it holds only the layers that draft tokens for a model")
    # Bound these two first: building a spec takes memory in proportion to them, before any shape is checked.
    if depth + drafts > len(tensors) or config["head_dim"] > embedding.count:
        raise Unsupported("its sizes do not fit its tensors")
    for_drafts = tuple(f"{NAMES.layers}.{layer}." for layer in range(depth, depth + drafts))
    tensors = {name: stored for name, stored in tensors.items() if not name.startswith(for_drafts)}
    config = config | {"vocab_size": embedding.shape[0], "tie_word_embeddings": True}
    try:
        spec = architecture.read_spec(keys, config, tensors)
    except (ValueError, ArithmeticError) as error:
        raise Unsupported(f"it has a value that makes no sense: {error}") from None
    if keys.count("rope.dimension_count", config["head_dim"]) != config["head_dim"]:
        raise Unsupported("it rotates only part of each head")
    keys.refuse_the_rest()
    tensors = cut_up(spec, tensors)
    _match_tensors(spec, tensors)
    spec = _scale_rope(spec, tensors.get(ROPE_DIVISORS), length_factor)
    return spec, _mark_interleaved(spec, tensors) if architecture.interleaves else tensors


def _match_tensors(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> None:
    weights = [*spec.weights()]
    if ROPE_DIVISORS in tensors:
        weights += [Weight(ROPE_DIVISORS, attention.rope.frequencies.shape) for attention in spec.attentions]
    for weight in weights:
        if weight.name not in tensors or tensors[weight.name].shape != weight.shape:
            raise Unsupported(f"it has no tensor {weight.name} of shape {weight.shape}")
    if names := sorted(tensors.keys() - {weight.name for weight in weights}):
        raise Unsupported(f"the kernels would leave {unread.describe(names)} unread")


def _scale_rope(spec: ModelSpec, stored: StoredTensor | None, length_factor: float) -> ModelSpec:
    if stored and not (is_readable(stored) and (stored.floats() > 0).all()):
        raise Unsupported(f"{ROPE_DIVISORS} does not hold positive numbers")
    divisors = stored.floats() if stored else 1
    # Scale each distinct RoPE once, so that layers which shared one still do.
    plain = {attention.rope for attention in spec.attentions}
    ropes = {rope: Rope(rope.frequencies / divisors, rope.scale * length_factor) for rope in plain}

    def scaled(layer: LayerSpec) -> LayerSpec:
        if not isinstance(attention := layer.attention, AttentionSpec):
            return layer
        return replace(layer, attention=replace(attention, rope=ropes[attention.rope]))

    return replace(spec, layers=tuple(map(scaled, spec.layers)))


def _mark_interleaved(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return tensors | {
        weight.name: replace(tensors[weight.name], interleaved_head=attention.head_size)
        for attention in spec.attentions
        for projection in (attention.query, attention.key)
        for weight in filter(None, (projection.weight, projection.bias))
    }

"""The registry of model families, and the checks that a checkpoint matches its family's spec."""

from __future__ import annotations

import json
from collections.abc import Callable, Container
from pathlib import Path

from engine.models import gemma3, llama, mistral, qwen2, qwen3, qwen3_5, qwen3_moe, unread
from engine.models.decoder import Config
from engine.models.spec import ModelSpec, Unsupported
from engine.weights.stored import DTYPES, Tensors

# Keyed by config.json's `model_type`. Each function takes the config and the names of the checkpoint's tensors, and
# raises `Unsupported` for a variant that no spec describes. It need not validate the config, because `read_spec` turns
# other errors into `Unsupported`.
FAMILIES: dict[str, Callable[[Config, Container[str]], ModelSpec]] = {
    "gemma3_text": gemma3.read_spec,
    "llama": llama.read_spec,
    "mistral": mistral.read_spec,
    "qwen2": qwen2.read_spec,
    "qwen3": qwen3.read_spec,
    "qwen3_moe": qwen3_moe.read_spec,
    "qwen3_5_text": qwen3_5.read_spec,
}


def read_config(folder: Path) -> Config:
    config: Config = json.loads((folder / "config.json").read_bytes())
    return config


def read_spec(config: Config, tensors: Tensors, trust_remote_code: bool) -> ModelSpec:
    """The checkpoint's spec. Raises `Unsupported`.

    Every weight of the spec is in `tensors`, in the right shape and a readable type, and no other tensor affects
    logits.
    """
    family = config.get("model_type")
    if family not in FAMILIES:
        raise Unsupported(f"its type is {family}")
    if names := unread.quantized(tensors, config):
        raise Unsupported(f"it is quantized, as {names[0]} shows")
    if config.get("quantization_config"):
        raise Unsupported("it is quantized")
    if trust_remote_code and config.get("auto_map"):
        raise Unsupported("it brings its own code")
    # GPTQ's tools give every layer a bias, which is zero where the model has none.
    biases = {name for name in tensors if name.endswith(".bias")}
    names_in_use = (tensors.keys() - biases) | set(unread.needed(biases, tensors, config))
    try:
        spec = FAMILIES[family](config, names_in_use)
    except KeyError as key:
        raise Unsupported(f"its config.json has no {key}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Unsupported(f"its config.json has a value that makes no sense: {error}") from None
    for weight in spec.weights():
        if weight.name not in tensors or tensors[weight.name].shape != weight.shape:
            raise Unsupported(f"it has no tensor {weight.name} of shape {weight.shape}")
        if tensors[weight.name].dtype not in DTYPES:
            raise Unsupported(f"{weight.name} is stored as {tensors[weight.name].dtype}")
    if names := unread.needed(tensors.keys() - {weight.name for weight in spec.weights()}, tensors, config):
        raise Unsupported(f"they would leave {unread.describe(names)} unread")
    return spec

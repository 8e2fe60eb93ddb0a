"""Qwen2 and Qwen2.5: biases on queries, keys and values, and if asked a sliding window in the later layers."""

from collections.abc import Callable, Container

from engine.models.decoder import Config, decoder_spec
from engine.models.spec import ModelSpec

# What transformers assumes where config.json is silent.
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def read_spec(config: Config, stored: Container[str]) -> ModelSpec:
    config = DEFAULTS | config
    return decoder_spec(config, stored, biased=("query", "key", "value"), slides=sliding_rule(config))


def sliding_rule(config: Config) -> Callable[[int], bool] | None:
    return (lambda layer: layer >= config["max_window_layers"]) if config.get("use_sliding_window") else None

"""Mistral: no biases, and a sliding window in every layer."""

from collections.abc import Container

from engine.models.decoder import Config, decoder_spec
from engine.models.spec import ModelSpec

# What transformers assumes where config.json is silent.
DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


def read_spec(config: Config, stored: Container[str]) -> ModelSpec:
    return decoder_spec(DEFAULTS | config, stored, slides=lambda layer: True)

"""Llama, and the many models that are published under its type, such as SmolLM2."""

from collections.abc import Container

from engine.models.decoder import ATTENTION, MLP, Config, decoder_spec
from engine.models.spec import ModelSpec

# What transformers assumes where config.json is silent.
DEFAULTS = {"max_position_embeddings": 2048}


def read_spec(config: Config, stored: Container[str]) -> ModelSpec:
    biased = (ATTENTION if config.get("attention_bias") else ()) + (MLP if config.get("mlp_bias") else ())
    return decoder_spec(DEFAULTS | config, stored, biased=biased)

"""Qwen3: Qwen2's windows, a norm on each query and key head, and biases only if asked."""

from collections.abc import Container

from engine.models import qwen2
from engine.models.decoder import ATTENTION, Config, decoder_spec
from engine.models.spec import ModelSpec

# What transformers assumes where config.json is silent.
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def read_spec(config: Config, stored: Container[str]) -> ModelSpec:
    config = DEFAULTS | config
    biased = ATTENTION if config.get("attention_bias") else ()
    return decoder_spec(config, stored, biased=biased, slides=qwen2.sliding_rule(config), head_norms=True)

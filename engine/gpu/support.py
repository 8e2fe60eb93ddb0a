"""Which models the Triton kernels can run. This module does not import Triton, which may not be installed."""

import importlib.util

from engine.models.spec import ExpertsSpec, ModelSpec, Unsupported

SILU, GELU = "silu", "gelu_pytorch_tanh"


class FailedCheck(Exception):
    """The kernels do not work on this device, though torch may. The message is a clause, to fit into a longer one."""


def check_spec(spec: ModelSpec) -> None:
    """Raise `Unsupported` unless the kernels compute exactly what `spec` describes, and can be compiled here."""
    spec.require_activations(SILU, GELU)
    attentions = spec.attentions
    if len(attentions) < len(spec.layers):
        raise Unsupported("it has recurrent layers")
    if any(each.gated for each in attentions):
        raise Unsupported("its attention is gated")
    if any(2 * len(each.rope.frequencies) != each.head_size for each in attentions):
        raise Unsupported("its RoPE turns only part of each head")
    # A step's tiles are laid out once for all layers.
    if len({(each.heads, each.kv_heads, each.head_size) for each in attentions}) > 1:
        raise Unsupported("its shape of attention differs from layer to layer")
    experts = [each for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec) for each in layer.mlp.experts]
    if any(projection.bias for expert in experts for projection in expert.projections):
        raise Unsupported("its experts have biases")
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("the triton package is not installed")

"""Which models the Triton kernels can run. This is asked before Triton is imported, since it may be missing."""

import importlib.util

from engine.models.spec import ExpertsSpec, ModelSpec, Unsupported


class FailedCheck(Exception):
    """The kernels do not work on this device, though torch may. The message is a clause."""


def check_spec(spec: ModelSpec) -> None:
    """Raise `Unsupported` unless the kernels compute exactly what `spec` describes, and can be compiled here."""
    spec.require_activations("silu")
    if len(spec.attentions) < len(spec.layers):
        raise Unsupported("it has recurrent layers")
    if any(isinstance(layer.mlp, ExpertsSpec) for layer in spec.layers):
        raise Unsupported("it is a mixture of experts")
    if spec.norm_offset or spec.embedding_scale != 1:
        raise Unsupported("it scales its embeddings and norms")
    # The first layer stands for all in a step's tiles and rotations, and in the start-up checks.
    spec.require_alike_layers()
    if importlib.util.find_spec("triton") is None:
        raise Unsupported("the triton package is not installed")

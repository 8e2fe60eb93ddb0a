"""Which models the CPU kernels can run. This is asked before numba is imported, which a model left to torch spares."""

from engine.models.spec import ExpertsSpec, ModelSpec, Unsupported


def check_spec(spec: ModelSpec) -> None:
    """Raise `Unsupported` unless the kernels compute exactly what `spec` describes."""
    spec.require_activations("silu")
    if len(spec.attentions) < len(spec.layers):
        raise Unsupported("it has recurrent layers")
    if any(isinstance(layer.mlp, ExpertsSpec) for layer in spec.layers):
        raise Unsupported("it is a mixture of experts")
    if spec.norm_offset or spec.embedding_scale != 1:
        raise Unsupported("it scales its embeddings and norms")
    # A step has one `Sizes`, one table of rotations and one set of buffers for all its layers.
    spec.require_alike_layers()

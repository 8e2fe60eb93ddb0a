"""Which models the CPU kernels can run. This module avoids numba, so a model that torch will run never imports it."""

from engine.models.spec import DeltaSpec, ExpertsSpec, ModelSpec, Unsupported, require_alike


def check_spec(spec: ModelSpec) -> None:
    """Raise `Unsupported` unless the kernels compute exactly what `spec` describes."""
    spec.require_activations("silu", "gelu_pytorch_tanh")
    deltas = [layer.attention for layer in spec.layers if isinstance(layer.attention, DeltaSpec)]
    mixtures = [layer.mlp for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec)]
    if not (attentions := spec.attentions):
        raise Unsupported("it has no attention layer")
    if mixtures and spec.layers[0].output_norms:
        raise Unsupported("it has a norm after its experts")
    # A step has one `Sizes` and one set of buffers for all its layers.
    require_alike("shape of attention", ((a.heads, a.kv_heads, a.head_size, a.scale, a.gated) for a in attentions))
    require_alike("use of head norms", (bool(attention.head_norms) for attention in attentions))
    require_alike("RoPE's width", (len(attention.rope.frequencies) for attention in attentions))
    require_alike("activation", (layer.mlp.activation for layer in spec.layers))
    require_alike("use of output norms", (bool(layer.output_norms) for layer in spec.layers))
    require_alike("mixture of experts", ((len(m.experts), m.chosen, m.normalized) for m in mixtures))
    require_alike(
        "recurrent state",
        ((d.key_heads, d.value_heads, d.key_size, d.value_size, d.convolution.shape, d.tiled) for d in deltas),
    )

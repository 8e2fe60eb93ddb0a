"""Which models the CPU kernels can run. This is asked before numba is imported, which a model left to torch spares."""

from engine.models.spec import ModelSpec


def check_spec(spec: ModelSpec) -> None:
    """Raise `Unsupported` unless the kernels compute exactly what `spec` describes."""
    spec.require_activations("silu")
    # A step has one `Sizes`, one table of rotations and one set of buffers for all its layers.
    spec.require_alike_layers()

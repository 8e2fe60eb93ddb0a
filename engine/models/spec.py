"""What a model computes, layer by layer, and which tensor plays each role in it.

A family writes a `ModelSpec`, and a back end reads it. Each back end's `check_spec` refuses what its kernels would not
compute, so whoever adds a field or a kind of layer here must handle it or refuse it there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engine.backend import Floats


class Unsupported(Exception):
    """The kernels do not cover this model, though the torch back end may. The message is a clause: "its type is x"."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A tensor of the checkpoint, and the shape that the config calls for. To a back end the name is only a key."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Projection:
    """x @ weight.T + bias, so the weight is [outputs][inputs]. Each back end runs it as a `Linear`."""

    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    # The angle that each pair of a head turns by per position, and a factor on its length.
    frequencies: Floats
    scale: float

    def rotations(self, positions: Floats) -> Floats:
        """[position][cosines, sines][head size / 2]"""
        # The angle is rounded to float32 first, as it was in training.
        angles = (positions[:, None] * self.frequencies).astype(np.float64)
        return np.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=1) * self.scale, np.float32)


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    # How many tokens a token attends to, itself included.
    window: int
    rope: Rope
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    # An RMS norm of each query head and one of each key head, before RoPE. Empty if heads are not normed.
    head_norms: tuple[Weight, Weight] | tuple[()]


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x))"""

    inner: int
    # As transformers names it.
    activation: str
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """x += attention(attention_norm(x)), and then x += mlp(mlp_norm(x)). All norms are RMS norms."""

    attention_norm: Weight
    attention: AttentionSpec
    mlp_norm: Weight
    mlp: MlpSpec

    @property
    def projections(self) -> tuple[Projection, ...]:
        attention, mlp = self.attention, self.mlp
        return attention.query, attention.key, attention.value, attention.output, mlp.gate, mlp.up, mlp.down


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int
    # Of every norm.
    epsilon: float
    embedding: Weight
    layers: tuple[LayerSpec, ...]
    final_norm: Weight
    head: Projection

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding table, which a back end then holds only once."""
        return self.head.weight == self.embedding

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.embedding, self.head.weight, self.head.bias, self.final_norm))
        for layer in self.layers:
            yield from (layer.attention_norm, layer.mlp_norm, *layer.attention.head_norms)
            for projection in layer.projections:
                yield from filter(None, (projection.weight, projection.bias))

    def require_activations(self, *known: str) -> None:
        for layer in self.layers:
            if layer.mlp.activation not in known:
                raise Unsupported(f"its activation is {layer.mlp.activation}")

    def require_alike_layers(self) -> None:
        """Raise `Unsupported` if the layers differ in anything but their weights and windows."""
        attentions = [layer.attention for layer in self.layers]
        aspects: dict[str, set[object]] = {
            "shape of attention": {(each.heads, each.kv_heads, each.head_size) for each in attentions},
            "use of head norms": {bool(each.head_norms) for each in attentions},
            "RoPE": {(each.rope.frequencies.tobytes(), each.rope.scale) for each in attentions},
            "MLP width": {layer.mlp.inner for layer in self.layers},
        }
        for aspect, values in aspects.items():
            if len(values) > 1:
                raise Unsupported(f"its {aspect} differs from layer to layer")

"""The description of a model that the CPU and Triton kernels run: what each layer computes, and with which tensors.

A family builds a `ModelSpec`, and a back end reads it. If you add a field or a kind of layer here, each back end must
either compute it or refuse it in its `check_spec`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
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
    # The angle per position for each pair of a head's elements, and a factor on the result. Element i is paired with
    # element i + len(frequencies). Elements past the last pair are not rotated.
    frequencies: Floats
    scale: float

    def rotations(self, positions: Floats) -> Floats:
        """[position][cosines, sines][pair]"""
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
    # The factor on each product of a query and a key.
    scale: float
    # Whether `query` gives [head][query, gate]. Each head's result is then multiplied by the sigmoid of its gate.
    gated: bool = False

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.query, self.key, self.value, self.output

    @property
    def vectors(self) -> tuple[Weight, ...]:
        return self.head_norms


@dataclass(frozen=True, slots=True)
class DeltaSpec:
    """The gated delta rule, in place of attention. Each value head has a state S of [key size][value size].

    q, k, v = silu(convolution(qkv(x))), with each head of q and k scaled to a length of 1
    S *= exp(-rate * softplus(decay(x) + decay_bias))
    S += outer(k, sigmoid(strength(x)) * (v - k @ S))
    result = output(norm(q @ S / sqrt(key size)) * silu(gate(x)))
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    qkv: Projection
    gate: Projection
    strength: Projection
    decay: Projection
    output: Projection
    # For each output of `qkv`, its weights over the last few tokens, oldest first.
    convolution: Weight
    # For each value head: log(rate), or -rate if not `log_rate`.
    rate: Weight
    decay_bias: Weight
    # The norm of one head's output. `ModelSpec.norm_offset` does not apply to it.
    norm: Weight
    log_rate: bool = True
    # Whether value head h reads key head h % key_heads. Otherwise neighbouring value heads share a key head.
    tiled: bool = False

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.qkv, self.gate, self.strength, self.decay, self.output

    @property
    def vectors(self) -> tuple[Weight, ...]:
        return self.convolution, self.rate, self.decay_bias, self.norm


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """down(activation(gate(x)) * up(x))"""

    inner: int
    # As transformers names it.
    activation: str
    gate: Projection
    up: Projection
    down: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """The sum of the `chosen` likeliest experts under softmax(router(x)), each weighted by its probability."""

    router: Projection
    # All have one width and one activation.
    experts: tuple[MlpSpec, ...]
    chosen: int
    # Whether the chosen probabilities are scaled to add up to 1.
    normalized: bool

    @property
    def inner(self) -> int:
        return self.experts[0].inner

    @property
    def activation(self) -> str:
        return self.experts[0].activation

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.router, *(projection for expert in self.experts for projection in expert.projections)


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """x += attention(attention_norm(x)), and then x += mlp(mlp_norm(x)). All norms are RMS norms."""

    attention_norm: Weight
    attention: AttentionSpec | DeltaSpec
    mlp_norm: Weight
    mlp: MlpSpec | ExpertsSpec
    # Norms of what attention and the MLP give, before that is added to x. Empty if there are none.
    output_norms: tuple[Weight, Weight] | tuple[()] = ()

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.attention.projections + self.mlp.projections


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocabulary: int
    hidden: int
    context: int
    # The epsilon of every norm.
    epsilon: float
    embedding: Weight
    layers: tuple[LayerSpec, ...]
    final_norm: Weight
    head: Projection
    # A factor on each embedding as it is looked up.
    embedding_scale: float = 1.0
    # Added to every norm's weights. Some families store them as differences from 1.
    norm_offset: float = 0.0

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.attention for layer in self.layers if isinstance(layer.attention, AttentionSpec)]

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding table, which a back end then holds only once."""
        return self.head.weight == self.embedding

    def weights(self) -> Iterator[Weight]:
        yield from filter(None, (self.embedding, self.head.weight, self.head.bias, self.final_norm))
        for layer in self.layers:
            yield from (layer.attention_norm, layer.mlp_norm, *layer.output_norms, *layer.attention.vectors)
            for projection in layer.projections:
                yield from filter(None, (projection.weight, projection.bias))

    def require_activations(self, *known: str) -> None:
        for layer in self.layers:
            if layer.mlp.activation not in known:
                raise Unsupported(f"its activation is {layer.mlp.activation}")


def require_alike(aspect: str, of_each_layer: Iterable[Hashable]) -> None:
    """Raise `Unsupported` unless all layers have the same value. `aspect` names it in the message."""
    if len(set(of_each_layer)) > 1:
        raise Unsupported(f"its {aspect} differs from layer to layer")

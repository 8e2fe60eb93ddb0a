"""Shards a `ModelSpec` and its tensors for the Triton back end."""

from __future__ import annotations

from dataclasses import replace

from engine.models.shares import Share, scaled
from engine.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    Projection,
    Unsupported,
    Weight,
)
from engine.weights.slices import cut
from engine.weights.stored import Tensors


def split_spec(spec: ModelSpec, tensors: Tensors, share: Share) -> tuple[ModelSpec, Tensors]:
    """This rank's spec and tensors. Raises `CannotServe` if the number of ranks does not divide the model."""
    cutter = _Cutter(tensors, share)
    return replace(spec, layers=tuple(map(cutter.layer, spec.layers))), cutter.tensors


class _Cutter:
    def __init__(self, tensors: Tensors, share: Share) -> None:
        self._whole, self._share, self.tensors = tensors, share, dict(tensors)

    def layer(self, layer: LayerSpec) -> LayerSpec:
        if not isinstance(layer.attention, AttentionSpec):
            raise Unsupported("it has recurrent layers")
        attention, mlp = self._attention(layer.attention), layer.mlp
        if isinstance(mlp, ExpertsSpec):
            return replace(layer, attention=attention, mlp=replace(mlp, experts=tuple(map(self._mlp, mlp.experts))))
        return replace(layer, attention=attention, mlp=self._mlp(mlp))

    def _attention(self, spec: AttentionSpec) -> AttentionSpec:
        heads, kv_heads = self._share.of(spec.heads, "attention heads"), self._share.of_kv_heads(spec.kv_heads)
        return replace(
            spec,
            heads=len(heads),
            kv_heads=len(kv_heads),
            query=self._by_outputs(spec.query, scaled(heads, spec.head_size * (2 if spec.gated else 1))),
            key=self._by_outputs(spec.key, scaled(kv_heads, spec.head_size)),
            value=self._by_outputs(spec.value, scaled(kv_heads, spec.head_size)),
            output=self._by_inputs(spec.output, scaled(heads, spec.head_size)),
        )

    def _mlp(self, spec: MlpSpec) -> MlpSpec:
        inner = self._share.of(spec.inner, "MLP columns")
        gate, up = self._by_outputs(spec.gate, inner), self._by_outputs(spec.up, inner)
        return replace(spec, inner=len(inner), gate=gate, up=up, down=self._by_inputs(spec.down, inner))

    def _by_outputs(self, whole: Projection, span: range) -> Projection:
        return Projection(self._cut(whole.weight, 0, span), whole.bias and self._cut(whole.bias, 0, span))

    def _by_inputs(self, whole: Projection, span: range) -> Projection:
        # Only rank 0 keeps the bias, so that the all-reduce adds it once.
        return Projection(self._cut(whole.weight, 1, span), None if self._share.rank else whole.bias)

    def _cut(self, weight: Weight, axis: int, span: range) -> Weight:
        part = self.tensors[weight.name] = cut(self._whole[weight.name], axis, [span])
        return Weight(weight.name, part.shape)

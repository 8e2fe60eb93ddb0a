"""Loads weights onto the device, in 16 bits or in FP8, and predicts how much memory they will take.

A *stack* is several projections with the same input size, fused into one matrix. It stays in 8 bits only if all of them
are FP8.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from engine.gpu import fp8
from engine.gpu.matrix import Matrix
from engine.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, Projection, Rope, Weight
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import Tensors

Stack = tuple[Projection, ...]
# Gives a weight on any device and in any type.
Read = Callable[[Weight], Tensor]


def attention_stacks(spec: AttentionSpec) -> tuple[Stack, Stack]:
    return (spec.query, spec.key, spec.value), (spec.output,)


def mlp_stacks(spec: MlpSpec | ExpertsSpec) -> tuple[Stack, Stack]:
    parts = spec.experts if isinstance(spec, ExpertsSpec) else (spec,)
    return tuple(each for part in parts for each in (part.gate, part.up)), tuple(part.down for part in parts)


def dense_stacks(layer: LayerSpec) -> tuple[Stack, ...]:
    """The layer's stacks, apart from the router and the experts."""
    assert isinstance(layer.attention, AttentionSpec)
    return attention_stacks(layer.attention) + (mlp_stacks(layer.mlp) if isinstance(layer.mlp, MlpSpec) else ())


def rope_key(rope: Rope) -> Hashable:
    """Layers for which this is equal share a table of rotations."""
    return rope.frequencies.tobytes(), rope.scale


@dataclass(frozen=True, slots=True)
class Fp8Weights:
    """The weights that stay in 8 bits."""

    tensors: Mapping[Weight, Fp8Tensor] = field(default_factory=dict)
    # The elements in the largest dense FP8 stack. A step with many rows dequantizes each into a buffer of that size.
    scratch: int = 0
    # The bytes of these weights and their scales.
    nbytes: int = 0


ALL_WIDENED = Fp8Weights()


def find_fp8(spec: ModelSpec, tensors: Tensors) -> Fp8Weights:
    found = {weight: source for weight in spec.weights() if isinstance(source := tensors[weight.name], Fp8Tensor)}
    kept: dict[Weight, Fp8Tensor] = {}
    scratch = nbytes = 0
    for layer in spec.layers:
        dense = dense_stacks(layer)
        for stack in dense + (mlp_stacks(layer.mlp) if isinstance(layer.mlp, ExpertsSpec) else ()):
            if all(projection.weight in found for projection in stack):
                parts = {projection.weight: found[projection.weight] for projection in stack}
                kept |= parts
                nbytes += fp8.held_bytes(list(parts.values()))
                if stack in dense:
                    scratch = max(scratch, sum(part.count for part in parts.values()))
    return Fp8Weights(kept, scratch, nbytes)


def device_bytes(spec: ModelSpec, dtype: torch.dtype, narrow: Fp8Weights) -> int:
    """The bytes that a `DeviceModel` takes, without its KV cache."""
    projections = [spec.head, *(projection for layer in spec.layers for projection in layer.projections)]
    wide = {spec.embedding, *(projection.weight for projection in projections)} - narrow.tensors.keys()
    biases = {projection.bias for projection in projections if projection.bias}
    norms = {weight for weight in spec.weights() if len(weight.shape) == 1} - biases
    rotations = {rope_key(each.rope): spec.context * each.head_size for each in spec.attentions}
    in_dtype = narrow.scratch + sum(math.prod(weight.shape) for weight in wide | biases)
    in_float32 = sum(rotations.values()) + sum(weight.shape[0] for weight in norms)
    return narrow.nbytes + dtype.itemsize * in_dtype + 4 * in_float32


class Loader:
    """Puts weights on the device. The tensors that it returns hold no reference to the loader or to `read`."""

    def __init__(self, read: Read, device: str, dtype: torch.dtype, narrow: Fp8Weights = ALL_WIDENED) -> None:
        self.device, self.dtype, self._read, self._narrow = device, dtype, read, narrow

    @cached_property
    def scratch(self) -> Tensor:
        return torch.empty(self._narrow.scratch, dtype=self.dtype, device=self.device)

    def kind_of(self, stack: Stack) -> Hashable:
        """Equal for FP8 stacks that run the same kernels, and None for a stack that is not in 8 bits."""
        if not (parts := self._fp8_parts(stack)):
            return None
        return tuple(part.shape for part in parts), fp8.common_tile(parts), any(each.bias for each in stack)

    def norm(self, weight: Weight, offset: float) -> Tensor:
        """A norm's weight plus `offset`, in float32, because a 16-bit addition would round away a small weight."""
        return self._read(weight).to(self.device, torch.float32) + offset

    def matrix(self, stack: Stack) -> Matrix:
        if parts := self._fp8_parts(stack):
            return fp8.stack(parts, self.device)
        if len(stack) == 1:
            return Matrix(self.tensor(stack[0].weight))
        heights = [projection.weight.shape[0] for projection in stack]
        values = torch.empty(sum(heights), stack[0].weight.shape[1], dtype=self.dtype, device=self.device)
        for projection, rows in zip(stack, values.split(heights), strict=True):
            rows.copy_(self._read(projection.weight))
        return Matrix(values)

    def bias(self, stack: Stack) -> Tensor | None:
        if not any(projection.bias for projection in stack):
            return None
        zeros = [torch.zeros(each.weight.shape[0], dtype=self.dtype, device=self.device) for each in stack]
        return torch.cat([self.tensor(p.bias) if p.bias else zero for p, zero in zip(stack, zeros, strict=True)])

    def tensor(self, weight: Weight) -> Tensor:
        return self._read(weight).to(self.device, self.dtype)

    def _fp8_parts(self, stack: Stack) -> list[Fp8Tensor]:
        tensors = self._narrow.tensors
        return [tensors[projection.weight] for projection in stack] if stack[0].weight in tensors else []

"""Splits the tensors that llama.cpp's converter fuses. Each part is a run of rows, so only its offset is needed."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.models.gguf.names import NAMES
from engine.models.spec import AttentionSpec, DeltaSpec, ExpertsSpec, ModelSpec, Unsupported, Weight
from engine.weights.stored import StoredTensor


class Joined(NamedTuple):
    whole: Weight
    # In the order of their rows.
    parts: Sequence[Weight]


def cut_up(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """`tensors`, with each joined one replaced by its parts, in the spec's names and shapes. Raises `Unsupported`."""
    result = dict(tensors)
    for whole, parts in joined_in(spec, tensors):
        stored = result.pop(whole.name, None)
        if stored is None or stored.shape != whole.shape:
            raise Unsupported(f"it has no tensor {whole.name} of shape {whole.shape}")
        offset, count = stored.offset, stored.count
        for part in parts:
            if part.name in result:
                raise Unsupported(f"it has both {whole.name} and {part.name}")
            size = stored.size * math.prod(part.shape) // count
            result[part.name] = StoredTensor(stored.file, stored.dtype, part.shape, offset, size)
            offset += size
    return result


def joined_in(spec: ModelSpec, stored: Container[str]) -> Iterator[Joined]:
    """Each fused tensor and its parts. Where fusing is optional, the names in `stored` show whether it was done."""
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.attention, DeltaSpec):
            # The converter drops the convolution's middle dimension, which is 1.
            weight = layer.attention.convolution
            yield Joined(replace(weight, shape=tuple(size for size in weight.shape if size > 1)), [weight])
        else:
            yield from (each for each in _attention(index, layer.attention) if each.whole.name in stored)
        if isinstance(layer.mlp, ExpertsSpec):
            yield from _experts(index, layer.mlp, NAMES.weight(index, "gates_and_ups").name in stored)


def _attention(index: int, attention: AttentionSpec) -> Iterator[Joined]:
    """The converter can optionally fuse a layer's query, key and value matrices."""
    three, module = (attention.query, attention.key, attention.value), NAMES.module(index, "query_key_value")
    weights = [projection.weight for projection in three]
    rows = sum(weight.shape[0] for weight in weights)
    yield Joined(Weight(f"{module}.weight", (rows, weights[0].shape[1])), weights)
    if biases := [projection.bias for projection in three if projection.bias]:
        yield Joined(Weight(f"{module}.bias", (rows,)), biases)


def _experts(index: int, mlp: ExpertsSpec, fused: bool) -> Iterator[Joined]:
    """[expert][outputs][inputs]. If `fused`, each expert's gate and up are one below the other."""
    experts, (inner, hidden) = mlp.experts, mlp.experts[0].gate.weight.shape
    yield Joined(NAMES.weight(index, "downs", len(experts), hidden, inner), [each.down.weight for each in experts])
    if fused:
        parts = [projection.weight for each in experts for projection in (each.gate, each.up)]
        yield Joined(NAMES.weight(index, "gates_and_ups", len(experts), 2 * inner, hidden), parts)
    else:
        yield Joined(NAMES.weight(index, "gates", len(experts), inner, hidden), [each.gate.weight for each in experts])
        yield Joined(NAMES.weight(index, "ups", len(experts), inner, hidden), [each.up.weight for each in experts])

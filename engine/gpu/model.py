"""The weights on the device, and a pass through them. Nothing here waits for the device, so a graph can record it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine.backend import BLOCK
from engine.gpu.attention import attend
from engine.gpu.batch import StepTensors
from engine.gpu.fused import add_and_norm, gate, rotate_and_cache
from engine.gpu.linear import Linear, Load
from engine.models.spec import LayerSpec, ModelSpec, Rope, Weight
from engine.ranks import ALONE, Ranks
from engine.weights.stored import Tensors


class _Layer:
    def __init__(self, spec: LayerSpec, load: Load) -> None:
        attention, mlp = spec.attention, spec.mlp
        self.attention = attention
        self.attention_norm, self.mlp_norm = load(spec.attention_norm), load(spec.mlp_norm)
        self.head_norms = torch.stack([*map(load, attention.head_norms)]) if attention.head_norms else None
        self.qkv = Linear(load, attention.query, attention.key, attention.value)
        self.output = Linear(load, attention.output)
        self.gate_and_up = Linear(load, mlp.gate, mlp.up)
        self.down = Linear(load, mlp.down)


class DeviceModel:
    def __init__(
        self, spec: ModelSpec, read: Callable[[Weight], Tensor], device: str, dtype: torch.dtype, ranks: Ranks = ALONE
    ) -> None:
        """`spec` has passed `check_spec`. `read` gives a weight on any device and in any type, and is not kept."""
        self.spec, self.device, self.dtype, self.ranks = spec, device, dtype, ranks
        self._embedding = read(spec.embedding).to(device, dtype)

        def load(weight: Weight) -> Tensor:
            return self._embedding if weight == spec.embedding else read(weight).to(device, dtype)

        self._head, self._final_norm = Linear(load, spec.head), load(spec.final_norm)
        self._layers = [_Layer(layer, load) for layer in spec.layers]
        self._rotations = make_rotations(spec.layers[0].attention.rope, spec.context).to(device)
        self._caches: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        shapes = [(2, blocks, layer.attention.kv_heads, BLOCK, layer.attention.head_size) for layer in self._layers]
        self._caches = [self._embedding.new_empty(shape) for shape in shapes]

    def run(self, batch: StepTensors, out: Tensor | None = None) -> Tensor:
        """Cache the batch's keys and values. Returns the logits of its wanted rows, in `out` if that is given."""
        epsilon = self.spec.epsilon
        update = self._embedding.index_select(0, batch.tokens)
        residual = torch.zeros_like(update)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            qkv = layer.qkv(add_and_norm(residual, update, layer.attention_norm, epsilon))
            rotate_and_cache(layer.attention, qkv, cache, batch, self._rotations, layer.head_norms, epsilon)
            update = self.ranks.sum(layer.output(attend(layer.attention, qkv, cache, batch)))
            inner = gate(layer.gate_and_up(add_and_norm(residual, update, layer.mlp_norm, epsilon)))
            update = self.ranks.sum(layer.down(inner))
        normed = add_and_norm(residual, update, self._final_norm, epsilon)
        return self._head(normed.index_select(0, batch.wanted), out)


def read_stored(tensors: Tensors, weight: Weight) -> Tensor:
    stored = tensors[weight.name]
    tensor = torch.from_numpy(stored.floats() if stored.in_blocks else stored.read())
    return tensor.view(torch.bfloat16) if stored.dtype == "BF16" else tensor


def make_rotations(rope: Rope, positions: int) -> Tensor:
    return torch.from_numpy(rope.rotations(np.arange(positions, dtype=np.float32)))

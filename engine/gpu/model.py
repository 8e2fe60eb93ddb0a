"""The weights on the device, and a pass through them. Nothing here waits for the device, so a graph can record it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from engine.architecture import EMBEDDING, FINAL_NORM, Architecture
from engine.backend import BLOCK
from engine.gpu.attention import attend
from engine.gpu.batch import Batch
from engine.gpu.fused import add_and_norm, gate, rotate_and_cache
from engine.weights import Stored

# The checkpoint's tensor of that name, if it has one.
Read = Callable[[str], Tensor | None]
Matrix = tuple[Tensor, Tensor | None]


@dataclass(frozen=True, slots=True)
class _Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norms: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    gate_and_up: Matrix
    down: Matrix


class Model:
    def __init__(self, architecture: Architecture, read: Read, device: str, dtype: torch.dtype) -> None:
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self._read = read
        self._embedding = self._tensor(EMBEDDING)
        self._head = self._embedding if architecture.head == EMBEDDING else self._tensor(architecture.head)
        self._final_norm = self._tensor(FINAL_NORM)
        self._layers = [self._layer(f"model.layers.{index}") for index in range(len(architecture.windows))]
        self._rotations = make_rotations(architecture, architecture.context).to(device)
        self._caches: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        shape = (2, blocks, self.architecture.kv_heads, BLOCK, self.architecture.head_size)
        self._caches = [self._embedding.new_empty(shape) for _ in self._layers]

    def run(self, batch: Batch, out: Tensor | None = None) -> Tensor:
        """Cache the batch's keys and values. Returns the logits of its wanted rows, in `out` if that is given."""
        model = self.architecture
        update = self._embedding.index_select(0, batch.tokens)
        residual = torch.zeros_like(update)
        for layer, cache, window in zip(self._layers, self._caches, model.windows, strict=True):
            qkv = linear(add_and_norm(residual, update, layer.attention_norm, model.epsilon), *layer.qkv)
            rotate_and_cache(model, qkv, cache, batch, self._rotations, layer.head_norms)
            update = linear(attend(model, qkv, cache, batch, window), *layer.output)
            joined = linear(add_and_norm(residual, update, layer.mlp_norm, model.epsilon), *layer.gate_and_up)
            update = linear(gate(joined), *layer.down)
        normed = add_and_norm(residual, update, self._final_norm, model.epsilon)
        return torch.mm(normed.index_select(0, batch.wanted), self._head.T, out=out)

    def _layer(self, prefix: str) -> _Layer:
        head_norms = None
        if self.architecture.head_norms:
            head_norms = torch.stack([self._tensor(f"{prefix}.self_attn.{name}_norm.weight") for name in "qk"])
        return _Layer(
            attention_norm=self._tensor(f"{prefix}.input_layernorm.weight"),
            qkv=self._joined(*(f"{prefix}.self_attn.{name}_proj" for name in "qkv")),
            head_norms=head_norms,
            output=self._joined(f"{prefix}.self_attn.o_proj"),
            mlp_norm=self._tensor(f"{prefix}.post_attention_layernorm.weight"),
            gate_and_up=self._joined(f"{prefix}.mlp.gate_proj", f"{prefix}.mlp.up_proj"),
            down=self._joined(f"{prefix}.mlp.down_proj"),
        )

    def _joined(self, *names: str) -> Matrix:
        """Matrices that take the same input, as one."""
        weights = [self._tensor(f"{name}.weight") for name in names]
        biases = [self._read(f"{name}.bias") for name in names]
        if all(bias is None for bias in biases):
            return torch.cat(weights), None
        filled = [w.new_zeros(len(w)) if b is None else b.to(w) for w, b in zip(weights, biases, strict=True)]
        return torch.cat(weights), torch.cat(filled)

    def _tensor(self, name: str) -> Tensor:
        if (tensor := self._read(name)) is None:
            raise KeyError(name)
        return tensor.to(self.device, self.dtype)


def read_stored(tensors: dict[str, Stored], name: str) -> Tensor | None:
    if name not in tensors:
        return None
    tensor = torch.from_numpy(tensors[name].read())
    return tensor.view(torch.bfloat16) if tensors[name].dtype == "BF16" else tensor


def make_rotations(model: Architecture, positions: int) -> Tensor:
    """[position][cosine, sine][head size / 2]."""
    # The angle is rounded to float32 first, as it was in training.
    angles = (np.arange(positions, dtype=np.float32)[:, None] * model.frequencies).astype(np.float64)
    return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], axis=1) * model.rotation_scale).float()

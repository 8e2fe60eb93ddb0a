"""The Triton back end's model and forward pass. Nothing here waits for the device, so a CUDA graph can capture it."""

from __future__ import annotations

import torch
from torch import Tensor

from engine.backend import BLOCK
from engine.gpu.attention import attend
from engine.gpu.batch import StepTensors
from engine.gpu.experts import mix, route
from engine.gpu.fused import add_and_norm, gate, rotate_and_cache
from engine.gpu.linear import Linear
from engine.gpu.loader import ALL_WIDENED, Fp8Weights, Loader, Read, attention_stacks, mlp_stacks, rope_key
from engine.gpu.reading import make_rotations
from engine.models.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec
from engine.ranks import ALONE, Ranks


class _Mlp:
    def __init__(self, spec: MlpSpec, loader: Loader) -> None:
        self._activation = spec.activation
        self._gate_and_up, self._down = (Linear(loader, *stack) for stack in mlp_stacks(spec))

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(gate(self._gate_and_up(x), self._activation))


class _Experts:
    def __init__(self, spec: ExpertsSpec, loader: Loader) -> None:
        self._spec, self._router = spec, Linear(loader, spec.router)
        self._gate_and_up, self._down = map(loader.matrix, mlp_stacks(spec))

    def __call__(self, x: Tensor) -> Tensor:
        return mix(self._spec, x, *route(self._spec, self._router(x)), self._gate_and_up, self._down)


class _Layer:
    def __init__(
        self, spec: LayerSpec, attention: AttentionSpec, rotations: Tensor, loader: Loader, offset: float
    ) -> None:
        self.attention, self.rotations = attention, rotations
        self.attention_norm, self.mlp_norm = (loader.norm(n, offset) for n in (spec.attention_norm, spec.mlp_norm))
        self.output_norms = [loader.norm(norm, offset) for norm in spec.output_norms]
        head_norms = [loader.norm(norm, offset) for norm in attention.head_norms]
        self.head_norms = torch.stack(head_norms) if head_norms else None
        self.qkv, self.output = (Linear(loader, *stack) for stack in attention_stacks(attention))
        self.mlp = _Experts(spec.mlp, loader) if isinstance(spec.mlp, ExpertsSpec) else _Mlp(spec.mlp, loader)


class DeviceModel:
    def __init__(
        self,
        spec: ModelSpec,
        read: Read,
        device: str,
        dtype: torch.dtype,
        ranks: Ranks = ALONE,
        narrow: Fp8Weights = ALL_WIDENED,
    ) -> None:
        """Load the weights. `spec` must have passed `check_spec`. `read` gives each weight that is not in `narrow`."""
        self.spec, self.device, self.dtype, self.ranks = spec, device, dtype, ranks
        loader = Loader(read, device, dtype, narrow)
        self._head, self._final_norm = Linear(loader, spec.head), loader.norm(spec.final_norm, spec.norm_offset)
        self._embedding = self._head.matrix.values if spec.tied else loader.tensor(spec.embedding)
        ropes = {rope_key(each.rope): each.rope for each in spec.attentions}
        rotations = {key: make_rotations(rope, spec.context, device) for key, rope in ropes.items()}
        self._layers = [
            _Layer(layer, attention, rotations[rope_key(attention.rope)], loader, spec.norm_offset)
            for layer, attention in zip(spec.layers, spec.attentions, strict=True)
        ]
        self._caches: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        shapes = [(2, blocks, layer.attention.kv_heads, BLOCK, layer.attention.head_size) for layer in self._layers]
        self._caches = [self._embedding.new_empty(shape) for shape in shapes]

    def run(self, batch: StepTensors, out: Tensor | None = None) -> Tensor:
        """Cache the batch's keys and values. Returns the logits of its wanted rows, in `out` if that is given."""
        epsilon = self.spec.epsilon
        update, update_norm = self._embedding.index_select(0, batch.tokens), None
        if self.spec.embedding_scale != 1:
            update *= self.spec.embedding_scale
        residual = torch.zeros_like(update)
        for layer, cache in zip(self._layers, self._caches, strict=True):
            qkv = layer.qkv(add_and_norm(residual, update, update_norm, layer.attention_norm, epsilon))
            rotate_and_cache(layer.attention, qkv, cache, batch, layer.rotations, layer.head_norms, epsilon)
            update = self.ranks.sum(layer.output(attend(layer.attention, qkv, cache, batch)))
            # The MLP's result is normed and added at the start of the next layer.
            attended_norm, update_norm = layer.output_norms or (None, None)
            update = self.ranks.sum(layer.mlp(add_and_norm(residual, update, attended_norm, layer.mlp_norm, epsilon)))
        normed = add_and_norm(residual, update, update_norm, self._final_norm, epsilon)
        return self._head(normed.index_select(0, batch.wanted), out)

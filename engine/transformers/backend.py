"""Any causal LM of transformers that takes a custom attention function, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from engine import machine
from engine.backend import (
    CPU_CAPABILITIES,
    CPU_SIZING,
    GPU_CAPABILITIES,
    GPU_SIZING,
    CannotServe,
    Chunk,
    Floats,
    blocks_for,
)
from engine.transformers.attention import Cache, Paged, paged_attention
from engine.transformers.loading import one_line

ATTENTION = "stopline_paged"
PROBE_TOKENS = 24


class TorchBackend:
    name = "torch"
    compiles_on_first_step = False
    state_bytes = 0

    def __init__(self, model: Any, device: str) -> None:
        """`model` comes from `load_model`."""
        self._model, self.device = model, device
        self.capabilities = CPU_CAPABILITIES if device == "cpu" else GPU_CAPABILITIES
        self.sizing = CPU_SIZING if device == "cpu" else GPU_SIZING
        config = self._model.config.get_text_config()
        self.context = _context(config)
        self._windows = _windows(config)
        try:
            self._check_against_own_attention()
        except Exception as error:
            raise CannotServe(f"{type(self._model).__name__} cannot be served: {one_line(error)}") from error

    def free_memory(self) -> int:
        return free_on(self.device)

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._cache = Cache(blocks, self._windows)

    @torch.inference_mode()
    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            wanted += range(len(tokens) - chunk.wanted, len(tokens))
        rows = torch.tensor(wanted, dtype=torch.long, device=self.device)
        logits = self._model(
            input_ids=torch.tensor([tokens], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            use_cache=False,
            logits_to_keep=rows,
            paged=Paged(chunks, self._cache, self.device),
        ).logits[0]
        result: Floats = (logits if len(logits) == len(rows) else logits[rows]).float().cpu().numpy()
        return result

    @torch.inference_mode()
    def _check_against_own_attention(self) -> None:
        """A model with state or positions outside attention gives other logits when it is chunked and batched."""
        count = min(PROBE_TOKENS, self.context)
        tokens = [(7 * index + 3) % self._model.get_input_embeddings().num_embeddings for index in range(count)]
        want = (
            self._model(input_ids=torch.tensor([tokens], device=self.device), use_cache=False).logits[0].float().cpu()
        )
        transformers.AttentionInterface.register(ATTENTION, paged_attention)
        self._model.set_attn_implementation(ATTENTION)
        each = blocks_for(count)
        self.allocate(2 * each)
        own, other, half = range(each), range(each, 2 * each), count // 2
        self.forward([Chunk(tokens[:half], 0, own, 0)])
        got = torch.from_numpy(
            self.forward([Chunk(tokens[::-1], 0, other, 0), Chunk(tokens[half:], half, own, count - half)])
        )
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        # Logits that are not finite in either are a matter for each request, not for start-up.
        error = (got - want[half:]).nan_to_num(0, 0, 0).norm()
        if not self._cache.layers or error > tolerance * want[half:].nan_to_num(0, 0, 0).norm():
            raise CannotServe("with a paged cache its logits differ from its own")
        self.vocabulary_size = want.shape[1]
        self.cache_bytes_per_token = self._cache.bytes_per_token()


def free_on(device: str) -> int:
    # A GPU keeps a tenth back for activations.
    return machine.free_memory() if device == "cpu" else int(torch.cuda.mem_get_info(device)[0] * 0.9)


def _context(config: Any) -> int:
    context = getattr(config, "max_position_embeddings", None)
    if not context:
        raise CannotServe("config.json does not give the model's context: add max_position_embeddings to it")
    rope = getattr(config, "rope_parameters", None) or {}
    # Past these lengths a token's result would depend on what it is batched with, or on a mask that is not built.
    limits = [context, getattr(config, "attention_chunk_size", None)]
    if rope.get("rope_type") == "longrope":
        limits.append(rope["original_max_position_embeddings"])
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(config.floor_scale - 1)
    if config.model_type == "moshi":
        # Its own cache keeps to the window but its mask does not, so past that it has no one right answer.
        limits.append(config.sliding_window)
    return int(min(filter(None, limits)))


def _windows(config: Any) -> list[int | None]:
    """Some models give their sliding window only to the mask, which paged attention does without."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        slides = hasattr(type(config), "sliding_window") and getattr(config, "use_sliding_window", True)
        return [window if slides else None] * config.num_hidden_layers
    if unknown := set(kinds) - {"full_attention", "sliding_attention", "chunked_attention"}:
        raise CannotServe(f"the model has {min(unknown)} layers, whose state a paged KV cache cannot hold")
    return [window if kind == "sliding_attention" else None for kind in kinds]

"""`Backend` for any transformers causal LM that takes a custom attention function or is a gated-delta hybrid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    one_line,
)
from engine.transformers.attention import Cache, Paged, paged_attention
from engine.transformers.indices import on_device
from engine.transformers.recurrent import Recurrent, Slots, wrap_delta_layers

ATTENTION = "stopline_paged"
PROBE_TOKENS = 24
# Not cuDNN, which torch prefers on an H100: it builds a plan for each new shape, and the keys grow at every step.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TorchBackend:
    name = "torch"
    compiles_on_first_step = False

    def __init__(self, model: Any, device: str) -> None:
        """`model` comes from `load_model`. Raises `CannotServe` unless it gives its own logits with paged attention."""
        self._model, self.device = model, device
        # transformers marks every hybrid as incompatible because of its delta layers, so hybrids skip this test and
        # rely on the comparison of logits below.
        self._hybrid = wrap_delta_layers(model)
        if not (self._hybrid or model.is_backend_compatible()):
            raise CannotServe(f"{type(model).__name__} cannot be served: it does not take a custom attention function")
        self.capabilities = CPU_CAPABILITIES if device == "cpu" else GPU_CAPABILITIES
        self.sizing = CPU_SIZING if device == "cpu" else GPU_SIZING
        config = self._model.config.get_text_config()
        if getattr(config, "output_router_logits", False):
            # A fine-tune's config often leaves this on, and each step would then compute a loss for training.
            config.output_router_logits = False
        self.context = _context(config)
        self._windows = _windows(config, self._hybrid)
        try:
            self._check_against_own_logits()
        except Exception as error:
            raise CannotServe(f"{type(self._model).__name__} cannot be served: {one_line(error)}") from error

    def free_memory(self) -> int:
        return free_on(self.device)

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._cache, self._slots = Cache(blocks, self._windows), Slots(states)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        result: Floats = self.logits(chunks).float().cpu().numpy()
        return result

    def logits(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        """As `forward`, but asynchronous: the logits stay on the device, in the model's type."""
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            wanted += range(len(tokens) - chunk.wanted, len(tokens))
        with self._running():
            input_ids, position_ids, rows = on_device([[tokens], [positions], wanted], self.device)
            logits: torch.Tensor = self._model(
                input_ids=input_ids,
                position_ids=position_ids,
                use_cache=False,
                logits_to_keep=rows,
                paged=Paged(chunks, self._cache, self.device),
                **({"recurrent": Recurrent(chunks, self._slots)} if self._hybrid else {}),
            ).logits[0]
            return logits if len(logits) == len(rows) else logits[rows]

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Triton launches on the thread's current device, whichever one holds the tensors.
        current = torch.cuda.device(self.device) if self.device.startswith("cuda") else nullcontext()
        with torch.inference_mode(), sdpa_kernel(ATTENTION_KERNELS), current:
            yield

    def _check_against_own_logits(self) -> None:
        """Check that chunked, batched and paged runs match the model's own logits, and measure the cache's sizes.

        A model fails if it keeps state, or numbers positions, in a way that the paged cache does not cover.
        """
        count = min(PROBE_TOKENS, self.context)
        tokens = [(7 * index + 3) % self._model.get_input_embeddings().num_embeddings for index in range(count)]
        with self._running():
            own = self._model(input_ids=torch.tensor([tokens], device=self.device), use_cache=False).logits[0]
        want = own.float().cpu()
        transformers.AttentionInterface.register(ATTENTION, paged_attention)
        self._model.set_attn_implementation(ATTENTION)
        self.allocate(2 * blocks_for(count), states=3)
        got = []
        positions: list[int] = []
        for chunks in _probe_steps(tokens, self._hybrid):
            got.append(torch.from_numpy(self.forward(chunks)))
            end = chunks[-1].start + len(chunks[-1].tokens)
            positions += range(end - chunks[-1].wanted, end)
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.1
        # Non-finite logits that the model gives by itself will fail the requests that meet them, and need not fail
        # here.
        error = (torch.cat(got) - want[positions]).nan_to_num(0, 0, 0).norm()
        spoiled = want.isfinite().all() and not torch.cat(got).isfinite().all()
        if not self._cache.layers or spoiled or error > tolerance * want[positions].nan_to_num(0, 0, 0).norm():
            raise CannotServe("with a paged cache its logits differ from its own")
        # Count the wrapped layers too, since in 16 bits the tolerance could hide one that leaks state between chunks.
        kinds = getattr(self._model.config.get_text_config(), "layer_types", None) or []
        if not len(self._slots.inputs) == len(self._slots.states) == kinds.count("linear_attention"):
            raise CannotServe("its delta layers cannot be given a state for each request")
        self.vocabulary_size, self.logits_dtype = own.shape[1], own.dtype
        self.cache_bytes_per_token, self.state_bytes = self._cache.bytes_per_token(), self._slots.bytes_per_slot()


def _probe_steps(tokens: list[int], hybrid: bool) -> Iterator[list[Chunk]]:
    """The steps of that check. In each, the last chunk is part of `tokens`, and any other is an unrelated sequence."""
    count, each = len(tokens), blocks_for(len(tokens))
    own, other, half, early = range(each), range(each, 2 * each), count // 2, max(1, count // 4)
    yield [Chunk(tokens[:half], 0, own, 0, saves=[(early, 1), (half, 0)])]
    yield [Chunk(tokens[::-1], 0, other, 0, saves=[(count, 2)]), Chunk(tokens[half:], half, own, count - half, 0)]
    if hybrid:
        # From a state that was saved within a chunk: single tokens, beside another sequence's.
        for at in range(early, min(early + 2, count)):
            yield [Chunk(tokens[:1], at, other, 0, 2, [(1, 2)]), Chunk(tokens[at : at + 1], at, own, 1, 1, [(1, 1)])]


def free_on(device: str) -> int:
    if device == "cpu":
        return machine.free_memory()
    # Release what the start-up checks allocated, so that it counts as free.
    torch.cuda.empty_cache()
    # A tenth is kept back for activations.
    return int(torch.cuda.mem_get_info(device)[0] * 0.9)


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
        # Moshi's own cache applies the window but its mask does not, so past the window it has no single right answer.
        limits.append(config.sliding_window)
    return int(min(filter(None, limits)))


def _windows(config: Any, hybrid: bool) -> list[int | None]:
    """Each layer's sliding window. Some models apply it only through the mask, which paged attention does not get."""
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        slides = hasattr(type(config), "sliding_window") and getattr(config, "use_sliding_window", True)
        return [window if slides else None] * config.num_hidden_layers
    known = {"full_attention", "sliding_attention", "chunked_attention", *(["linear_attention"] if hybrid else [])}
    if unknown := set(kinds) - known:
        raise CannotServe(f"the model has {min(unknown)} layers, whose state a paged KV cache cannot hold")
    return [window if kind == "sliding_attention" else None for kind in kinds]

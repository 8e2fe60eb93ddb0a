"""Any causal LM of transformers that takes a custom attention function, on any device."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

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
from engine.weights.safetensors import INDEX

ATTENTION = "stopline_paged"
PROBE_TOKENS = 24


class TorchBackend:
    name = "torch"
    compiles_on_first_step = False

    def __init__(self, folder: Path, parameters: int, device: str, threads: int, trust_remote_code: bool) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise CannotServe("--device is cuda but torch finds no CUDA device: use --device cpu")
        self.device = device
        self.capabilities = CPU_CAPABILITIES if device == "cpu" else GPU_CAPABILITIES
        self.sizing = CPU_SIZING if device == "cpu" else GPU_SIZING
        torch.set_num_threads(threads)
        size = parameters * (4 if device == "cpu" else 2)
        machine.require_memory("the weights need", size, self.free_memory(), "use a smaller model")
        # `left_over` names the checkpoint's tensors that the model has no place for.
        self._model, self.left_over = _load(folder, device, trust_remote_code)
        config = self._model.config.get_text_config()
        self.context = _context(config)
        self._windows = _windows(config)
        try:
            self._check_against_own_attention()
        except Exception as error:
            raise CannotServe(f"{type(self._model).__name__} cannot be served: {_one_line(error)}") from error

    def free_memory(self) -> int:
        # A GPU keeps a tenth back for activations.
        return machine.free_memory() if self.device == "cpu" else int(torch.cuda.mem_get_info()[0] * 0.9)

    def allocate(self, blocks: int) -> None:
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


def knows_quantization(method: str) -> bool:
    """transformers passes over any other method, and takes the weights without their scales."""
    return method in AUTO_QUANTIZATION_CONFIG_MAPPING


def _load(folder: Path, device: str, trust_remote_code: bool) -> tuple[Any, set[str]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with _in_plain_utf8(folder) as readable:
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                readable,
                dtype=torch.float32 if device == "cpu" else "auto",
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                attn_implementation="eager",
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        model = model.to(device).eval()
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise CannotServe("the model brings its own code: pass --trust-remote-code if you trust it") from error
        raise CannotServe(f"transformers cannot load the model: {_one_line(error)}") from error
    if missing := sorted(found["missing_keys"]):
        raise CannotServe(f"the checkpoint lacks {len(missing)} of the model's tensors, among them {missing[0]}")
    # Left to transformers, this error would only point to a report that is not shown.
    if mismatched := sorted(found["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise CannotServe(f"{name} has the shape {tuple(stored)} but config.json calls for {tuple(wanted)}")
    if not model.is_backend_compatible():
        raise CannotServe(f"{type(model).__name__} cannot be served: it does not take a custom attention function")
    for module in model.modules():
        # Llama 4 scales a query by its row in the step, not by its position. Within the context served, the scale is 1.
        if hasattr(module, "attn_temperature_tuning"):
            module.attn_temperature_tuning = False
    return model, set(found["unexpected_keys"])


@contextmanager
def _in_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers cannot read JSON with a byte order mark or in UTF-16, so such a folder gets a stand-in of links."""
    configs = [folder / name for name in ("config.json", "generation_config.json", INDEX)]
    odd = [path for path in configs if path.is_file() and json.detect_encoding(path.read_bytes()) != "utf-8"]
    if not odd:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path in odd:
                Path(stand_in, path.name).write_text(json.dumps(json.loads(path.read_bytes())))
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)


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


def _one_line(error: Exception) -> str:
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return (f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first)[:300]

"""Reads adapter_model.safetensors, and sorts its tensors by what peft does with each."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from engine.adapters.config import MERGE_IT, LoraConfig
from engine.backend import CannotServe, Floats
from engine.weights.safetensors import read_header
from engine.weights.stored import DTYPES, StoredTensor

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?P<wrappers>(?:\.(?:base_layer|original_module|modules_to_save|token_adapter))*)"
    r"\.(?P<part>lora_.+|trainable_tokens_delta|[^.]+)"
)
_FACTORS = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "lengths",
    "lora_magnitude_vector.weight": "lengths",
}


@dataclass(frozen=True, slots=True)
class Update:
    """One module's LoRA. `a` is [rank][input] and `b` is [output][rank], before scaling."""

    module: str
    a: Floats
    b: Floats
    of_embedding: bool
    bias: Floats | None
    # DoRA's magnitude vector.
    lengths: Floats | None


@dataclass(slots=True)
class Saved:
    # Replacements for the base's own tensors, by tensor name: trained biases, and resized embeddings and heads.
    originals: dict[str, StoredTensor] = field(default_factory=dict)
    # The tensors of `modules_to_save`, by tensor name.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    # The rows of `trainable_token_indices`, by module.
    token_rows: dict[str, Floats] = field(default_factory=dict)
    updates: list[Update] = field(default_factory=list)


def list_adapter(folder: Path) -> dict[str, StoredTensor]:
    file = folder / "adapter_model.safetensors"
    if not file.exists():
        raise CannotServe(
            f"{file} is missing, and adapter_model.bin is never loaded, since a pickle can run code: "
            "load the adapter with peft, and call save_pretrained()"
        )
    if not (tensors := read_header(file)):
        raise CannotServe(f"{file} has no tensors: save the adapter again, with its weights gathered from all devices")
    return tensors


def read_saved(folder: Path, config: LoraConfig) -> Saved:
    """Load the LoRA factors, and only the headers of full-size tensors. Raises `CannotServe`."""
    saved = Saved()
    # A module that has several adapted parameters is wrapped once for each.
    factors: dict[tuple[str, str], dict[str, Floats]] = defaultdict(dict)
    embeddings = set()
    for name, stored in list_adapter(folder).items():
        if stored.dtype not in DTYPES:
            raise CannotServe(f"the adapter's {name} is stored as {stored.dtype}: save it as 16-bit or 32-bit floats")
        key = _KEY.fullmatch(name)
        if not key or (key["part"].startswith("lora_") and key["part"] not in _FACTORS):
            raise CannotServe(f"the adapter's {name} is no part of a LoRA as save_pretrained() writes it: {MERGE_IT}")
        module, wrappers, part = key.groups()
        if part in _FACTORS:
            factors[module, wrappers][_FACTORS[part]] = _values(name, stored)
            embeddings |= {module} if "embedding" in part else set()
        elif part == "trainable_tokens_delta":
            saved.token_rows[module] = _values(name, stored)
        elif "modules_to_save" in wrappers or (not wrappers and config.copies(module)):
            saved.copies[f"{module}.{part}"] = stored
        else:
            saved.originals[f"{module}.{part}"] = stored
    wanted = {"A", "B"} | ({"bias"} if config.lora_bias else set()) | ({"lengths"} if config.use_dora else set())
    for (module, _), parts in factors.items():
        if odd := sorted(wanted ^ parts.keys()):
            name = next(name for name, part in _FACTORS.items() if part == odd[0])
            cause = f"lacks {module}.{name}" if odd[0] in wanted else f"has {module}.{name}, which its config does not"
            raise CannotServe(f"the adapter {cause}: check that its two files belong together")
        if parts["A"].ndim != 2 or parts["B"].ndim != 2:
            raise CannotServe(f"the adapter's {module} is not a matrix's update: {MERGE_IT}")
        saved.updates.append(
            Update(module, parts["A"], parts["B"], module in embeddings, parts.get("bias"), parts.get("lengths"))
        )
    if config.trainable_token_indices and not saved.token_rows:
        raise CannotServe("the adapter lacks the rows of its trainable_token_indices: save it again")
    return saved


def _values(name: str, stored: StoredTensor) -> Floats:
    if not stored.count:
        raise CannotServe(f"the adapter's {name} is empty: save it again, with its weights gathered from all devices")
    if not np.isfinite(values := stored.floats()).all():
        raise CannotServe(f"the adapter's {name} is not finite, so its training diverged: use an earlier checkpoint")
    return values

"""Merges a PEFT LoRA adapter into a checkpoint's tensors, lazily, as they are read."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path

from engine.adapters.config import read_config
from engine.adapters.merging import Merge
from engine.adapters.saved import list_adapter, read_saved
from engine.backend import CannotServe, Report
from engine.checkpoint import Checkpoint
from engine.models import unread
from engine.weights.stored import digest


def with_adapter(checkpoint: Checkpoint, folder: Path, report: Report) -> Checkpoint:
    """The checkpoint with the adapter in `folder` merged in. Raises `CannotServe`."""
    merge = merge_adapter(checkpoint, folder, report)
    adapted = merge.checkpoint()
    changed = [adapted.tensors[name] for name in merge.changed() if name in adapted.tensors]
    size = sum(tensor.nbytes for tensor in changed)
    report(f"merging the adapter into {len(changed)} tensors, which take {size / 1e6:,.0f} MB before any rounding")
    return adapted


def merge_adapter(checkpoint: Checkpoint, folder: Path, report: Report) -> Merge:
    """Match the adapter's tensors to the checkpoint's, and report any left unmatched. Raises `CannotServe`."""
    config = read_config(folder)
    if checkpoint.gguf_spec:
        raise CannotServe("an adapter cannot be merged into a GGUF file: give the model's safetensors checkpoint")
    if checkpoint.config.get("quantization_config") or unread.quantized(checkpoint.tensors, checkpoint.config):
        raise CannotServe("the model is quantized in a way that takes no adapter: give its 16-bit checkpoint")
    merge = Merge(checkpoint, config, read_saved(folder, config))
    if not merge.changed():
        raise CannotServe(f"the adapter changes only {unread.describe(merge.unused)}, which text does not pass through")
    if merge.unused:
        report(f"the adapter's changes to {unread.describe(merge.unused)} go unused: text does not pass through them")
    if names := merge.passed_over():
        report(
            f"warning: the adapter targets {unread.describe(names)} but has nothing for them: check that it was "
            "trained on this model"
        )
    return merge


def adapter_digest(folder: Path) -> str:
    """A hash of the adapter's tensors and settings. Resume tokens store it, so its definition must never change."""
    config, tensors = read_config(folder), list_adapter(folder)
    settings = [
        int(config.r),
        float(config.lora_alpha),
        [(pattern, float(rank)) for pattern, rank in (config.rank_pattern or {}).items()],
        [(pattern, float(alpha)) for pattern, alpha in (config.alpha_pattern or {}).items()],
        config.use_rslora,
        config.ensure_weight_tying,
        sorted(config.modules_to_save or ()),
        config.trainable_token_indices or None,
    ]
    return hashlib.sha256(digest(tensors) + json.dumps(settings, sort_keys=True).encode()).hexdigest()

"""Tensor parallelism for the torch back end: turns a transformers model into one rank's shard of it."""

from __future__ import annotations

import copy
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_module_registration_hook

from engine.backend import CannotServe, one_line
from engine.models.decoder import Config
from engine.models.shares import Share
from engine.models.split_checkpoint import SUMMED, require_splittable, split_checkpoint
from engine.ranks import Ranks
from engine.weights.stored import Tensors

PROBE_TOKENS, PROBE_LOGITS = 4, 256
ROPE_KEYS = ("rope_parameters", "rope_scaling")


class ModelPart:
    """One rank's shard.

    Call `load_model` with `config` and `tensors` inside `building()`, and then `join` the model.
    """

    def __init__(self, config: Config, tensors: Tensors, trust_remote_code: bool, ranks: Ranks) -> None:
        """Reads no weights."""
        require_splittable(config, trust_remote_code)
        try:
            self._whole = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        except Exception as error:
            raise CannotServe(f"transformers cannot load the model: {one_line(error)}") from error
        self._ranks, full = ranks, self._whole.to_dict()
        self.config, self.tensors = split_checkpoint(config, full, tensors, Share(ranks.rank, ranks.size))
        rope = full.get("rope_parameters") or {}
        # Phi-3's config checks LongRoPE's factors against hidden_size / heads, which a shard would fail. So the shard
        # is built without RoPE, and `join` restores the whole model's.
        self._lacks_rope = full["model_type"] == "phi3" and rope.get("rope_type") == "longrope"
        if self._lacks_rope:
            self.config = {key: each for key, each in self.config.items() if key not in ROPE_KEYS}

    def building(self) -> AbstractContextManager[object]:
        return register_module_module_registration_hook(self._narrow)

    def join(self, model: Any) -> None:
        """Add an all-reduce after each layer's attention and MLP, and check that all ranks give the same logits."""
        if self._lacks_rope:
            model.model.rotary_emb = type(model.model.rotary_emb)(self._whole).to(model.device)
            model.config.rope_parameters = self._whole.rope_parameters
        for name, module in model.named_modules():
            if SUMMED.fullmatch(name):
                module.register_forward_hook(self._add_up)
        _require_same_logits(model, self._ranks)

    def _narrow(self, parent: torch.nn.Module, name: str, module: Any) -> None:
        """Rebuild GPT-2's attention narrower, before it has weights, because its config cannot set the width."""
        if type(module).__name__ == "GPT2Attention":
            hidden, matrix = module.embed_dim, type(module.c_attn)
            module.num_heads //= self._ranks.size
            module.split_size = width = module.num_heads * module.head_dim
            module.c_attn, module.c_proj = matrix(3 * width, hidden), matrix(hidden, width)

    def _add_up(self, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self._ranks.sum(output[0].contiguous()), *output[1:]
        return self._ranks.sum(output.contiguous())


@torch.inference_mode()
def _require_same_logits(model: Any, ranks: Ranks) -> None:
    """Raise `CannotServe` if the ranks' logits differ, which means that an all-reduce is missing."""
    # A barrier first, since ranks finish loading at different times and a collective could time out.
    ranks.all_agree(True)
    logits = model(input_ids=torch.arange(PROBE_TOKENS, device=model.device)[None], use_cache=False).logits
    rows = torch.tensor(ranks.gather(logits[0, -1, :PROBE_LOGITS].float().nan_to_num(0, 0, 0).tolist()))
    if (rows - rows[0]).norm(dim=1).max() > (1e-3 if model.dtype == torch.float32 else 0.1) * rows[0].norm():
        raise CannotServe(
            f"split between ranks, {type(model).__name__} gives other logits on each: drop --tensor-parallel"
        )

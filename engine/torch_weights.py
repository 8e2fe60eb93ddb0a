"""Loads the torch back end's model, either with all weights widened or with FP8 weights kept for Triton kernels.

The checks are collectives, so every rank must make them in the same order: first whether the FP8 kernels work, and then
whether the model runs with them.
"""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from engine import machine
from engine.backend import Report
from engine.gpu.fallback import failure, fp8_news, require_fp8
from engine.ranks import ALONE, Ranks
from engine.transformers.backend import free_on
from engine.transformers.eight_bit import Fp8Modules, find_fp8_modules, replace_forward
from engine.transformers.lazy import Hollow
from engine.transformers.loading import empty_model, load_model
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import Tensors

# The model, and the names of the checkpoint's tensors that it did not use.
Loaded = tuple[Any, set[str]]
PROBE_TOKENS = 4


@dataclass(frozen=True)
class TorchWeights:
    folder: Path
    config: dict[str, Any]
    tensors: Tensors
    device: str
    # None means the checkpoint's own type.
    dtype: torch.dtype | None
    trust_remote_code: bool = False
    ranks: Ranks = ALONE
    # A context manager that is entered whenever the model's modules are constructed.
    building: Callable[[], AbstractContextManager[object]] = nullcontext

    def widened(self) -> Loaded:
        return self._load(self.tensors, self.dtype, _bytes(self.tensors, self.dtype or torch.bfloat16))

    def in_8_bits(self, report: Report) -> Loaded | None:
        """Load with FP8 weights kept in 8 bits. Returns None on every rank if there are none, or if a check fails."""
        if not (stored := _count_fp8(self.tensors)):
            return None
        dtype = self._empty.dtype
        if not (cause := failure(self._check, self.ranks)):
            from engine.gpu.products import held_bytes

            found = self._found
            size = _bytes(found.tensors, dtype) + held_bytes(found.linears.values(), found.experts.values(), dtype)
            report(fp8_news(stored, _count_fp8(found.tensors), None, dtype, size))
            loaded = self._load(found.tensors, dtype, size)
            if not (cause := failure(partial(self._give_products, loaded[0]), self.ranks)):
                return loaded
            del loaded
            # A module with a replaced `forward` is in a reference cycle, so `del` alone does not free its memory.
            gc.collect()
        report(fp8_news(stored, stored, cause, dtype, _bytes(self.tensors, dtype)))
        return None

    @cached_property
    def _empty(self) -> Any:
        with self.building():
            return empty_model(self.folder, self.config, self.tensors, self.dtype, self.trust_remote_code)

    @cached_property
    def _found(self) -> Fp8Modules:
        return find_fp8_modules(self._empty, self.tensors)

    def _load(self, tensors: Tensors, dtype: torch.dtype | None, size: int) -> Loaded:
        free = free_on(self.device)
        # A barrier: every rank must measure free memory before any rank starts loading.
        self.ranks.all_agree(True)
        size *= self.ranks.sharing_memory if self.device == "cpu" else 1
        machine.require_memory("the weights need", size, free, "use a smaller model")
        with self.building():
            return load_model(self.folder, self.config, tensors, self.device, dtype, self.trust_remote_code)

    def _check(self) -> None:
        require_fp8(self.device)
        # Imported late because they need Triton, which the torch back end does not require.
        from engine.gpu.checks import Random
        from engine.gpu.products import check_products

        empty, found = self._empty, self._found
        linears = [(weight, empty.get_submodule(name).bias is not None) for name, weight in found.linears.items()]
        chosen = getattr(empty.config.get_text_config(), "num_experts_per_tok", None) or 1
        check_products(linears, found.experts.values(), chosen, Random(self.device, empty.dtype))

    def _give_products(self, model: Any) -> None:
        from engine.gpu.products import Products

        found, dtype = self._found, self._empty.dtype
        products = Products(found.linears.values(), self.device, dtype)
        for name, weight in found.linears.items():
            module = model.get_submodule(name)
            bias = None if module.bias is None else module.bias.detach()
            replace_forward(module, products.linear(weight, bias), dtype)
        for name, mixture in found.experts.items():
            module = model.get_submodule(name)
            replace_forward(module, products.experts(mixture, module._apply_gate), dtype)
        # This raises if the model reads one of those weights itself.
        with torch.inference_mode():
            model(input_ids=torch.arange(PROBE_TOKENS, device=self.device)[None], use_cache=False)


def _count_fp8(tensors: Tensors) -> int:
    return sum(isinstance(each, Fp8Tensor) for each in tensors.values())


def _bytes(tensors: Tensors, dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(each.count for each in tensors.values() if not isinstance(each, Hollow))

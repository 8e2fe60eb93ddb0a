"""Finds the modules of a transformers model whose weights can stay in FP8, and replaces their `forward`.

transformers' own conversion rules say which parameter each tensor fills. A tensor that those rules would transform,
other than by stacking experts, is widened as usual.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.conversion_mapping import get_model_conversion_mapping

from engine.transformers.lazy import Hollow
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import Tensors

# Matrices that are stacked into one, in order.
Parts = list[Fp8Tensor]
# For each pattern of a conversion, the names of the tensors that it takes.
Sources = dict[int, list[str]]

# The attributes with which transformers marks standard experts: two matrix products with a gate between them.
USUAL_EXPERTS = {"has_gate": True, "has_bias": False, "is_transposed": False, "has_post_expert_norm": False}
STACKING = [(conversions.MergeModulelist, 0), (conversions.Concatenate, 1)]


@dataclass(frozen=True, slots=True)
class Fp8Modules:
    # By the name of the module.
    linears: dict[str, Fp8Tensor]
    experts: dict[str, tuple[Parts, Parts]]
    # The checkpoint's tensors for `load_model`, with `Hollow` in place of those modules' weights.
    tensors: Tensors


def find_fp8_modules(empty: Any, tensors: Tensors) -> Fp8Modules:
    """Find the linear and expert modules that can use FP8 kernels. `empty` comes from `empty_model`."""
    modules, shapes = dict(empty.named_modules()), {name: each.shape for name, each in empty.named_parameters()}
    narrow = {name: each for name, each in tensors.items() if isinstance(each, Fp8Tensor)}
    unchanged, stacked = _destinations(empty, tensors)
    linears, experts, rest = {}, {}, dict(tensors)

    def stack(target: str) -> list[str]:
        """The names, expert by expert. Empty unless all are in FP8 and they fill the parameter."""
        groups = [names for _, names in sorted(stacked.get(target, {}).items())]
        if not groups or any(len(names) != shapes[target][0] for names in groups):
            return []
        names, (_, outputs, inputs) = [name for own in zip(*groups, strict=True) for name in own], shapes[target]
        fit = all(name in narrow and narrow[name].shape == (outputs / len(groups), inputs) for name in names)
        return names if fit else []

    for name, module in modules.items():
        # The head is always widened: it may be tied to the embedding, and would need a very large scratch buffer.
        if type(module) is torch.nn.Linear and module is not empty.get_output_embeddings():
            if (source := unchanged.get(f"{name}.weight", "")) in narrow:
                linears[name], rest[source] = narrow[source], Hollow(narrow[source].shape)
        elif all(getattr(module, trait, None) is usual for trait, usual in USUAL_EXPERTS.items()):
            # Gate and up together are twice the size of down.
            own = sorted(_matrices(module).items(), key=lambda pair: -pair[1].numel())
            targets = [f"{name}.{part}" for part, _ in own]
            first, second = map(stack, targets) if len(targets) == 2 else ([], [])
            if first and len(first) == 2 * len(second):
                experts[name] = [narrow[each] for each in first], [narrow[each] for each in second]
                for source in first + second:
                    del rest[source]
                rest |= {target: Hollow(shapes[target]) for target in targets}
    return Fp8Modules(linears, experts, rest)


def replace_forward(module: Any, forward: Callable[..., Tensor], dtype: torch.dtype) -> None:
    """Also delete the module's hollow weights, so that code which reads them raises and does not compute with zeros."""
    for name, weight in _matrices(module).items():
        if weight.dtype != dtype:
            raise ValueError(f"the model keeps its {type(module).__name__} in a type of its own")
        delattr(module, name)
    module.forward = forward


def _matrices(module: torch.nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters(recurse=False) if each.ndim > 1}


def _destinations(empty: Any, tensors: Tensors) -> tuple[dict[str, str], dict[str, Sources]]:
    """By parameter: the tensor that fills it as it is, or those that are stacked to fill it."""
    rules, state = get_model_conversion_mapping(empty), empty.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, conversions.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversions.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    unchanged: dict[str, str] = {}
    stacked: dict[str, Sources] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=conversions.dot_natural_key):
        target, pattern = conversions.rename_source_key(name, renamings, converters, empty.base_model_prefix, state)
        if target not in state:
            if name in state:
                unchanged[name] = name
        elif pattern is None:
            unchanged[target] = name
        else:
            converter = by_pattern[pattern]
            steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
            if steps == STACKING[: len(converter.source_patterns)]:
                stacked[target][converter.source_patterns.index(pattern)].append(name)
    return unchanged, stacked

"""Merges LoRA updates to fused expert parameters, which peft configures as `target_parameters`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from engine.adapters.config import MERGE_IT, LoraConfig
from engine.adapters.merged import LowRank
from engine.adapters.saved import Update
from engine.backend import CannotServe
from engine.models.adapted import FUSED_EXPERTS, Names
from engine.weights.stored import Tensors


@dataclass(frozen=True, slots=True)
class _Parameter:
    # The parameter's name in the adapter.
    name: str
    # Experts, rows, columns.
    shape: tuple[int, ...]
    # The checkpoint's name for the fused tensor, or else the names of each expert's separate matrices.
    fused: str | None
    apart: list[list[str]]


def is_of_experts(update: Update, tensors: Tensors, names: Names) -> bool:
    return any(_parameters(update.module, tensors, names))


def merge_experts(updates: list[Update], config: LoraConfig, tensors: Tensors, names: Names) -> dict[str, LowRank]:
    """Lazy merged tensors, by their names in the checkpoint. Raises `CannotServe` if an update does not fit."""
    placed = [(update, _place(update, config, tensors, names)) for update in updates]
    # Whether B spans the weight's rows or its columns depends on the model and on peft's version. Only the shape of a
    # matrix that is not square tells which.
    ways = {len(update.b) == each.shape[1] for update, each in placed if each.shape[1] != each.shape[2]}
    if placed and len(ways) != 1:
        raise CannotServe(f"the adapter does not show which way round its {placed[0][1].name} is: {MERGE_IT}")
    merged = {}
    for update, parameter in placed:
        count = parameter.shape[0]
        # A's rows are ordered by expert and then rank, and B's columns by rank and then expert.
        a = update.a.reshape(count, -1, update.a.shape[1])
        b = update.b.reshape(len(update.b), -1, count).transpose(2, 0, 1) * config.scale(parameter.name)
        left, right = (b, a) if True in ways else (a.swapaxes(1, 2), b.swapaxes(1, 2))
        if parameter.fused:
            merged[parameter.fused] = LowRank(tensors[parameter.fused], left, right)
        for expert, parts in enumerate(parameter.apart):
            rows = parameter.shape[1] // len(parts)
            for index, name in enumerate(parts):
                merged[name] = LowRank(tensors[name], left[expert, index * rows : (index + 1) * rows], right[expert])
    return merged


def _place(update: Update, config: LoraConfig, tensors: Tensors, names: Names) -> _Parameter:
    """Find which fused parameter an update is for. Its name does not say, but the candidates differ in shape."""
    for parameter in _parameters(update.module, tensors, names):
        count, *sides = parameter.shape
        if (
            config.targets_parameter(parameter.name)
            and sorted(sides) == sorted((len(update.b), update.a.shape[1]))
            and len(update.a) == update.b.shape[1] == count * config.rank(parameter.name)
        ):
            return parameter
    raise CannotServe(
        f"the adapter's {update.module}, with factors of {update.a.shape} and {update.b.shape}, fits none of the "
        "model's experts: give the model that it was trained on"
    )


def _parameters(module: str, tensors: Tensors, names: Names) -> Iterator[_Parameter]:
    for parameter in FUSED_EXPERTS:
        name = f"{module}.{parameter}"
        if (fused := names.find(name)) and len(tensors[fused].shape) == 3:
            yield _Parameter(name, tensors[fused].shape, fused, [])
        elif apart := names.experts(module, parameter):
            rows, columns = tensors[apart[0][0]].shape
            yield _Parameter(name, (len(apart), rows * len(apart[0]), columns), None, apart)

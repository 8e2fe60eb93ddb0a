"""Converts experts between one stacked tensor and a matrix for each, whichever the model's family expects."""

from __future__ import annotations

from engine.models.decoder import Config
from engine.weights.derived import one_of, stack_transposed
from engine.weights.stored import DTYPES, Tensors


def as_the_family_stores_them(config: Config, tensors: Tensors) -> Tensors:
    """Restack or split the experts. Tensors whose shapes do not fit are left alone, for the back end to refuse."""
    match config.get("model_type"):
        case "qwen3_moe":
            return _split(tensors, config.get("hidden_size"))
        case "llama4_text":
            return _stacked(tensors)
    return tensors


def _split(tensors: Tensors, hidden: int | None) -> Tensors:
    """Split Qwen3-VL's stacked experts. They are [expert][input][output] as published, and transposed if resaved."""
    result = dict(tensors)
    for stem in [name.removesuffix("gate_up_proj") for name in tensors if name.endswith(".experts.gate_up_proj")]:
        both, down = tensors[f"{stem}gate_up_proj"], tensors.get(f"{stem}down_proj")
        if not down or len(down.shape) != 3 or not {both.dtype, down.dtype} <= DTYPES.keys():
            continue
        count, rows, columns = down.shape
        transposed = both.shape == (count, hidden, 2 * rows) and columns == hidden
        if not transposed and (both.shape != (count, 2 * columns, hidden) or rows != hidden):
            continue
        inner, outer = (rows, columns) if transposed else (columns, rows)
        del result[f"{stem}gate_up_proj"], result[f"{stem}down_proj"]
        for index in range(count):
            result[f"{stem}{index}.gate_proj.weight"] = one_of(both, index, range(inner), transposed)
            result[f"{stem}{index}.up_proj.weight"] = one_of(both, index, range(inner, 2 * inner), transposed)
            result[f"{stem}{index}.down_proj.weight"] = one_of(down, index, range(outer), transposed)
    return result


def _stacked(tensors: Tensors) -> Tensors:
    """Stack Llama 4's experts.

    Quantized checkpoints store them separately, but transformers takes them only stacked.
    """
    result, first = dict(tensors), "0.down_proj.weight"
    for stem in [name.removesuffix(first) for name in tensors if name.endswith(f".experts.{first}")]:
        count = sum(name.startswith(stem) and name.endswith(".down_proj.weight") for name in tensors)
        for whole, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            names = [[f"{stem}{index}.{role}_proj.weight" for role in roles] for index in range(count)]
            found = [tensors.get(name) for group in names for name in group]
            if all(found) and len({(each.dtype, each.shape) for each in found if each}) == 1:
                result[stem + whole] = stack_transposed([[result.pop(name) for name in group] for group in names])
    return result

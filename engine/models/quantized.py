"""Reads a checkpoint's `quantization_config`, and decides whether `widening.py` can dequantize it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

from engine.backend import CannotServe
from engine.models.decoder import Config, require_sizes
from engine.weights import packed

KEY = "quantization_config"
WAY_OUT = "use a 16-bit checkpoint"
_PACKINGS = {"pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"}
_FORMATS = {f"{packing}-quantized" for packing in _PACKINGS} | {"mixed-precision"}
_MODELOPT_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"}


@dataclass(frozen=True, slots=True)
class Method:
    """A quantization that `widening.py` can read, with what it needs to know from the config."""

    name: str
    rounds_activations: bool = False
    # The group and block sizes that the config states, and the bit widths of its integers.
    tiles: tuple[packed.Tile, ...] = ()
    bits: tuple[int, ...] = ()
    needs_zeros: bool = False
    lowered: packed.Lowered = "no"


def stated(config: Config) -> Config:
    """The `quantization_config`, from the top level or from `text_config`. Empty if there is none."""
    text = config.get("text_config")
    found = config.get(KEY) or (text.get(KEY) if isinstance(text, dict) else None)
    return found if isinstance(found, dict) else {}


def without_method(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key != KEY}
    return plain | ({"text_config": without_method(text)} if isinstance(text := plain.get("text_config"), dict) else {})


def with_method(config: Config, folder: Path) -> Config:
    """Fill in `quantization_config` for older checkpoints, which keep it under another key or in another file."""
    old = config.get("compression_config")
    if not stated(config) and isinstance(old, dict) and old.get("format") in tuple(_FORMATS):
        return {key: value for key, value in config.items() if key != "compression_config"} | {KEY: old}
    path = folder / "hf_quant_config.json"
    if stated(config) or not path.is_file():
        return config
    try:
        given = json.loads(path.read_bytes())["quantization"]
        algorithm = given["quant_algo"]
    except (ValueError, KeyError, TypeError):
        return config
    return config | {KEY: given | {"quant_method": "modelopt"}} if algorithm else config


def read_method(config: Config) -> Method | None:
    """The quantization, or None if there is none or only transformers can load it. Raises `CannotServe`."""
    # GPT-2's matrices are stored transposed, which only each quantization library's own layers handle.
    if config.get("model_type") == "gpt2":
        return None
    try:
        method = _read_method(stated(config))
        if method:
            require_sizes(*method.bits, *(side for tile in method.tiles for side in tile))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise CannotServe(f"config.json's {KEY} makes no sense ({error}): download the model again") from None
    return method


def _read_method(given: Config) -> Method | None:
    layout = str(given.get("checkpoint_format") or given.get("format") or given.get("version") or "").lower()
    # Older versions of ModelOpt name themselves only as the producer.
    match name := str(given.get("quant_method") or (given.get("producer") or {}).get("name")).lower():
        case "fp8" | "mxfp8" | "fbgemm_fp8":
            rows, columns = given.get("weight_block_size") or ((1, 32) if name == "mxfp8" else (128, 128))
            return Method(name, rounds_activations=True, tiles=((rows, columns),))
        case "modelopt" if _modelopt_algorithms(given) <= _MODELOPT_ALGORITHMS:
            return Method(name, rounds_activations=True, tiles=((1, 16),))
        case "mxfp4":
            return Method(name)
        case "awq" if layout in ("", "gemm") and given.get("bits", 4) == 4 and given.get("backend") != "llm-awq":
            return Method(name) if given.get("zero_point", True) else None
        case "gptq" if layout in ("", "gptq", "gptq_v2") and given.get("pack_dtype", "int32") == "int32":
            return _gptq_method(given, first_format=layout != "gptq_v2")
        case "compressed-tensors":
            return _compressed_tensors(given)
    return None


def _modelopt_algorithms(given: Config) -> set[str]:
    by_layer = given.get("quantized_layers") if given.get("quant_algo") == "MIXED_PRECISION" else None
    return {str(each.get("quant_algo")) for each in (by_layer.values() if by_layer else [given])}


def _gptq_method(given: Config, first_format: bool) -> Method | None:
    if given.get("is_marlin_format") or given.get("adapter") or given.get("rotation"):
        return None
    lowered: packed.Lowered = "each" if first_format else "no"
    if first_format and (writer := re.search(r"gptqmodel:(\d+)\.(\d+)\.(\d+)", str(given.get("meta")))):
        version = tuple(map(int, writer.groups()))
        # Before 6.1, GPTQModel stored 3-bit zero points in a layout that is not read here.
        if version < (6, 1) and any(each.get("bits") == 3 for each in (given, *(given.get("dynamic") or {}).values())):
            return None
        lowered = "by word" if version < (7, 3, 4) else "each"
    size = given.get("group_size", 128)
    return Method("gptq", tiles=((1, size),) if size != -1 else (), lowered=lowered)


def _compressed_tensors(given: Config) -> Method | None:
    if (sparsity := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise CannotServe(f"the checkpoint's weights are stored as {sparsity}, which no back end reads: {WAY_OUT}")
    # A rotation of the weights alone is already applied to them. Any other would have to be applied at every step.
    transforms = ((given.get("transform_config") or {}).get("config_groups") or {}).values()
    if any(not use["location"].startswith("weight_") for each in transforms for use in each.get("apply", ())):
        raise CannotServe(f"the checkpoint's transform_config rotates activations, which no back end does: {WAY_OUT}")
    groups = list((given.get("config_groups") or {}).values())
    if given.get("format") not in _FORMATS or not all(isinstance(group, dict) for group in groups):
        return None
    if any((group.get("format") or given["format"]) not in _FORMATS for group in groups if group.get("weights")):
        return None
    schemes = [group["weights"] for group in groups if group.get("weights")]
    tiles = [(1, each["group_size"]) for each in schemes if each.get("group_size") not in (None, -1)]
    for block in filter(None, (each.get("block_structure") for each in schemes)):
        rows, columns = map(int, block.split("x") if isinstance(block, str) else block)
        tiles.append((rows, columns))
    return Method(
        "compressed-tensors",
        rounds_activations=any(group.get("input_activations") for group in groups),
        tiles=tuple(tiles),
        bits=tuple({each.get("num_bits", 8) for each in schemes if each.get("type", "int") == "int"}),
        needs_zeros=not any(each.get("symmetric", True) for each in schemes),
    )

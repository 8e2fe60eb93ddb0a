"""Quantized safetensors checkpoints: what each method's config says, and what it calls its tensors.

A layer's own tensors say whether and how it is quantized. So a config's lists of targets and exceptions, whose names
change with the version of transformers that wrote them, are never matched.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from engine.backend import CannotServe, Report
from engine.models import unread
from engine.models.decoder import Config, require_sizes
from engine.weights import packed
from engine.weights.derived import Derived
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import StoredTensor, Tensors, TensorSource

KEY = "quantization_config"
_WAY_OUT = "use a 16-bit checkpoint"
_PACKINGS = {"pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8"}
_FORMATS = {f"{packing}-quantized" for packing in _PACKINGS} | {"mixed-precision"}
# What a method keeps for rounding activations.
_FOR_ACTIVATIONS = (
    *(f".{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")),
    *(".input_scale_ub", "activation_scale", ".q_scale", ".q_zero_point"),
)


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    rounds_activations: bool = False
    # The groups and blocks that the config states, and the widths of its integers.
    tiles: tuple[packed.Tile, ...] = ()
    bits: tuple[int, ...] = ()
    needs_zeros: bool = False
    lowered_zeros: bool = False


def stated(config: Config) -> Config:
    text = config.get("text_config")
    found = config.get(KEY) or (text.get(KEY) if isinstance(text, dict) else None)
    return found if isinstance(found, dict) else {}


def without_method(config: Config) -> Config:
    plain = {key: value for key, value in config.items() if key != KEY}
    return plain | ({"text_config": without_method(text)} if isinstance(text := plain.get("text_config"), dict) else {})


def with_method(config: Config, folder: Path) -> Config:
    """Older versions of compressed-tensors state their method under another key, and of ModelOpt in another file."""
    old = config.get("compression_config")
    if not stated(config) and isinstance(old, dict) and old.get("format") in tuple(_FORMATS):
        return {key: value for key, value in config.items() if key != "compression_config"} | {KEY: old}
    path = folder / "hf_quant_config.json"
    if stated(config) or not path.is_file():
        return config
    try:
        algorithm = json.loads(path.read_bytes())["quantization"]["quant_algo"]
    except (ValueError, KeyError, TypeError):
        return config
    return config | {KEY: {"quant_method": "modelopt", "quant_algo": algorithm}} if algorithm else config


def read_method(config: Config) -> Method | None:
    """None if the weights are plain, or are left to transformers. Raises `CannotServe`."""
    # GPT-2's matrices are transposed, which only each method's own layers undo.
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
    match name := str(given.get("quant_method")).lower():
        case "fp8" | "mxfp8" | "fbgemm_fp8":
            rows, columns = given.get("weight_block_size") or ((1, 32) if name == "mxfp8" else (128, 128))
            return Method(name, rounds_activations=True, tiles=((rows, columns),))
        case "modelopt" if given.get("quant_algo") in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4"):
            return Method(name, rounds_activations=True, tiles=((1, 16),))
        case "mxfp4":
            return Method(name)
        case "awq" if layout in ("", "gemm") and given.get("bits", 4) == 4 and given.get("backend") != "llm-awq":
            return Method(name) if given.get("zero_point", True) else None
        case "gptq" if layout in ("", "gptq", "gptq_v2") and given.get("pack_dtype", "int32") == "int32":
            if given.get("is_marlin_format") or given.get("adapter") or given.get("rotation"):
                return None
            size = given.get("group_size", 128)
            return Method(name, tiles=((1, size),) if size != -1 else (), lowered_zeros=layout != "gptq_v2")
        case "compressed-tensors":
            return _compressed_tensors(given)
    return None


def _compressed_tensors(given: Config) -> Method | None:
    if (sparsity := (given.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise CannotServe(f"the checkpoint's weights are stored as {sparsity}, which no back end reads: {_WAY_OUT}")
    # A rotation of the weights alone is already in them. Any other must be applied at every step.
    transforms = ((given.get("transform_config") or {}).get("config_groups") or {}).values()
    if any(not use["location"].startswith("weight_") for each in transforms for use in each.get("apply", ())):
        raise CannotServe(f"the checkpoint's transform_config rotates activations, which no back end does: {_WAY_OUT}")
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


def widen(method: Method, stored: Mapping[str, StoredTensor], config: Config, report: Report) -> Tensors | None:
    """The tensors under a plain checkpoint's names. None if some are in a form that is not read here."""
    left = {name: each for name, each in stored.items() if not name.endswith(_FOR_ACTIVATIONS)}
    half = "F16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "BF16"
    widened: dict[str, TensorSource] = {}
    before = sum(each.size for each in left.values())
    # A draft head's weights need not be in a known form.
    for name in unread.needed((name for name in left if not name.endswith(".bias")), {}, config):
        if name in left and (found := _reader(method, name, left)):
            weight, stem, read = found
            try:
                widened[weight] = read(_Layer(method, left, stem, half))
            except KeyError as part:
                raise CannotServe(f"the checkpoint has {name} but lacks {part.args[0]}: download it again") from None
            except (ValueError, ArithmeticError) as error:
                raise CannotServe(f"{name} cannot be read as {method.name}, since {error}: {_WAY_OUT}") from None
    # AWQ scales the activations of some families.
    if not widened or unread.quantized(left, config) or any(name.endswith(".act.scales") for name in left):
        return None
    rest = sum(each.size for each in left.values())
    after = rest + sum(each.nbytes for each in widened.values())
    kept = any(isinstance(each, Fp8Tensor) for each in widened.values())
    report(
        f"widening {method.name} weights to 16 bits, from {before / 1e6:,.0f} MB to {after / 1e6:,.0f} MB"
        + (", unless the Triton kernels keep them in FP8" if kept else "")
        + ("; activations are not quantized" if method.rounds_activations else "")
    )
    return {**left, **widened}


@dataclass(frozen=True, slots=True)
class _Layer:
    """The tensors whose names start with `stem`. Taking one removes it from `left`."""

    method: Method
    left: dict[str, StoredTensor]
    stem: str
    half: str

    def take(self, part: str) -> StoredTensor:
        return self.left.pop(self.stem + part)

    def take_if_there(self, part: str) -> StoredTensor | None:
        return self.left.pop(self.stem + part, None)

    def dtype(self, scales: TensorSource) -> str:
        """The libraries multiply in the type of the scales."""
        return scales.dtype if scales.dtype in ("F16", "BF16") else self.half


def _reader(method: Method, name: str, left: Tensors) -> tuple[str, str, Callable[[_Layer], TensorSource]] | None:
    """If `name` holds codes: the plain weight's name, how the names of its parts start, and what reads them."""
    dtype = left[name].dtype
    if name.endswith(".qweight") and method.name in ("awq", "gptq"):
        stem = name.removesuffix("qweight")
        return f"{stem}weight", stem, _awq if method.name == "awq" else _gptq
    if name.endswith("_proj_blocks") and method.name == "mxfp4":
        stem = name.removesuffix("_blocks")
        return stem, stem, lambda layer: packed.mxfp4_experts(layer.take("_blocks"), layer.take("_scales"))
    if name.endswith(".weight_packed") and method.name == "compressed-tensors":
        stem = name.removesuffix("_packed")
        return stem, stem, _fp4 if dtype == "U8" else _integers
    if dtype == "F8_E4M3" and len(left[name].shape) == 3 and f"{name}_scale_inv" in left:
        return name, name, _fp8_experts
    if not name.endswith(".weight") or len(left[name].shape) != 2:
        return None
    if dtype == "F8_E4M3" and (f"{name}_scale" in left or f"{name}_scale_inv" in left):
        return name, name, _fp8
    if dtype == "I8" and method.name == "compressed-tensors":
        return name, name, _integers
    return (name, name, _fp4) if dtype == "U8" and f"{name}_scale_2" in left else None


def _awq(layer: _Layer) -> TensorSource:
    scales = layer.take("scales")
    return packed.awq(layer.take("qweight"), layer.take("qzeros"), scales, layer.dtype(scales))


def _gptq(layer: _Layer) -> TensorSource:
    codes, zeros, scales = map(layer.take, ("qweight", "qzeros", "scales"))
    size, lowered = layer.method.tiles[0][1] if layer.method.tiles else -1, layer.method.lowered_zeros
    return packed.gptq(codes, zeros, scales, layer.take_if_there("g_idx"), size, lowered, layer.dtype(scales))


def _fp8(layer: _Layer) -> TensorSource:
    # Despite its name, `_scale_inv` multiplies too.
    codes, scales = layer.take(""), layer.take_if_there("_scale_inv") or layer.take("_scale")
    if (zeros := layer.take_if_there("_zero_point")) and zeros.read().any():
        raise ValueError("it has FP8 weights with zero points")
    grid = packed.as_grid(scales)
    tile = packed.find_tile(codes.shape, grid.shape, layer.method.tiles)
    return Fp8Tensor(codes.shape, codes, grid, tile, layer.dtype(scales))


def _fp8_experts(layer: _Layer) -> TensorSource:
    scales = layer.take("_scale_inv")
    return packed.fp8_experts(layer.take(""), scales, layer.method.tiles, layer.dtype(scales))


def _fp4(layer: _Layer) -> TensorSource:
    """NVFP4 has a second scale for the whole matrix: compressed-tensors divides by it, and ModelOpt multiplies."""
    codes, stored = layer.take_if_there("_packed") or layer.take(""), layer.take("_scale")
    own = grid = packed.as_grid(stored)
    if factor := layer.take_if_there("_scale_2"):
        times = factor.floats().item()
        grid = replace(own, rows=lambda first, end: own.read(first, end) * times)
    elif stored.dtype == "F8_E4M3":
        divisor = layer.take("_global_scale").floats().item()
        grid = replace(own, rows=lambda first, end: own.read(first, end) / divisor)
    rows, pairs = codes.shape
    tile = packed.find_tile((rows, 2 * pairs), grid.shape, layer.method.tiles)
    return packed.scaled(packed.fp4(codes), (rows, 2 * pairs), "BF16", tile, grid)


def _integers(layer: _Layer) -> TensorSource:
    stored = layer.take("_scale")
    if words := layer.take_if_there("_packed"):
        rows, columns = map(int, layer.take("_shape").read())
        fitting = [bits for bits in layer.method.bits if words.shape == (rows, packed.words_for(columns, bits))]
        if len(fitting) != 1 or (bits := fitting[0]) > 8 or words.dtype != "I32":
            raise ValueError(f"no num_bits in config.json packs {(rows, columns)} weights into {words.shape} words")
        codes = packed.signed_fields(words, bits, columns)
    else:
        plain, bits = layer.take(""), 8
        (rows, columns), codes = plain.shape, plain.read
    scales = packed.as_grid(stored)
    tile = packed.find_tile((rows, columns), scales.shape, layer.method.tiles)
    zeros: Derived | None = None
    if given := layer.take("_zero_point") if layer.method.needs_zeros else layer.take_if_there("_zero_point"):
        is_packed = given.dtype == "I32"
        zeros = packed.signed_fields_by_column(given, bits, scales.shape) if is_packed else packed.as_grid(given)
        packed.require(zeros, ["F32"], *scales.shape)
    # An order of -1 was never set.
    if (group_of := layer.take_if_there("_g_idx")) and (group_of.read() != -1).any():
        packed.require(group_of, ["I32", "I64"], columns)
        scales, zeros, tile = packed.regrouped(scales, group_of), zeros and packed.regrouped(zeros, group_of), (1, 1)
    return packed.scaled(codes, (rows, columns), layer.dtype(stored), tile, scales, zeros)

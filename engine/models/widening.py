"""Presents a quantized checkpoint's tensors as 16-bit ones, by finding each method's codes, scales and zero points.

Whether and how a layer is quantized is decided from its own tensors. The config's lists of target and ignored modules
are not used, because their names depend on the version of transformers that wrote them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from engine.backend import CannotServe, Report
from engine.models import unread
from engine.models.decoder import Config
from engine.models.quantized import WAY_OUT, Method
from engine.weights import packed
from engine.weights.derived import Derived
from engine.weights.fp8 import Fp8Tensor
from engine.weights.stored import StoredTensor, Tensors, TensorSource

# The scales for quantizing activations, which are dropped.
_FOR_ACTIVATIONS = (
    *(f".{side}_{part}" for side in ("input", "output") for part in ("scale", "zero_point", "global_scale")),
    *(".input_scale_ub", "activation_scale", ".q_scale", ".q_zero_point"),
)


def widen(method: Method, stored: Mapping[str, StoredTensor], config: Config, report: Report) -> Tensors | None:
    """Lazily dequantized tensors, under an unquantized checkpoint's names. None if any is in an unknown format."""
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
                raise CannotServe(f"{name} cannot be read as {method.name}, since {error}: {WAY_OUT}") from None
    # `.act.scales` means that AWQ scales this family's activations, which only its own layers do.
    if not widened or unread.quantized(left, config) or any(name.endswith(".act.scales") for name in left):
        return None
    rest = sum(each.size for each in left.values())
    after = rest + sum(each.nbytes for each in widened.values())
    kept = any(isinstance(each, Fp8Tensor) for each in widened.values())
    stacked = any(len(each.shape) > 2 for each in widened.values())
    report(
        f"widening {method.name} weights to 16 bits, from {before / 1e6:,.0f} MB to {after / 1e6:,.0f} MB"
        + (", unless a GPU keeps them in FP8" if kept else "")
        + (" (it cannot for the experts, which are stacked)" if kept and stacked else "")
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
        """The type to dequantize to: that of the scales if they are 16-bit, as in the methods' own libraries."""
        return scales.dtype if scales.dtype in ("F16", "BF16") else self.half


def _reader(method: Method, name: str, left: Tensors) -> tuple[str, str, Callable[[_Layer], TensorSource]] | None:
    """If `name` holds quantized codes: the weight's plain name, the prefix of its parts' names, and their reader."""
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
    size, lowered = layer.method.tiles[0][1] if layer.method.tiles else -1, layer.method.lowered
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
    # A `g_idx` of all -1 means that no activation order was set.
    if (group_of := layer.take_if_there("_g_idx")) and (group_of.read() != -1).any():
        packed.require(group_of, ["I32", "I64"], columns)
        scales, zeros, tile = packed.regrouped(scales, group_of), zeros and packed.regrouped(zeros, group_of), (1, 1)
    return packed.scaled(codes, (rows, columns), layer.dtype(stored), tile, scales, zeros)

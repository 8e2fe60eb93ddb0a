"""Dequantizes AWQ, GPTQ, FP4, FP8 and packed-integer weights, some rows at a time.

Each weight is (code - zero) * scale, rounded once to 16 bits. The functions raise `ValueError` for tensors whose shapes
or types do not fit together.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from engine.backend import Floats
from engine.weights import fp8
from engine.weights.derived import Derived, Rows
from engine.weights.stored import DTYPES, StoredTensor, TensorSource, narrow, widen

# The rows and columns of weights that share a scale.
Tile = tuple[int, int]
# GPTQ's first format stores each zero point minus one. Some writers subtract from each field, and some from the whole
# packed word, so that a field of 0 borrows from its neighbour.
Lowered = Literal["no", "each", "by word"]

# A sign, two bits of exponent and one of fraction.
_E2M1 = np.array([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
# The two weights of each byte, the low half first.
_E2M1_PAIRS = np.stack([_E2M1[np.arange(256) & 15], _E2M1[np.arange(256) >> 4]], axis=1)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
# Which of a word's eight fields holds each of AWQ's eight outputs.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def require(source: TensorSource, dtypes: Iterable[str], *shape: int) -> None:
    if source.dtype not in dtypes or source.shape != shape:
        raise ValueError(f"it has {source.dtype} {source.shape} where {' or '.join(dtypes)} {shape} belongs")


def unpack(words: NDArray[Any], bits: int, count: int) -> NDArray[np.int16]:
    """The first `count` fields of each row. A row is one stream of bits, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if 8 % bits == 0:
        fields = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=2)
        return fields.reshape(len(data), data.shape[1] * 8 // bits)[:, :count].astype(np.int16)
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    padded = np.pad(data, ((0, 0), (0, 1))).astype(np.uint16)
    pairs = padded[:, byte] | padded[:, byte + 1] << 8
    return np.asarray(pairs >> shift.astype(np.uint16) & (1 << bits) - 1, np.int16)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def as_grid(source: TensorSource) -> Derived:
    """Scales or zeros as a float32 matrix. A scale of one unsigned byte is a power of two."""
    table = {"F8_E4M3": fp8.VALUES, "F8_E8M0": _E8M0, "U8": _E8M0}.get(source.dtype)
    if (table is None and source.dtype not in (*DTYPES, "I8")) or len(source.shape) > 2:
        raise ValueError(f"its scales are {source.dtype} {source.shape}")
    rows, columns = (*source.shape, 1, 1)[:2]

    def read(first: int, end: int) -> Floats:
        data = source.read(first, end).reshape(end - first, columns)
        return widen(data) if table is None else table[data]

    return Derived("F32", (rows, columns), read)


def find_tile(shape: tuple[int, ...], grid: tuple[int, ...], stated: Iterable[Tile]) -> Tile:
    """The scale tile that gives a `grid` of scales: the whole matrix, one row, or a size that the config states."""
    for tile in ((shape[0], shape[1]), (1, shape[1]), *stated):
        if grid == tuple(-(-size // side) for size, side in zip(shape, tile, strict=True)):
            return tile
    raise ValueError(f"no group or block size in config.json gives {grid} scales for {shape} weights")


def scaled(
    codes: Rows, shape: tuple[int, ...], dtype: str, tile: Tile, scales: TensorSource, zeros: TensorSource | None = None
) -> Derived:
    """`scales` and `zeros` are matrices with a value for each tile."""

    def spread(grid: TensorSource, first: int, end: int) -> Floats:
        low = first // tile[0]
        by_row = grid.floats(low, -(-end // tile[0]))[np.arange(first, end) // tile[0] - low]
        return by_row.repeat(tile[1], axis=1)[:, : shape[1]]

    def read(first: int, end: int) -> NDArray[Any]:
        values = codes(first, end).astype(np.float32, copy=False)
        if zeros:
            values = values - spread(zeros, first, end)
        return narrow(values * spread(scales, first, end), dtype)

    return Derived(dtype, shape, read)


def signed_fields(packed: TensorSource, bits: int, count: int) -> Rows:
    """Unpack signed integers as compressed-tensors packs them: along each row, offset by half their range."""
    return lambda first, end: unpack(packed.read(first, end), bits, count) - (1 << bits - 1)


def signed_fields_by_column(packed: TensorSource, bits: int, grid: tuple[int, ...]) -> Derived:
    require(packed, ["I32"], words_for(grid[0], bits), grid[1])

    def read(first: int, end: int) -> Floats:
        # 32 fields fill a whole number of words.
        low = first // 32
        fields = unpack(packed.read(low * bits, -(-end // 32) * bits).T, bits, end - 32 * low).T
        return (fields[first - 32 * low :] - (1 << bits - 1)).astype(np.float32)

    return Derived("F32", grid, read)


def fp4(packed: TensorSource) -> Rows:
    return lambda first, end: _E2M1_PAIRS[packed.read(first, end)].reshape(end - first, 2 * packed.shape[1])


def mxfp4_experts(blocks: TensorSource, scales: TensorSource) -> Derived:
    """From [expert][output][block][16 bytes] to [expert][input][output]. bfloat16 holds every value exactly."""
    experts, outputs, count = scales.shape
    require(scales, ["U8", "F8_E8M0"], experts, outputs, count)
    require(blocks, ["U8"], experts, outputs, count, 16)
    # The two weights for each scale and byte, so that widening is one look-up.
    with np.errstate(over="ignore"):
        table = narrow(_E8M0[:, None, None] * _E2M1_PAIRS, "BF16").view(np.uint32).ravel()

    def read(first: int, end: int) -> NDArray[Any]:
        pairs: NDArray[np.uint32] = table[
            scales.read(first, end).astype(np.uint16)[..., None] << 8 | blocks.read(first, end)
        ]
        return pairs.view(np.uint16).reshape(end - first, outputs, 32 * count).swapaxes(1, 2)

    return Derived("BF16", (experts, 32 * count, outputs), read)


def fp8_experts(codes: TensorSource, scales: TensorSource, stated: Iterable[Tile], dtype: str) -> Derived:
    require(scales, DTYPES, codes.shape[0], *scales.shape[1:3])
    _, rows, columns = codes.shape
    grid = (*scales.shape[1:], 1, 1)[:2]
    tile = find_tile((rows, columns), grid, stated)

    def read(first: int, end: int) -> NDArray[Any]:
        factors = scales.floats(first, end).reshape(end - first, *grid).repeat(tile[0], 1).repeat(tile[1], 2)
        return narrow(fp8.VALUES[codes.read(first, end)] * factors[:, :rows, :columns], dtype)

    return Derived(dtype, codes.shape, read)


def awq(codes: StoredTensor, zeros: StoredTensor, scales: StoredTensor, dtype: str) -> Derived:
    """Codes are [input][output] and zeros [group][output], both with eight outputs to a word."""
    (inputs, words), (groups, _) = codes.shape, scales.shape
    require(codes, ["I32"], inputs, words)
    require(zeros, ["I32"], groups, words)
    require(scales, DTYPES, groups, 8 * words)
    if inputs % groups:
        raise ValueError(f"{inputs} inputs do not make {groups} groups")

    def fields(packed: StoredTensor, first: int, end: int) -> NDArray[Any]:
        block = packed.columns(first // 8, -(-end // 8))
        rows = np.stack([(block >> 4 * field & 15).astype(np.int8) for field in _AWQ_FIELDS], axis=1)
        return rows.reshape(-1, packed.shape[0])[first % 8 :][: end - first]

    def read(first: int, end: int) -> NDArray[Any]:
        by_group = fields(codes, first, end).reshape(end - first, groups, inputs // groups)
        values = (by_group - fields(zeros, first, end)[..., None]) * widen(scales.columns(first, end))[..., None]
        return narrow(values.reshape(end - first, inputs), dtype)

    return Derived(dtype, (8 * words, inputs), read)


def gptq(
    codes: StoredTensor,
    zeros: StoredTensor,
    scales: StoredTensor,
    group_of: StoredTensor | None,
    group_size: int,
    lowered: Lowered,
    dtype: str,
) -> Derived:
    """Codes are [input][output], packed along inputs. Zeros are [group][output], packed along outputs.

    The shapes give the bits, since a config may set them layer by layer.
    """
    (words, outputs), (groups, zero_words) = codes.shape, zeros.shape
    bits = 32 * zero_words // outputs
    if bits not in (2, 3, 4, 8):
        raise ValueError(f"its shapes call for {bits} bits")
    inputs = 32 * words // bits
    require(codes, ["I32"], words_for(inputs, bits), outputs)
    require(zeros, ["I32"], groups, words_for(outputs, bits))
    require(scales, DTYPES, groups, outputs)
    if group_of:
        require(group_of, ["I32", "I64"], inputs)
    else:
        find_tile((1, inputs), (1, groups), [(1, group_size)] if group_size > 0 else [])

    by_word = lowered == "by word" and bits != 3

    def read_zeros(first: int, end: int) -> NDArray[Any]:
        low = first // 32
        packed = zeros.columns(low * bits, -(-end // 32) * bits).T.view(np.uint32)
        if by_word:
            packed = packed + np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
        fields = unpack(packed, bits, end - 32 * low).T[first - 32 * low :]
        return fields if by_word or lowered == "no" else (fields + 1) % (1 << bits)

    def read(first: int, end: int) -> NDArray[Any]:
        order = (
            _read_groups(group_of, groups) if group_of else np.arange(inputs) // (group_size if groups > 1 else inputs)
        )
        values = unpack(codes.columns(first, end), bits, inputs) - read_zeros(first, end).take(order, axis=1)
        return narrow(values * widen(scales.columns(first, end)).take(order, axis=1), dtype)

    if group_of:
        _read_groups(group_of, groups)
    return Derived(dtype, (outputs, inputs), read)


def _read_groups(group_of: TensorSource, groups: int) -> NDArray[Any]:
    """Read and validate `g_idx`, which gives each input's group when a model was quantized in activation order."""
    order = group_of.read()
    if order.min() < 0 or order.max() >= groups:
        raise ValueError(f"it puts an input outside its {groups} groups")
    return order


def regrouped(grid: TensorSource, group_of: TensorSource) -> Derived:
    """Expand a grid with a value for each group into one with a value for each input."""
    _read_groups(group_of, grid.shape[1])
    shape = (grid.shape[0], group_of.count)
    return Derived("F32", shape, lambda first, end: grid.floats(first, end).take(group_of.read(), axis=1))

"""Turn a checkpoint's tensors into panels, one tensor at a time, so that no second copy of the model is ever held."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import machine
from engine.architecture import EMBEDDING, FINAL_NORM, Architecture
from engine.backend import Floats
from engine.cpu.compiler import PANEL, WIDENS_FLOAT16
from engine.cpu.layout import Integers, Matrix, Model, Sizes, aligned_zeros, padded
from engine.cpu.tiles import BFLOAT16_ORDER
from engine.cpu.vectors import LANES
from engine.weights import DTYPES, Stored, widen

# The types by which a tile knows each format.
_AS_SEEN_BY_TILES = {"BF16": np.uint32, "F16": np.uint16, "F32": np.float32}
_SLOT_OF_COLUMN = np.argsort(BFLOAT16_ORDER)


def pack_model(model: Architecture, tensors: dict[str, Stored], report: Callable[[str], None]) -> tuple[Model, Matrix]:
    """The model, and its embedding table, which is the head itself where the two are tied."""
    formats = {stored.dtype for stored in tensors.values() if len(stored.shape) == 2}
    form = formats.pop() if len(formats) == 1 and (WIDENS_FLOAT16 or formats != {"F16"}) else "F32"
    size = sum(stored.count for stored in tensors.values()) * np.dtype(DTYPES[form]).itemsize
    machine.require_memory("the weights need", size, machine.free_memory(), "use a smaller model")
    prefixes = [f"model.layers.{layer}." for layer in range(len(model.windows))]
    packed = 0

    def pack(names: Sequence[str], layers: Sequence[str] = prefixes, interleaved: bool = False) -> Matrix:
        nonlocal packed
        matrix = _pack(tensors, [[layer + name for name in names] for layer in layers], form, interleaved)
        packed += matrix.panels.nbytes
        if size > 2_000_000_000:
            report(f"loaded {min(packed / size, 1):.0%} of the weights")
        return matrix

    def vectors(names: Sequence[str], width: int) -> Floats:
        rows = [widen(tensors[name].read()) for name in names]
        return np.stack([np.pad(row, (0, width - len(row))) for row in rows])

    norms = [f"{p}{name}.weight" for p in prefixes for name in ("input_layernorm", "post_attention_layernorm")]
    head_norms = [f"{p}self_attn.{name}_norm.weight" for p in prefixes for name in "qk"]
    sizes = Sizes(
        layers=len(prefixes),
        hidden=model.hidden,
        heads=model.heads,
        kv_heads=model.kv_heads,
        head_size=model.head_size,
        padded_head=padded(model.head_size, LANES),
        head_norms=model.head_norms,
        epsilon=model.epsilon,
    )
    weights = Model(
        sizes=sizes,
        windows=np.array(model.windows, np.int64),
        norms=vectors([*norms, FINAL_NORM], padded(model.hidden)),
        head_norms=vectors(head_norms, model.head_size) if model.head_norms else np.zeros((1, 1), np.float32),
        qkv=pack(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        mix=pack(["self_attn.o_proj"]),
        gate_up=pack(["mlp.gate_proj", "mlp.up_proj"], interleaved=True),
        down=pack(["mlp.down_proj"]),
        head=pack([model.head.removesuffix(".weight")], [""]),
    )
    return weights, weights.head if model.head == EMBEDDING else pack([EMBEDDING.removesuffix(".weight")], [""])


def look_up(table: Matrix, tokens: Integers) -> Floats:
    """The columns of a packed matrix, as rows."""
    panels, slots = table.panels[0], tokens % PANEL
    if panels.dtype == np.uint32:
        panels, slots = panels.view(np.uint16), _SLOT_OF_COLUMN[slots]
    elif panels.dtype == np.uint16:
        panels = panels.view(np.float16)
    return widen(panels[tokens // PANEL, :, slots])


def _pack(tensors: dict[str, Stored], layers: list[list[str]], form: str, interleaved: bool) -> Matrix:
    """For each layer, the named matrices side by side, or with their panels taking turns."""
    shapes = [tensors[f"{name}.weight"].shape for name in layers[0]]
    columns = sum(padded(shape[0]) for shape in shapes) if interleaved else padded(sum(shape[0] for shape in shapes))
    panels = aligned_zeros((len(layers), columns // PANEL, shapes[0][1], PANEL), DTYPES[form])
    bias = aligned_zeros((len(layers), columns))
    for layer, names in enumerate(layers):
        weights = [tensors[f"{name}.weight"].read() for name in names]
        joined = _join([widen(part) if form == "F32" else part for part in weights], interleaved)
        for slot, column in enumerate(BFLOAT16_ORDER if form == "BF16" else range(PANEL)):
            panels[layer, :, :, slot] = joined[:, column]
        biases = [
            widen(tensors[f"{name}.bias"].read()) if f"{name}.bias" in tensors else np.zeros(shape[0], np.float32)
            for name, shape in zip(names, shapes, strict=True)
        ]
        bias[layer] = _join([part[:, None] for part in biases], interleaved).ravel()
    return Matrix(panels.view(_AS_SEEN_BY_TILES[form]), bias)


def _join(parts: list[NDArray[Any]], interleaved: bool) -> NDArray[Any]:
    """[columns][depth] arrays as one [panel][its columns][depth]."""
    if interleaved:
        return np.stack([_join([part], False) for part in parts], axis=1).reshape(-1, PANEL, parts[0].shape[1])
    whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
    if len(whole) % PANEL:
        whole = np.pad(whole, ((0, -len(whole) % PANEL), (0, 0)))
    return whole.reshape(-1, PANEL, whole.shape[1])

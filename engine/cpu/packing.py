"""Turn a checkpoint's tensors into panels, one tensor at a time, so that no second copy of the model is ever held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import machine
from engine.backend import Floats, Report
from engine.cpu.compiler import PANEL, WIDENS_FLOAT16
from engine.cpu.layout import Integers, PackedModel, Sizes, aligned_zeros, padded
from engine.cpu.linear import RECORD, Linear, Linears
from engine.cpu.tiles import BFLOAT16_ORDER
from engine.cpu.vectors import LANES
from engine.models.spec import ModelSpec, Projection, Weight
from engine.weights.stored import DTYPES, StoredTensor, widen

# The types by which a tile knows each format.
_AS_SEEN_BY_TILES = {"BF16": np.uint32, "F16": np.uint16, "F32": np.float32}
# Loading more bytes than this takes long enough to report on, a fifth at a time.
REPORTED_BYTES = 2_000_000_000


class Panels:
    """One `Linear`'s weights as NumPy sees them, to fill them in or to look an embedding up."""

    def __init__(self, linear: Linear, store: NDArray[Any], form: str) -> None:
        shape, strides = (linear.panels, linear.depth, PANEL), (linear.stride, linear.line, linear.line // PANEL)
        self._weights: NDArray[Any] = np.ndarray(shape, DTYPES[form], store, linear.start, strides)
        self._slot_of_column = np.argsort(BFLOAT16_ORDER if form == "BF16" else range(PANEL))

    def fill(self, matrix: NDArray[Any]) -> None:
        """`matrix` is [column][depth], as a checkpoint has it."""
        matrix = matrix if matrix.dtype == self._weights.dtype else widen(matrix)
        for column, slot in enumerate(self._slot_of_column):
            one_from_each_panel = matrix[column::PANEL]
            self._weights[: len(one_from_each_panel), :, slot] = one_from_each_panel

    def look_up(self, columns: Integers) -> Floats:
        return widen(self._weights[columns // PANEL, :, self._slot_of_column[columns % PANEL]])


def pack_model(spec: ModelSpec, tensors: dict[str, StoredTensor], report: Report) -> tuple[PackedModel, Panels]:
    """The model, and its embedding table, which is the head itself where the two are tied."""
    groups: list[list[Projection]] = []
    for layer in spec.layers:
        attention, mlp = layer.attention, layer.mlp
        groups += [[attention.query], [attention.key], [attention.value], [attention.output]]
        groups += [[mlp.gate, mlp.up], [mlp.down]]
    groups += [[spec.head]] if spec.tied else [[spec.head], [Projection(spec.embedding)]]
    linears, panels = _pack(groups, tensors, report)

    def vectors(weights: Sequence[Weight], width: int) -> Floats:
        rows = [widen(tensors[weight.name].read()) for weight in weights]
        return np.stack([np.pad(row, (0, width - len(row))) for row in rows])

    norms = [norm for layer in spec.layers for norm in (layer.attention_norm, layer.mlp_norm)]
    head_norms = [norm for layer in spec.layers for norm in layer.attention.head_norms]
    attention = spec.layers[0].attention
    queries, keys = (padded(heads * attention.head_size) for heads in (attention.heads, attention.kv_heads))
    sizes = Sizes(
        layers=len(spec.layers),
        hidden=spec.hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        padded_head=padded(attention.head_size, LANES),
        keys_start=queries,
        values_start=queries + keys,
        head_norms=bool(head_norms),
        epsilon=spec.epsilon,
    )
    model = PackedModel(
        sizes=sizes,
        windows=np.array([layer.attention.window for layer in spec.layers], np.int64),
        norms=vectors([*norms, spec.final_norm], padded(spec.hidden)),
        head_norms=vectors(head_norms, attention.head_size) if head_norms else np.zeros((1, 1), np.float32),
        linears=linears,
    )
    return model, panels[-1]


def _pack(
    groups: list[list[Projection]], tensors: dict[str, StoredTensor], report: Report
) -> tuple[Linears, list[Panels]]:
    """A `Linear` for each projection, in order. Those of a group have one shape, and a step reads them side by side."""
    projections = [projection for group in groups for projection in group]
    form_of = {projection: _form(tensors[projection.weight.name]) for projection in projections}
    forms = sorted(set(form_of.values()))
    table, store_bytes = _place(groups, form_of, forms)
    size = sum(store_bytes)
    machine.require_memory("the weights need", size, machine.free_memory(), "use a smaller model")
    stores = tuple(
        aligned_zeros((count,), np.uint8).view(_AS_SEEN_BY_TILES[form])
        for form, count in zip(forms, store_bytes, strict=True)
    )
    biases = aligned_zeros((sum(linear.panels for linear in table) * PANEL,))
    views, packed = [Panels(linear, stores[linear.store], forms[linear.store]) for linear in table], 0
    for projection, linear, panels in zip(projections, table, views, strict=True):
        panels.fill(tensors[projection.weight.name].read())
        if bias := projection.bias:
            biases[linear.bias : linear.bias + bias.shape[0]] = widen(tensors[bias.name].read())
        before, packed = packed, packed + linear.panels * linear.depth * linear.line
        if size > REPORTED_BYTES and 5 * packed // size > 5 * before // size:
            report(f"loaded {packed / size:.0%} of the weights")
    return Linears(np.array(table, RECORD), stores, biases), views


def _form(stored: StoredTensor) -> str:
    """The type that a matrix is kept in. Widening is exact, so this changes no result."""
    return "F32" if stored.dtype == "F16" and not WIDENS_FLOAT16 else stored.dtype


def _place(
    groups: list[list[Projection]], form_of: dict[Projection, str], forms: list[str]
) -> tuple[list[Linear], list[int]]:
    """Where each projection goes, and the size of each store. In a group, those of one type take turns by panel."""
    table: list[Linear] = []
    ends, bias = [0] * len(forms), 0
    for group in groups:
        columns, depth = group[0].weight.shape
        panels, starts = padded(columns) // PANEL, ends.copy()
        stores = [forms.index(form_of[projection]) for projection in group]
        for store in stores:
            line = PANEL * np.dtype(DTYPES[forms[store]]).itemsize
            table.append(Linear(panels, depth, store, starts[store], stores.count(store) * depth * line, line, bias))
            starts[store] += depth * line
            ends[store] += panels * depth * line
            bias += panels * PANEL
    return table, ends

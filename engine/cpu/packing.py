"""Packs a checkpoint's tensors into panels, a slice at a time, so that the model is never in memory twice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import machine
from engine.backend import CannotServe, Report
from engine.cpu import forms, quantizing
from engine.cpu.host import PANEL
from engine.cpu.layout import aligned_zeros, padded
from engine.cpu.linear import RECORD, Linear, Linears
from engine.cpu.quantized import QUANTIZED
from engine.models.spec import DeltaSpec, ExpertsSpec, ModelSpec, Projection, Weight
from engine.weights.stored import Tensors

# Progress is logged, at every fifth, for models larger than this.
REPORTED_BYTES = 2_000_000_000
# About how many weights one thread packs at a time, and the most threads that do so.
SLICE_WEIGHTS, MOST_THREADS = 1 << 21, 4


def choose_forms(spec: ModelSpec, tensors: Tensors, quantize: str | None, report: Report) -> dict[Weight, str]:
    """The form in which each matrix is kept."""
    tables = (spec.embedding, spec.head.weight)
    matrices = [*tables, *(projection.weight for layer in spec.layers for projection in layer.projections)]
    if quantize:
        # An error in the head goes straight into a logit, so it keeps 8 bits, as does the embedding.
        chosen = dict.fromkeys(matrices, quantize.upper()) | dict.fromkeys(tables, "Q8_0")
        return chosen | {weight: tensors[weight.name].dtype for weight in _delicate(spec)}
    stored = {weight: tensors[weight.name] for weight in matrices}
    widened = {weight: each for weight, each in stored.items() if each.in_blocks and each.dtype not in QUANTIZED}
    if widened:
        counts = Counter(each.dtype for each in widened.values())
        which = ", ".join(f"{dtype} ({count} of the matrices)" for dtype, count in sorted(counts.items()))
        before, after = sum(each.nbytes for each in widened.values()), sum(2 * each.count for each in widened.values())
        report(
            f"warning: there is no kernel for {which}, so {before / 1e6:,.0f} MB of weights are widened to"
            f" {after / 1e6:,.0f} MB of float16, which is slower: {', '.join(QUANTIZED)} stay packed"
        )
    return {weight: "F16" if weight in widened else each.dtype for weight, each in stored.items()}


def _delicate(spec: ModelSpec) -> Iterator[Weight]:
    """Small matrices that are never quantized, since an error in one changes the routing or builds up in a state."""
    for layer in spec.layers:
        if isinstance(layer.mlp, ExpertsSpec):
            yield layer.mlp.router.weight
        if isinstance(layer.attention, DeltaSpec):
            yield from (layer.attention.strength.weight, layer.attention.decay.weight)


def pack(
    groups: list[list[Projection]],
    tensors: Tensors,
    form_of: dict[Weight, str],
    threads: int,
    report: Report,
) -> Linears:
    """Load and pack the weights, with a `Linear` for each projection in order. Raises `CannotServe`."""
    table, size, bias_count = _place(groups, form_of)
    machine.require_memory("the weights need", size, machine.free_memory(), "use a smaller model")
    store, biases = aligned_zeros((size,), np.uint8), aligned_zeros((bias_count,))

    def pack_slice(weight: Weight, linear: Linear, first: int, count: int) -> int:
        form, start = form_of[weight], linear.start + first * linear.stride
        shape = (count, forms.panel_bytes(form, linear.depth))
        panels: NDArray[np.uint8] = np.ndarray(shape, np.uint8, store, start, (linear.stride, 1))
        forms.fill(form, panels, _read_as(form, weight.name, tensors, first * PANEL, (first + count) * PANEL))
        return panels.size

    slices = []
    for projection, linear in zip((each for group in groups for each in group), table, strict=True):
        if bias := projection.bias:
            biases[linear.bias : linear.bias + bias.shape[0]] = tensors[bias.name].floats()
        most = max(1, SLICE_WEIGHTS // (PANEL * linear.depth))
        slices += [(projection.weight, linear, i, min(most, linear.panels - i)) for i in range(0, linear.panels, most)]
    packed = 0
    with ThreadPoolExecutor(min(threads, MOST_THREADS)) as pool:
        for done in pool.map(pack_slice, *zip(*slices, strict=True)):
            before, packed = packed, packed + done
            if size > REPORTED_BYTES and 5 * packed // size > 5 * before // size:
                report(f"loaded {packed / size:.0%} of the weights")
    return Linears(np.array(table, RECORD), store, biases)


def _read_as(form: str, name: str, tensors: Tensors, first: int, end: int) -> NDArray[Any]:
    stored = tensors[name]
    if form == stored.dtype:
        return stored.read(first, end)
    rows = stored.floats(first, end)
    try:
        return quantizing.quantize(rows, form) if form in QUANTIZED else quantizing.to_float16(rows)
    except OverflowError:
        way_out = "drop --quantize" if form in QUANTIZED else "download the file again, or use another type"
        raise CannotServe(f"{name} has a weight that is not finite, or too large for {form}: {way_out}") from None


def _place(groups: list[list[Projection]], form_of: dict[Weight, str]) -> tuple[list[Linear], int, int]:
    """Lay out the store. Returns each projection's `Linear`, the store's size in bytes, and the number of biases.

    The projections of a group have the same shape and are read together, so their panels are interleaved.
    """
    table: list[Linear] = []
    end, biases = 0, PANEL
    for group in groups:
        columns, depth = group[0].weight.shape
        panels, start = padded(columns) // PANEL, end
        stride = sum(forms.panel_bytes(form_of[projection.weight], depth) for projection in group)
        for projection in group:
            form, bias = form_of[projection.weight], biases if projection.bias else 0
            addresses = forms.routines(form).product.address, forms.routines(form).look_up.address
            table.append(
                Linear(panels, forms.stored_depth(form, depth), start, stride, bias, *addresses, form in QUANTIZED)
            )
            start += forms.panel_bytes(form, depth)
            biases += panels * PANEL if projection.bias else 0
        end += panels * stride
    return table, end, biases

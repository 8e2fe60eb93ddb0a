"""Converts a step's chunks to the arrays that the kernels read, and allocates the kernels' work buffers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from engine.backend import NO_STATE, Chunk, Floats
from engine.cpu.delta import States
from engine.cpu.experts import ExpertWork, Mixture
from engine.cpu.host import PANEL
from engine.cpu.layout import (
    DELTA_OUTPUT,
    OUTPUT,
    QUERIES,
    Activations,
    PackedModel,
    Sizes,
    StepArrays,
    Work,
    aligned_zeros,
    padded,
)
from engine.cpu.rounding import rounded_words
from engine.cpu.vectors import LANES
from engine.models.spec import ExpertsSpec, ModelSpec, Rope


def lay_out(chunks: Sequence[Chunk], model: PackedModel, ropes: Sequence[Rope]) -> StepArrays:
    positions: list[int] = []
    tables: list[int] = []
    blocks: list[int] = []
    groups: list[tuple[int, int, int, int]] = []
    wanted: list[int] = []
    group_rows, layers = _group_rows(model.sizes), model.layers
    for chunk in chunks:
        first, end = len(positions), len(positions) + len(chunk.tokens)
        starts = range(first, end, group_rows)
        groups += [(row, min(group_rows, end - row), len(groups), len(starts)) for row in starts]
        wanted += range(end - chunk.wanted, end)
        positions += range(chunk.start, chunk.start + len(chunk.tokens))
        tables += [len(blocks)] * len(chunk.tokens)
        blocks += chunk.blocks
    whole_runs = np.zeros((len(layers), 3), np.int64)
    whole_runs[:, 0] = layers["first"] + np.where(layers["recurrent"], DELTA_OUTPUT, OUTPUT) + 1
    whole_runs[:, 2] = len(positions)
    return StepArrays(
        rows=np.arange(len(positions)),
        tokens=np.array([token for chunk in chunks for token in chunk.tokens], np.int64),
        positions=np.array(positions, np.int64),
        tables=np.array(tables, np.int64),
        blocks=np.array(blocks, np.int64),
        groups=np.array(groups, np.int64),
        rotations=np.array([rope.rotations(np.array(positions, np.float32)) for rope in ropes]),
        whole_runs=whole_runs,
        wanted=np.array(wanted, np.int64),
    )


def route_states(chunks: Sequence[Chunk], slots: Floats) -> States:
    table: list[tuple[int, int, int, int, int]] = []
    saves: list[tuple[int, int]] = []
    row, zeros = 0, len(slots) - 1
    for chunk in chunks:
        # The kernels check no bounds.
        if not (NO_STATE <= chunk.state < zeros and all(0 <= slot < zeros for _, slot in chunk.saves)):
            raise IndexError("a state's slot was not allocated")
        source = zeros if chunk.state == NO_STATE else chunk.state
        table.append((row, len(chunk.tokens), source, len(saves), len(saves) + len(chunk.saves)))
        saves += chunk.saves
        row += len(chunk.tokens)
    return States(slots, np.array(table, np.int64), np.array(saves, np.int64).reshape(-1, 2))


def begin_mixture(work: ExpertWork, model: PackedModel, rows: int) -> Mixture:
    depth, most_runs = len(model.layers), min(model.sizes.experts, rows * model.sizes.chosen)
    return Mixture(work, np.empty((depth, most_runs, 3), np.int64), np.empty(depth, np.int64))


def make_work(spec: ModelSpec, model: PackedModel, threads: int, rows: int, wanted: int) -> Work:
    sizes, delta, hidden = model.sizes, model.delta.sizes, padded(spec.hidden)
    queries = _group_rows(sizes) * (sizes.heads // sizes.kv_heads)
    # The scratch that `attention.py` needs for each query: the query, its result, its scores and their sum, padded.
    for_attention = queries * (2 * sizes.padded_head + padded(spec.context) + 4 * LANES)
    for_delta = delta.head_state + delta.channels + delta.padded_value
    # The last head is read in whole vectors.
    qkv = max(sizes.values_start + padded(sizes.kv_heads * sizes.head_size) + LANES, delta.row_width)
    return Work(
        residual=aligned_zeros((rows, hidden)),
        update=aligned_zeros((rows if sizes.output_norms else 0, hidden)),
        normed=_activations(rows, hidden),
        qkv=aligned_zeros((rows, qkv)),
        attended=_activations(rows, padded(sizes.heads * sizes.head_size)),
        recalled=_activations(rows, padded(delta.key_heads * delta.sharing * delta.value_size)),
        inner=_activations(rows, _inner_width(spec, of_experts=False)),
        logits=aligned_zeros((wanted, padded(spec.vocabulary) | LANES)),
        scratch=aligned_zeros((threads, max(for_attention, for_delta, 2 * PANEL * rows))),
    )


def make_expert_work(spec: ModelSpec, sizes: Sizes, rows: int) -> ExpertWork:
    picks, hidden = rows * sizes.chosen, padded(spec.hidden)
    return ExpertWork(
        scores=aligned_zeros((rows, padded(sizes.experts))),
        picked=aligned_zeros((rows, sizes.chosen), np.int64),
        places=aligned_zeros((rows, sizes.chosen), np.int64),
        weights=aligned_zeros((rows, sizes.chosen)),
        tally=aligned_zeros((sizes.experts,), np.int64),
        inputs=_activations(picks, hidden),
        inner=_activations(picks, _inner_width(spec, of_experts=True)),
        outputs=aligned_zeros((picks, hidden)),
    )


def most_items(work: Work, expert_work: ExpertWork, model: PackedModel, rows: int) -> int:
    """The most items that any one phase can have."""
    sizes = model.sizes
    panels = max(
        each.shape[1] for each in (work.qkv, work.residual, work.inner.floats, work.logits, expert_work.scores)
    )
    for_experts = min(sizes.experts, rows * sizes.chosen) * max(expert_work.inner.floats.shape[1], padded(sizes.hidden))
    by_row = max(sizes.kv_heads, sizes.chosen, model.delta.sizes.key_heads)
    return max(panels // PANEL, for_experts // PANEL, rows * by_row)


def _group_rows(sizes: Sizes) -> int:
    return max(1, QUERIES // (sizes.heads // sizes.kv_heads))


def _inner_width(spec: ModelSpec, of_experts: bool) -> int:
    widths = (layer.mlp.inner for layer in spec.layers if isinstance(layer.mlp, ExpertsSpec) == of_experts)
    # An odd number of vectors, so that rows do not all map to the same CPU cache sets.
    return padded(max(widths, default=0)) | LANES


def _activations(rows: int, width: int) -> Activations:
    return Activations(aligned_zeros((rows, width)), aligned_zeros((rows, rounded_words(1, width)), np.int32))

"""The CPU kernels behind the back-end interface."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine import machine
from engine.backend import BLOCK, CPU_CAPABILITIES, CPU_SIZING, Chunk, Floats, Report
from engine.cpu.compiler import cache_fault
from engine.cpu.crew import Crew
from engine.cpu.forms import routines
from engine.cpu.host import PANEL
from engine.cpu.layout import QUERIES, StepArrays, Work, aligned_zeros, padded
from engine.cpu.packing import choose_forms, pack_model
from engine.cpu.rounding import rounded_words
from engine.cpu.step import OTHER_PHASES, PHASES_PER_LAYER, run_step
from engine.cpu.vectors import LANES
from engine.models.spec import ModelSpec
from engine.weights.stored import Tensors


class KernelBackend:
    name = "kernels"
    device = "cpu"
    capabilities = CPU_CAPABILITIES._replace(batch_invariant=True)
    sizing = replace(CPU_SIZING, short_step_tokens=64)
    compiles_on_first_step = True
    state_bytes = 0

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        threads: int,
        report: Report,
        quantize: str | None = None,
        cache_dtype: str = "float32",
    ) -> None:
        """`spec` has passed `check_spec`. Raises `CannotServe` if the weights do not fit in memory or in their form."""
        forms = choose_forms(spec, tensors, quantize, report)
        self._model = pack_model(spec, tensors, forms, threads, report)
        self._routines = [routines(form) for form in set(forms.values())]
        self._cache_type = np.dtype(np.uint16 if cache_dtype == "float16" else np.float32)
        self._rope, self._inner = spec.layers[0].attention.rope, spec.layers[0].mlp.inner
        sizes = self._model.sizes
        self.vocabulary_size = spec.vocabulary
        self.context = spec.context
        self.cache_bytes_per_token = sizes.layers * sizes.kv_heads * 2 * sizes.padded_head * self._cache_type.itemsize
        self._group_rows = max(1, QUERIES // (sizes.heads // sizes.kv_heads))
        # The last head is read in whole vectors.
        self._qkv_width = sizes.values_start + padded(sizes.kv_heads * sizes.head_size) + LANES
        self._most_panels = padded(max(self._qkv_width, spec.hidden, self._inner, spec.vocabulary)) // PANEL
        self._crew = Crew(threads)
        self._work = self._make_work(1, 1)
        self._report, self._has_run = report, False

    def free_memory(self) -> int:
        return machine.free_memory()

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._cache = aligned_zeros((blocks * BLOCK * self.cache_bytes_per_token,), np.uint8).view(self._cache_type)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """The logits are a view that the next call overwrites."""
        batch = self._make_batch(chunks)
        rows, wanted = len(batch.positions), len(batch.wanted)
        if rows > len(self._work.residual) or wanted > len(self._work.logits):
            self._work = self._make_work(max(rows, len(self._work.residual)), max(wanted, len(self._work.logits)))
        work, threads, sizes = self._work, self._crew.threads, self._model.sizes
        board = self._crew.board(
            sizes.layers * PHASES_PER_LAYER + OTHER_PHASES, max(self._most_panels, rows * sizes.kv_heads)
        )
        every_row = np.arange(rows)
        self._crew.run(
            lambda thread: run_step(thread, threads, board, self._model, batch, work, self._cache, every_row)
        )
        if not self._has_run:
            compiled = [run_step, *(part for each in self._routines for part in (each.product, each.look_up))]
            if fault := next(filter(None, map(cache_fault, compiled)), None):
                self._report(f"warning: {fault}")
        self._has_run = True
        return work.logits[:wanted, : self.vocabulary_size]

    def _make_batch(self, chunks: Sequence[Chunk]) -> StepArrays:
        positions: list[int] = []
        tables: list[int] = []
        blocks: list[int] = []
        groups: list[tuple[int, int, int, int]] = []
        wanted: list[int] = []
        for chunk in chunks:
            first, end = len(positions), len(positions) + len(chunk.tokens)
            starts = range(first, end, self._group_rows)
            groups += [(row, min(self._group_rows, end - row), len(groups), len(starts)) for row in starts]
            wanted += range(end - chunk.wanted, end)
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            tables += [len(blocks)] * len(chunk.tokens)
            blocks += chunk.blocks
        tokens = [token for chunk in chunks for token in chunk.tokens]
        # The kernels check no bounds.
        if not 0 <= min(tokens) <= max(tokens) < self.vocabulary_size:
            raise IndexError("a token is outside the vocabulary")
        return StepArrays(
            tokens=np.array(tokens, np.int64),
            positions=np.array(positions, np.int64),
            tables=np.array(tables, np.int64),
            blocks=np.array(blocks, np.int64),
            groups=np.array(groups, np.int64),
            rotations=self._rope.rotations(np.array(positions, np.float32)),
            wanted=np.array(wanted, np.int64),
        )

    def _make_work(self, rows: int, wanted: int) -> Work:
        sizes = self._model.sizes
        queries = self._group_rows * (sizes.heads // sizes.kv_heads)
        # As `attention.py` divides it: for each query, itself, its result, its scores and their sum, with overhangs.
        for_attention = queries * (2 * sizes.padded_head + padded(self.context) + 4 * LANES)
        deepest = max(sizes.hidden, sizes.heads * sizes.head_size)
        return Work(
            residual=aligned_zeros((rows, padded(sizes.hidden))),
            normed=aligned_zeros((rows, padded(sizes.hidden))),
            qkv=aligned_zeros((rows, self._qkv_width)),
            attended=aligned_zeros((rows, padded(sizes.heads * sizes.head_size))),
            # A vector wider than needed, so that rows do not fall in the same cache sets.
            inner=aligned_zeros((rows, padded(self._inner) | LANES)),
            logits=aligned_zeros((wanted, padded(self.vocabulary_size) | LANES)),
            rounded=aligned_zeros((rounded_words(rows, deepest),), np.int32),
            rounded_inner=aligned_zeros((rounded_words(rows, self._inner),), np.int32),
            scratch=aligned_zeros((self._crew.threads, max(for_attention, 2 * PANEL * rows))),
        )

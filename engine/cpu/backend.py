"""`Backend`, implemented with the CPU kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from engine import machine
from engine.backend import BLOCK, CPU_CAPABILITIES, CPU_SIZING, Chunk, Floats, Report
from engine.cpu.batch import begin_mixture, lay_out, make_expert_work, make_work, most_items, route_states
from engine.cpu.compiler import cache_fault
from engine.cpu.crew import Crew
from engine.cpu.forms import routines
from engine.cpu.layout import aligned_zeros
from engine.cpu.model import distinct_ropes, pack_model
from engine.cpu.packing import choose_forms
from engine.cpu.step import MOST_PHASES_PER_LAYER, OTHER_PHASES, run_step
from engine.models.spec import ModelSpec
from engine.weights.stored import Tensors


class KernelBackend:
    name = "kernels"
    device = "cpu"
    capabilities = CPU_CAPABILITIES._replace(batch_invariant=True)
    sizing = replace(CPU_SIZING, short_step_tokens=64)
    compiles_on_first_step = True

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        threads: int,
        report: Report,
        quantize: str | None = None,
        cache_dtype: str = "float32",
    ) -> None:
        """Load the weights. `spec` must have passed `check_spec`. Raises `CannotServe` if they do not fit."""
        forms = choose_forms(spec, tensors, quantize, report)
        self._model = pack_model(spec, tensors, forms, threads, report)
        self._routines = [routines(form) for form in set(forms.values())]
        self._cache_type = np.dtype(np.uint16 if cache_dtype == "float16" else np.float32)
        self._spec, self._ropes = spec, distinct_ropes(spec)
        sizes, delta = self._model.sizes, self._model.delta.sizes
        self.vocabulary_size = spec.vocabulary
        self.context = spec.context
        cached_numbers = sizes.cached_layers * sizes.kv_heads * 2 * sizes.padded_head
        self.cache_bytes_per_token = cached_numbers * self._cache_type.itemsize
        self.state_bytes = 4 * delta.layers * delta.key_heads * delta.head_state
        if sizes.experts:
            # With experts, each extra token reads more weights, so drafts and short steps are not cheap.
            self.capabilities, self.sizing = self.capabilities._replace(cheap_rows=2), CPU_SIZING
        self._crew = Crew(threads)
        self._make_room(1, 1)
        self._report, self._has_run = report, False

    def free_memory(self) -> int:
        return machine.free_memory()

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._cache = aligned_zeros((blocks * BLOCK * self.cache_bytes_per_token,), np.uint8).view(self._cache_type)
        self._states = aligned_zeros((states + 1, self.state_bytes // 4))

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        """As `Backend.forward`. The logits are a view that the next call overwrites."""
        model, batch = self._model, lay_out(chunks, self._model, self._ropes)
        # The kernels check no bounds.
        if not 0 <= batch.tokens.min() <= batch.tokens.max() < self.vocabulary_size:
            raise IndexError("a token is outside the vocabulary")
        rows, wanted = len(batch.rows), len(batch.wanted)
        if rows > len(self._work.residual) or wanted > len(self._work.logits):
            self._make_room(max(rows, len(self._work.residual)), max(wanted, len(self._work.logits)))
        states = route_states(chunks, self._states) if self.state_bytes else None
        mixture = begin_mixture(self._expert_work, model, rows) if model.sizes.experts else None
        arguments = model, batch, self._work, self._cache, states, mixture
        phases, threads = len(model.layers) * MOST_PHASES_PER_LAYER + OTHER_PHASES, self._crew.threads
        board = self._crew.board(phases, self._most_items)
        self._crew.run(lambda thread: run_step(thread, threads, board, *arguments))
        if not self._has_run:
            compiled = [run_step, *(part for each in self._routines for part in (each.product, each.look_up))]
            if fault := next(filter(None, map(cache_fault, compiled)), None):
                self._report(f"warning: {fault}")
        self._has_run = True
        return self._work.logits[:wanted, : self.vocabulary_size]

    def _make_room(self, rows: int, wanted: int) -> None:
        self._work = make_work(self._spec, self._model, self._crew.threads, rows, wanted)
        self._expert_work = make_expert_work(self._spec, self._model.sizes, rows)
        self._most_items = most_items(self._work, self._expert_work, self._model, rows)

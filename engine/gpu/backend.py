"""The Triton kernels behind the back-end interface. A step is one transfer up, the model, sampling, and one down."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from engine import machine
from engine.backend import BLOCK, GPU_CAPABILITIES, GPU_SIZING, Chunk, Floats, Report, blocks_for
from engine.choosing import SamplingResult, SamplingTask, choose_on_host
from engine.gpu import sampling
from engine.gpu.attention import tile_rows
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.checks import LONG, check_sampling, require_close
from engine.gpu.graphs import Graphs
from engine.gpu.model import DeviceModel
from engine.gpu.results import read_results
from engine.gpu.sampling import BATCH_PICKS, make_batches
from engine.gpu.staging import Arrays, Staging, Tensors

# The most that sampling holds at once for each logit of a `SamplingBatch`, most of it for sorting.
SAMPLING_BYTES = 80
# For the graphs, cuBLAS's workspaces, and what the allocator loses to fragments.
SPARE_BYTES = 1 << 30


class _NoGraphs(Exception):
    pass


class TritonBackend:
    name = "triton"
    capabilities = GPU_CAPABILITIES
    # `free_memory` has already set aside what a step needs.
    sizing = replace(GPU_SIZING, cache_share=1)
    compiles_on_first_step = False
    state_bytes = 0

    def __init__(self, model: DeviceModel, step_tokens: int, max_running: int, report: Report) -> None:
        spec, attention = model.spec, model.spec.layers[0].attention
        if (index := torch.device(model.device).index) is not None:
            # Triton's launches, streams and graphs all go to the current device.
            torch.cuda.set_device(index)
        self.device, self.vocabulary_size, self.context = model.device, spec.vocabulary, spec.context
        cached_numbers = len(spec.layers) * 2 * attention.kv_heads * attention.head_size
        self.cache_bytes_per_token = cached_numbers * model.dtype.itemsize
        self._model, self._report, self._tile_rows = model, report, tile_rows(attention)
        # Room for a draft beside each decoded token.
        self._decode_rows = 2 * max_running
        self._step_rows = step_tokens + self._decode_rows
        # Enough for a mask and a full block table on every row.
        each = spec.vocabulary // 8 + 4 * blocks_for(spec.context)
        self._staging = Staging((1 << 20) + self._decode_rows * each, model.device)
        self._graphs: Graphs | None = None
        self._samples_on_device = True
        try:
            check_sampling(self._choose_from, spec.vocabulary, model.device, model.dtype)
        except Exception as error:
            self._samples_on_device = False
            report(f"warning: sampling on the device failed its check ({first_line(error)}), so the host will sample")

    def free_memory(self) -> int:
        spec = self._model.spec
        attention, mlp = spec.layers[0].attention, spec.layers[0].mlp
        row = spec.vocabulary + 5 * mlp.inner + 6 * spec.hidden + 24 * attention.heads * attention.head_size
        step = self._step_rows * row * self._model.dtype.itemsize + BATCH_PICKS * spec.vocabulary * SAMPLING_BYTES
        return max(0, free_on(self.device) - step - SPARE_BYTES)

    def allocate(self, blocks: int, states: int = 0) -> None:
        """Also records the graphs, which hold the cache's address."""
        self._graphs = None
        self._model.allocate(blocks)
        try:
            self._graphs = self._record_graphs(min(LONG, self.context, blocks * BLOCK))
        except _NoGraphs as error:
            self._report(f"warning: CUDA graphs failed their check ({error}), so decoding will be slower")

    def follow(self, chunks: Sequence[Chunk]) -> None:
        """Another rank's part in the leader's `forward` or `choose`: run the model, and fetch nothing."""
        self._run(chunks, [])

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        logits, _ = self._run(chunks, [])
        return logits.float().cpu().numpy()

    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        if not self._samples_on_device:
            return choose_on_host(self.forward(chunks), tasks)
        batches = make_batches(tasks, self.vocabulary_size)
        logits, sent = self._run(chunks, [picks.arrays for picks in batches])
        return read_results(sampling.choose(logits, batches, sent).cpu().numpy(), tasks, batches)

    def _choose_from(self, logits: Tensor, tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        batches = make_batches(tasks, self.vocabulary_size)
        sent = self._staging.send([picks.arrays for picks in batches])
        return read_results(sampling.choose(logits, batches, sent).cpu().numpy(), tasks, batches)

    def _run(self, chunks: Sequence[Chunk], extras: list[Arrays]) -> tuple[Tensor, list[Tensors]]:
        """The wanted logits, and the extras, which travel to the device with the chunks."""
        size = self._graphs.size_for(chunks) if self._graphs else 0
        batch, sent = self._stage(chunks, size, extras)
        if self._graphs and size and self._staging.holds(batch.tokens):
            logits = self._graphs.replay(size)
        else:
            logits = self._model.run(batch)
        return logits[: sum(chunk.wanted for chunk in chunks)], sent

    def _stage(self, chunks: Sequence[Chunk], size: int, extras: list[Arrays]) -> tuple[StepTensors, list[Tensors]]:
        fields, *sent = self._staging.send([lay_out(chunks, self._tile_rows, size), *extras])
        return StepTensors(**fields), sent

    def _record_graphs(self, length: int) -> Graphs:
        """Record each size on one batch, then compare its replay with an eager run on another."""
        with self._on_every_rank():
            graphs = Graphs(self._model, self._decode_rows)
        tokens, blocks = [(7 * index + 3) % self.vocabulary_size for index in range(length)], range(blocks_for(length))
        self._model.run(self._stage([Chunk(tokens, 0, blocks, 0)], 0, [])[0])
        # Largest first, so that the others fit in its memory.
        for size in reversed(graphs.sizes):
            with self._on_every_rank():
                graphs.record(self._stage([Chunk(tokens[:1], 0, blocks[:1], 1)], size, [])[0])
            positions = [(length - 1 - row) % length for row in range(size)]
            batch, _ = self._stage([Chunk([tokens[p]], p, blocks, 1) for p in positions], size, [])
            want = self._model.run(batch)
            with self._on_every_rank():
                got = graphs.replay(size)
                # Logits that are not finite in both are a matter for each request, not for start-up.
                require_close(f"a replay of {size} rows", got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0))
        return graphs

    @contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """A failure on one rank is raised on all, so none goes on to a collective that the others skip."""
        cause = None
        try:
            yield
        except Exception as error:
            cause = first_line(error)
        if not self._model.ranks.all_agree(cause is None):
            raise _NoGraphs(cause or "on another rank")


def first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def free_on(device: str) -> int:
    if device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

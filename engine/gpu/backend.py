"""`Backend`, implemented with the Triton kernels. A step is one upload, the model, sampling, and one download."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from engine import machine
from engine.backend import BLOCK, GPU_CAPABILITIES, GPU_SIZING, Chunk, Floats, Report, blocks_for, one_line
from engine.choosing import Launched, SamplingResult, SamplingTask, choose_on_host
from engine.gpu.attention import tile_rows
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.checks import LONG, Mismatch, check_sampling, require_close, same_result
from engine.gpu.graphs import Graphs
from engine.gpu.model import DeviceModel
from engine.gpu.sampling import DeviceSampler
from engine.gpu.staging import Staging
from engine.interface import Constraint, Sampling, Scoring
from engine.models.spec import ExpertsSpec, MlpSpec

# Reserved for CUDA graphs, cuBLAS's workspaces and the allocator's fragmentation.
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
        spec, attention = model.spec, model.spec.attentions[0]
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
        # Enough for a full block table on every row.
        self._staging = Staging((1 << 20) + self._decode_rows * 4 * blocks_for(spec.context), model.device)
        self._graphs: Graphs | None = None
        # None on ranks other than 0, which never sample, and when the device's sampler fails its check.
        self._sampler = self._checked_sampler(max_running) if model.ranks.rank == 0 else None
        self.overlaps = False

    def free_memory(self) -> int:
        spec = self._model.spec
        attention, mlp = spec.attentions[0], max(_mlp_numbers(layer.mlp, spec.hidden) for layer in spec.layers)
        row = spec.vocabulary + mlp + 6 * spec.hidden + 24 * attention.heads * attention.head_size
        sampling = DeviceSampler.step_bytes(self._step_rows, spec.vocabulary)
        step = self._step_rows * row * self._model.dtype.itemsize + sampling
        return max(0, free_on(self.device) - step - SPARE_BYTES)

    def allocate(self, blocks: int, states: int = 0) -> None:
        """Allocate the KV cache, and then capture the CUDA graphs, which hold its address."""
        self._graphs = None
        self._model.allocate(blocks)
        try:
            self._graphs = self._record_graphs(min(LONG, self.context, blocks * BLOCK))
        except _NoGraphs as error:
            self._report(f"warning: CUDA graphs failed their check ({error}), so decoding will be slower")
        # Overlap needs a single rank, because a token that is passed on within the device would not reach the others.
        self.overlaps = self._sampler is not None and self._model.ranks.size == 1 and self._can_overlap()

    def follow(self, chunks: Sequence[Chunk]) -> None:
        """Run a follower rank's part of the leader's `forward` or `choose`, without downloading anything."""
        self._run(chunks)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        return self._run(chunks).float().cpu().numpy()

    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        if self._sampler is None:
            return choose_on_host(self.forward(chunks), tasks)
        return self.launch(chunks, tasks).results()

    def launch(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> Launched:
        assert self._sampler is not None
        # The model goes first, so that the host packs the tasks while it runs.
        return self._sampler.launch(self._run(chunks, tasks), tasks)

    def _run(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask] = ()) -> Tensor:
        """Run the model, and return the wanted logits.

        Only the chunks decide whether a graph is used, so ranks agree.
        """
        size = self._graphs.size_for(chunks) if self._graphs else 0
        batch = self._stage(chunks, size, tasks)
        if self._graphs and size and self._staging.holds(batch.tokens):
            logits = self._graphs.replay(size)
        else:
            logits = self._model.run(batch)
        return logits[: sum(chunk.wanted for chunk in chunks)]

    def _stage(self, chunks: Sequence[Chunk], size: int, tasks: Sequence[SamplingTask] = ()) -> StepTensors:
        feeding = self._sampler.feeding(chunks, tasks) if self._sampler else {}
        fields, fed = self._staging.send([lay_out(chunks, self._tile_rows, size), feeding])
        if self._sampler and fed:
            self._sampler.feed(fields["tokens"], fed)
        return StepTensors(**fields)

    def _checked_sampler(self, max_running: int) -> DeviceSampler | None:
        try:
            sampler = DeviceSampler(self.vocabulary_size, max_running, self.device)
            check_sampling(sampler.choose, self.vocabulary_size, self.device, self._model.dtype)
        except Exception as error:
            cause = one_line(error)
            self._report(f"warning: sampling on the device failed its check ({cause}), so the host will sample")
            return None
        return sampler

    def _can_overlap(self) -> bool:
        """Check that an overlapped step gives the same result as the same step given its token by the host."""
        sampling, scoring = Sampling(presence_penalty=-3, seed=1), Scoring(output=True)

        def step(tokens: list[int], fed: int | None = None) -> Launched:
            task = SamplingTask(1, (), tokens, 0, (Constraint(banned=(0,)),), 1, sampling, scoring, fed=fed)
            return self.launch([Chunk(tokens[-1:], len(tokens) - 1, [0], 1)], [task])

        try:
            first, behind = step([0]), step([0, 0], fed=0)
            tokens = first.results()[0].tokens
            if tokens and not same_result(behind.results()[0], step([0, *tokens]).results()[0]):
                raise Mismatch("a token that was fed on the device gave another result")
        except Exception as error:
            self._report(f"warning: overlapping steps failed its check ({one_line(error)}), so each will wait")
            return False
        return True

    def _record_graphs(self, length: int) -> Graphs:
        """Capture a graph of each size, and check it against an eager run on a different batch. Raises `_NoGraphs`."""
        with self._on_every_rank():
            graphs = Graphs(self._model, self._decode_rows)
        tokens, blocks = [(7 * index + 3) % self.vocabulary_size for index in range(length)], range(blocks_for(length))
        self._model.run(self._stage([Chunk(tokens, 0, blocks, 0)], 0))
        # Largest first, so that the others fit in its memory.
        for size in reversed(graphs.sizes):
            with self._on_every_rank():
                graphs.record(self._stage([Chunk(tokens[:1], 0, blocks[:1], 1)], size))
            positions = [(length - 1 - row) % length for row in range(size)]
            batch = self._stage([Chunk([tokens[p]], p, blocks, 1) for p in positions], size)
            want = self._model.run(batch)
            with self._on_every_rank():
                got = graphs.replay(size)
                # Non-finite logits that both runs give will fail the requests that meet them, and need not fail here.
                require_close(f"a replay of {size} rows", got.nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0))
        return graphs

    @contextmanager
    def _on_every_rank(self) -> Iterator[None]:
        """A failure on one rank is raised on all, so none goes on to a collective that the others skip."""
        cause = None
        try:
            yield
        except Exception as error:
            cause = one_line(error)
        if not self._model.ranks.all_agree(cause is None):
            raise _NoGraphs(cause or "on another rank")


def _mlp_numbers(mlp: MlpSpec | ExpertsSpec, hidden: int) -> int:
    """The most activations that an MLP holds for one row. A chosen expert adds its result, and room in every list."""
    if isinstance(mlp, ExpertsSpec):
        return mlp.chosen * (5 * mlp.inner + hidden + 2 * len(mlp.experts))
    return 5 * mlp.inner


def free_on(device: str) -> int:
    if device == "cpu":
        return machine.free_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

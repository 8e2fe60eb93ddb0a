"""Decode steps as CUDA graphs, which replace about ten launches a layer with one a step.

A graph replays fixed addresses and shapes. So a step is padded to the next captured size, its arrays come first in the
staging buffer, and its logits go to one buffer that all sizes share. Only `Recorder` needs a GPU.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from engine.backend import Chunk
from engine.gpu.batch import SHORT_CHUNK, StepTensors
from engine.gpu.model import DeviceModel

SIZES = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 513, 64))

Run = Callable[[], object]


class Recorder:
    """Captures graphs. They share one memory pool, since they never run at once and leave no result in it."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def record(self, run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Compiling a kernel and making cuBLAS's workspace for this stream cannot be recorded, so they come first.
            run()
            # In the default mode, a call by any other thread, such as NCCL's watchdog, would spoil the recording.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
                run()
        torch.cuda.synchronize()
        return graph.replay


class Graphs:
    def __init__(self, model: DeviceModel, most_rows: int) -> None:
        self.sizes = SIZES[: 1 + sum(size < most_rows for size in SIZES)]
        self._model, self._recorder = model, Recorder()
        self._logits = torch.empty(self.sizes[-1], model.spec.vocabulary, dtype=model.dtype, device=model.device)
        self._replays: dict[int, Run] = {}

    def size_for(self, chunks: Sequence[Chunk]) -> int:
        """How many rows to pad the step to, or 0 if no graph can run it."""
        counts = [len(chunk.tokens) for chunk in chunks]
        rows = sum(counts)
        return next((size for size in self.sizes if size >= rows), 0) if max(counts) <= SHORT_CHUNK else 0

    def record(self, batch: StepTensors) -> None:
        size = len(batch.tokens)
        self._replays[size] = self._recorder.record(partial(self._model.run, batch, self._logits[:size]))
        # Erase the logits of the capture's runs, so that a replay that does nothing fails its check.
        self._logits.fill_(torch.nan)

    def replay(self, size: int) -> Tensor:
        """Run the batch that was last staged. The next call overwrites the logits."""
        self._replays[size]()
        return self._logits[:size]

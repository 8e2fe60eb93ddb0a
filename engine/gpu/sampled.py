"""Sampling on the device for the torch back end, which would otherwise send every row of logits to the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from engine.backend import Backend, Chunk, Floats, Report, one_line
from engine.choosing import SamplingResult, SamplingTask


class KeepsLogits(Backend, Protocol):
    logits_dtype: torch.dtype

    def logits(self, chunks: Sequence[Chunk]) -> Tensor:
        """As `forward`, but the logits stay on the device."""


class SampledOnDevice:
    """Wraps a back end to make it a `Chooser`. Raises if the sampler cannot be built, or fails its check."""

    def __init__(self, own: KeepsLogits, max_running: int) -> None:
        # Imported late because they need Triton, which the torch back end does not require.
        from engine.gpu.checks import check_sampling
        from engine.gpu.sampling import DeviceSampler

        self._own, self._sampler = own, DeviceSampler(own.vocabulary_size, max_running, own.device)
        check_sampling(self._sampler.choose, own.vocabulary_size, own.device, own.logits_dtype)
        self.name, self.device, self.capabilities, self.sizing = own.name, own.device, own.capabilities, own.sizing
        self.compiles_on_first_step, self.vocabulary_size = own.compiles_on_first_step, own.vocabulary_size
        self.context, self.cache_bytes_per_token = own.context, own.cache_bytes_per_token
        self.state_bytes = own.state_bytes
        # Room for a draft beside each decoded token.
        self._step_bytes = DeviceSampler.step_bytes(2 * max_running, own.vocabulary_size)

    def free_memory(self) -> int:
        return max(0, self._own.free_memory() - self._step_bytes)

    def allocate(self, blocks: int, states: int = 0) -> None:
        self._own.allocate(blocks, states)

    def forward(self, chunks: Sequence[Chunk]) -> Floats:
        return self._own.forward(chunks)

    def choose(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        return self._sampler.choose(self._own.logits(chunks).contiguous(), tasks)


def sampled_on_device(own: KeepsLogits, max_running: int, report: Report) -> Backend:
    """Wrap `own` so that it samples on the device. If that fails, log why and return `own` unchanged."""
    try:
        return SampledOnDevice(own, max_running)
    except Exception as error:
        cause = one_line(error)
        report(f"warning: sampling on the device failed its check ({cause}), so the host will sample")
        return own

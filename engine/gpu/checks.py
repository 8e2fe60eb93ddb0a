"""Start-up checks of the fast paths against the plain ones, on this device and in this model's shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.backend import BLOCK, Chunk, blocks_for
from engine.choosing import SamplingResult, SamplingTask, choose_on_host
from engine.gpu import attention, fused, plain
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.model import make_rotations
from engine.gpu.sampling import settings_to_check
from engine.interface import Constraint, Scoring
from engine.models.spec import ModelSpec

# Rounding to bfloat16 leaves a row wrong by under 0.01 of its length. A wrong index leaves it wrong by about 1.
TOLERANCE = 0.03
# Long enough to be split, and a window that cuts it short.
LONG, NARROW_WINDOW = 300, 40


class Mismatch(Exception):
    """A fast path does not compute what the plain one does."""


def require_close(what: str, got: Tensor, want: Tensor) -> None:
    """Row by row, so that one wrong row cannot hide among many. NaN never passes."""
    got, want = got.float(), want.float()
    if not ((got - want).norm(dim=-1) <= TOLERANCE * want.norm(dim=-1)).all():
        raise Mismatch(f"{what} differs from the plain path")


def check_kernels(model: ModelSpec, device: str, dtype: torch.dtype) -> None:
    """Needs no weights, so it can come before they are loaded. It also compiles every kernel that serving uses."""
    spec, inner = model.layers[0].attention, model.layers[0].mlp.inner
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    # A prompt's start, a later part of one, a long decode, a draft, and a first token.
    spans = [(0, 19), (70, 37), (LONG - 1, 1), (BLOCK - 1, 2), (0, 1)]
    sizes = [blocks_for(start + count) for start, count in spans]
    tables = torch.randperm(sum(sizes), generator=generator).split(sizes)
    chunks = [Chunk([0] * n, start, table.tolist(), 0) for (start, n), table in zip(spans, tables, strict=True)]
    arrays = lay_out(chunks, attention.tile_rows(spec))
    batch = StepTensors(**{name: torch.from_numpy(array).to(device) for name, array in arrays.items()})
    rows = len(batch.tokens)

    residual, update, weight = random(rows, model.hidden), random(rows, model.hidden), random(model.hidden)
    total = residual.float() + update.float()
    normed = fused.add_and_norm(residual, update, weight, model.epsilon)
    require_close("the norm kernel", normed, plain.norm(total, weight, model.epsilon))
    require_close("the norm kernel's residual", residual, total)
    joined = random(rows, 2 * inner)
    require_close("the SiLU kernel", fused.gate(joined), plain.gate(joined))

    qkv = random(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
    cache = random(2, sum(sizes), spec.kv_heads, BLOCK, spec.head_size)
    rotations = make_rotations(spec.rope, LONG).to(device)
    norms = random(2, spec.head_size) if spec.head_norms else None
    plain_cache = cache.clone()
    queries = plain.rotate_and_cache(spec, qkv, plain_cache, chunks, rotations, norms, model.epsilon)
    fused.rotate_and_cache(spec, qkv, cache, batch, rotations, norms, model.epsilon)
    require_close("the RoPE kernel's cache", cache, plain_cache)
    turned = qkv.view(rows, -1, spec.head_size)[:, : spec.heads]
    require_close("the RoPE kernel", turned, queries)
    for windowed in (replace(spec, window=LONG), replace(spec, window=NARROW_WINDOW)):
        want = plain.attend(windowed, turned.float(), cache, chunks)
        require_close("Triton attention", attention.attend(windowed, qkv, cache, batch), want)


def check_sampling(
    choose: Callable[[Tensor, Sequence[SamplingTask]], list[SamplingResult]],
    vocabulary: int,
    device: str,
    dtype: torch.dtype,
) -> None:
    random = np.random.default_rng(0)
    tokens = random.integers(vocabulary, size=12).tolist()
    mask = b"\xff" + random.bytes(vocabulary // 8)
    constraints = [Constraint(), Constraint(mask, banned=(tokens[1],), bias=((tokens[2], 2.0),)), Constraint(b"\0")]
    scoring = Scoring(output=True, top=3, watched=(tokens[3],))
    tasks = [
        SamplingTask(3, tokens[:1], tokens, 1, (constraint, Constraint()), 6, sampling, scoring)
        for sampling in settings_to_check(tokens[0])
        for constraint in constraints
    ]
    values = 4 * random.standard_normal((3 * len(tasks), vocabulary), np.float32)
    # The penalties and the draft matter only if their tokens are likely.
    values[:, tokens] = values.max(axis=1, keepdims=True) + random.standard_normal((len(values), len(tokens)))
    values[0, -1] = np.nan
    logits = torch.from_numpy(values).to(dtype)
    wanted = choose_on_host(logits.float().numpy(), tasks)
    if not all(map(same_result, choose(logits.to(device), tasks), wanted)):
        raise Mismatch("its tokens or scores differ from the host's")


def same_result(got: SamplingResult, want: SamplingResult) -> bool:
    if (got.tokens, got.overruled, got.fault) != (want.tokens, want.overruled, want.fault):
        return False
    ours, theirs = _numbers(got), _numbers(want)
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=0, atol=1e-3)


def _numbers(result: SamplingResult) -> list[float]:
    scores = result.prompt_scores + result.scores
    return [n for s in scores for pair in ((s.logprob, s.watched_probability), *s.top) for n in pair]

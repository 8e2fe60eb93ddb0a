"""Start-up checks that compare each fast path with a plain reference, on this device and in this model's shape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.backend import BLOCK, Chunk, blocks_for
from engine.choosing import SamplingResult, SamplingTask, choose_on_host
from engine.gpu import attention, experts, fp8, fused, plain
from engine.gpu.batch import StepTensors, lay_out
from engine.gpu.linear import Linear
from engine.gpu.loader import Loader, dense_stacks, mlp_stacks
from engine.gpu.matrix import TILES, Matrix
from engine.gpu.reading import make_rotations
from engine.gpu.sampling import settings_to_check
from engine.interface import Constraint, Scoring
from engine.models.spec import AttentionSpec, ExpertsSpec, ModelSpec

# A relative error for each row. Rounding to bfloat16 gives under 0.01, and an indexing bug about 1.
TOLERANCE = 0.03
# A sequence length at which decoding splits the keys, and a sliding window that is shorter than that.
LONG, NARROW_WINDOW = 300, 40
# Not a multiple of any kernel's tile, so that every check includes a partial tile.
ROWS = 59


class Mismatch(Exception):
    """A fast path does not compute what the plain one does."""


def require_close(what: str, got: Tensor, want: Tensor) -> None:
    """Raise `Mismatch` unless every row is close, so that one wrong row cannot hide among many. NaN never passes."""
    got, want = got.float(), want.float()
    if not ((got - want).norm(dim=-1) <= TOLERANCE * want.norm(dim=-1)).all():
        raise Mismatch(f"{what} differs from the plain path")


def check_kernels(model: ModelSpec, device: str, dtype: torch.dtype) -> None:
    """Check, and so compile, the kernels that the model needs. It uses random inputs, so it can run before loading."""
    random = Random(device, dtype)
    for output_norms in {False, *(bool(layer.output_norms) for layer in model.layers)}:
        _check_adding(model, output_norms, random)
    for mlp in {(type(layer.mlp), layer.mlp.inner, layer.mlp.activation): layer.mlp for layer in model.layers}.values():
        joined = random(ROWS, 2 * mlp.inner)
        require_close("the activation kernel", fused.gate(joined, mlp.activation), plain.gate(joined, mlp.activation))
        if isinstance(mlp, ExpertsSpec):
            _check_experts(mlp, model.hidden, random)
    # Layers with one shape differ only in what the kernels take as data: the window, the scale and the rotations.
    for spec in {bool(each.head_norms): each for each in model.attentions}.values():
        _check_attention(spec, model.epsilon, random)


class Random:
    """Gives normally distributed tensors of any shape, made on the device."""

    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator(device).manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=self.dtype)

    def routings(self, spec: ExpertsSpec, hidden: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Random (rows, chosen experts, weights), in one batch size for each tile size of the experts' kernel."""
        for tile in experts.ROW_TILES:
            rows = max(1, tile * len(spec.experts) // (2 * spec.chosen))
            yield self(rows, hidden), *experts.route(spec, self(rows, len(spec.experts)))


def _check_adding(model: ModelSpec, output_norms: bool, random: Random) -> None:
    # The update is scaled by 3 because at unit size its norm would change nothing, and so go untested.
    residual, update, weight = random(ROWS, model.hidden), 3 * random(ROWS, model.hidden), random(model.hidden).float()
    update_weight = random(model.hidden).float() if output_norms else None
    total = residual.float() + (update if update_weight is None else plain.norm(update, update_weight, model.epsilon))
    normed = fused.add_and_norm(residual, update, update_weight, weight, model.epsilon)
    require_close("the norm kernel", normed, plain.norm(total, weight, model.epsilon))
    require_close("the norm kernel's residual", residual, total)


def _check_experts(spec: ExpertsSpec, hidden: int, random: Random) -> None:
    # No kernel is specialised on the number of experts, so checking a few is enough.
    spec = replace(spec, experts=spec.experts[: 2 * spec.chosen])
    gate_and_up = random(len(spec.experts) * 2 * spec.inner, hidden) * hidden**-0.5
    down = random(len(spec.experts) * hidden, spec.inner) * spec.inner**-0.5
    for routing in random.routings(spec, hidden):
        got = experts.mix(spec, *routing, Matrix(gate_and_up), Matrix(down))
        require_close("the experts' kernel", got, plain.mix(spec, *routing, gate_and_up, down))


def _check_attention(spec: AttentionSpec, epsilon: float, random: Random) -> None:
    # A prompt's start, a later part of one, a long decode, a draft, and a first token.
    spans = [(0, 19), (70, 37), (LONG - 1, 1), (BLOCK - 1, 2), (0, 1)]
    sizes = [blocks_for(start + count) for start, count in spans]
    tables = torch.randperm(sum(sizes), generator=torch.Generator().manual_seed(0)).split(sizes)
    chunks = [Chunk([0] * n, start, table.tolist(), 0) for (start, n), table in zip(spans, tables, strict=True)]
    arrays = lay_out(chunks, attention.tile_rows(spec))
    batch = StepTensors(**{name: torch.from_numpy(array).to(random.device) for name, array in arrays.items()})
    rows = len(batch.tokens)

    qkv = random(rows, (spec.heads + 2 * spec.kv_heads) * spec.head_size)
    cache = random(2, sum(sizes), spec.kv_heads, BLOCK, spec.head_size)
    rotations = make_rotations(spec.rope, LONG, random.device)
    norms = random(2, spec.head_size).float() if spec.head_norms else None
    plain_cache = cache.clone()
    queries = plain.rotate_and_cache(spec, qkv, plain_cache, chunks, rotations, norms, epsilon)
    fused.rotate_and_cache(spec, qkv, cache, batch, rotations, norms, epsilon)
    require_close("the RoPE kernel's cache", cache, plain_cache)
    turned = qkv.view(rows, -1, spec.head_size)[:, : spec.heads]
    require_close("the RoPE kernel", turned, queries)
    for windowed in (replace(spec, window=LONG), replace(spec, window=NARROW_WINDOW)):
        want = plain.attend(windowed, turned.float(), cache, chunks)
        require_close("Triton attention", attention.attend(windowed, qkv, cache, batch), want)


def check_fp8(model: ModelSpec, narrow: Loader, wide: Loader) -> None:
    """Compare the checkpoint's own weights in 8 bits with the same weights widened, once for each kind of product."""
    random = Random(wide.device, wide.dtype)
    dense = [stack for layer in model.layers for stack in dense_stacks(layer) if narrow.kind_of(stack)]
    for stack in {narrow.kind_of(stack): stack for stack in dense}.values():
        ours, theirs = Linear(narrow, *stack), Linear(wide, *stack)
        for rows in (*(tile - 3 for tile in TILES), fp8.MOST_ROWS + 1):
            x = random(rows, stack[0].weight.shape[1])
            require_close(f"a product with {stack[0].weight.name}", ours(x), theirs(x))
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, ExpertsSpec)]
    for kinds, spec in {tuple(map(narrow.kind_of, mlp_stacks(mlp))): mlp for mlp in mixtures}.items():
        if any(kinds):
            both = [[loader.matrix(stack) for stack in mlp_stacks(spec)] for loader in (narrow, wide)]
            for routing in random.routings(spec, model.hidden):
                require_close("the experts' product", *(experts.mix(spec, *routing, *matrices) for matrices in both))


def check_sampling(
    choose: Callable[[Tensor, Sequence[SamplingTask]], list[SamplingResult]],
    vocabulary: int,
    device: str,
    dtype: torch.dtype,
) -> None:
    """Raise `Mismatch` unless `choose` gives the host sampler's tokens and scores, over a mix of all settings."""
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

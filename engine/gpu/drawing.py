# mypy: allow-untyped-decorators
"""The two sampling kernels: one applies penalties, and one draws tokens. `picks.py` describes their arrays.

Nothing is sorted. Top-k and top-p each keep the tokens above a threshold, which is found by bisection, with one pass
over the row for each halving.

No logits, even NaN, may cause an index out of range or an endless loop, since on a GPU that would fail every request.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.gpu import picks
from engine.gpu.fused import OPTIONS
from engine.gpu.staging import Tensors

# The most tokens that a program holds at once.
TILE = 8192
_SAID, _PICK_WIDTH = tl.constexpr(picks.SAID), tl.constexpr(picks.PICK_WIDTH)
# How many numbers each pick has in `whole`, and also in `real`.
_FIELDS = tl.constexpr(7)
# The draw sums weights in fixed point, with this scale. A parallel prefix sum of floats need not be monotonic, so it
# could select a forbidden token.
_PARTS = tl.constexpr(2.0**40)
# Non-negative floats sort in the same order as their bits, so thresholds are searched as integers.
_BITS_OF_ONE, _BITS_OF_INFINITY = tl.constexpr(0x3F800000), tl.constexpr(0x7F800000)


def penalize(logits: Tensor, count: int, arrays: Tensors, counts: Tensor, earlier: Tensor) -> Tensor:
    """The logits of each of `count` picks, in float32 and after penalties. `earlier` is the last step's results."""
    vocabulary = logits.shape[1]
    values = torch.empty(count, vocabulary, dtype=torch.float32, device=logits.device)
    tile = _tile(vocabulary)
    inputs = logits.contiguous(), arrays["whole"], arrays["real"], arrays["guesses"], counts, earlier
    _penalize[count, triton.cdiv(vocabulary, tile)](
        values, *inputs, vocabulary, tile, num_warps=_warps(tile), **OPTIONS
    )
    return values


def draw(values: Tensor, arrays: Tensors, out: Tensor) -> None:
    """Write each pick's token (-1 if none is allowed) and whether its mask forbade the likeliest.

    Overwrites `values`.
    """
    count, vocabulary = values.shape
    tile = _tile(vocabulary)
    inputs = values, arrays["whole"], arrays["real"], arrays["masks"]
    _draw[(count,)](out, *inputs, vocabulary, tile, num_warps=_warps(tile), **OPTIONS)


def _tile(vocabulary: int) -> int:
    return min(TILE, 1 << (vocabulary - 1).bit_length())


def _warps(tile: int) -> int:
    return max(1, tile // 512)


@triton.jit
def _penalize(
    values: tl.tensor,
    logits: tl.tensor,
    whole: tl.tensor,
    real: tl.tensor,
    guesses: tl.tensor,
    counts: tl.tensor,
    earlier: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pick = tl.program_id(0).to(tl.int64)
    whole, real = whole + pick * _FIELDS, real + pick * _FIELDS
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = tokens < VOCABULARY
    value = tl.load(logits + tl.load(whole).to(tl.int64) * VOCABULARY + tokens, inside, 0.0).to(tl.float32)
    slot = tl.load(whole + 1).to(tl.int64)
    if slot >= 0:
        count = tl.load(counts + slot * VOCABULARY + tokens, inside, 0)
        guess, end, fed = tl.load(whole + 2), tl.load(whole + 3), tl.load(whole + 4)
        while guess < end:
            count += tl.where(tokens == tl.load(guesses + guess), _SAID, 0)
            guess += 1
        if fed >= 0:
            count += tl.where(tokens == tl.load(earlier + fed).to(tl.int32), _SAID, 0)
        repetition = tl.load(real).to(tl.float32)
        presence, frequency = tl.load(real + 1).to(tl.float32), tl.load(real + 2).to(tl.float32)
        value = tl.where(count > 0, tl.where(value > 0, tl.div_rn(value, repetition), value * repetition), value)
        value -= tl.where(count >= _SAID, presence + frequency * (count // _SAID).to(tl.float32), 0.0)
    tl.store(values + pick * VOCABULARY + tokens, value, inside)


@triton.jit
def _draw(
    out: tl.tensor,
    values: tl.tensor,
    whole: tl.tensor,
    real: tl.tensor,
    masks: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pick = tl.program_id(0).to(tl.int64)
    row, whole, real = values + pick * VOCABULARY, whole + pick * _FIELDS, real + pick * _FIELDS
    peak, token = _best(row, VOCABULARY, TILE)
    overruled = tl.full((), 0, tl.int32)
    mask = tl.load(whole + 5).to(tl.int64)
    if mask >= 0:
        bits = masks + mask * ((VOCABULARY + 7) // 8)
        overruled = 1 - ((tl.load(bits + token // 8).to(tl.int32) >> (token % 8)) & 1)
        for start in range(0, VOCABULARY, TILE):
            tokens = start + tl.arange(0, TILE)
            allowed = (tl.load(bits + tokens // 8, tokens < VOCABULARY, 0).to(tl.int32) >> (tokens % 8)) & 1
            tl.store(row + tokens, float("-inf"), (tokens < VOCABULARY) & (allowed == 0))
        tl.debug_barrier()
        peak, token = _best(row, VOCABULARY, TILE)
    temperature = tl.load(real + 3).to(tl.float32)
    if (temperature > 0) & (peak > float("-inf")):
        total = _weigh(row, peak, temperature, tl.load(whole + 6), VOCABULARY, TILE)
        top_p, least = tl.load(real + 4), tl.load(real + 5).to(tl.float32)
        if top_p < 1:
            share = (top_p * total.to(tl.float64)).to(tl.float32)
            key, _ = _threshold(row, peak, share, False, VOCABULARY, TILE)
            least = tl.maximum(least, key.to(tl.float32, bitcast=True))
        token = _token_at(row, least, tl.load(real + 6), VOCABULARY, TILE)
    tl.store(out + pick * _PICK_WIDTH, tl.where(peak > float("-inf"), token, -1).to(tl.float64))
    tl.store(out + pick * _PICK_WIDTH + 1, overruled.to(tl.float64))


@triton.jit
def _best(row: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the first token that has it. NaN (a banned token whose logit overflowed) never wins."""
    peaks, firsts = tl.full((TILE,), float("-inf"), tl.float32), tl.zeros((TILE,), tl.int32)
    for start in range(0, VOCABULARY, TILE):
        tokens = start + tl.arange(0, TILE)
        value = tl.load(row + tokens, tokens < VOCABULARY, float("-inf"))
        firsts = tl.where(value > peaks, tokens, firsts)
        peaks = tl.where(value > peaks, value, peaks)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, firsts, VOCABULARY - 1))


@triton.jit
def _distances(row: tl.tensor, tokens: tl.tensor, peak: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """How far each logit is below the peak. If a penalty overflowed a logit to infinity, it gets all the weight."""
    value = tl.load(row + tokens, tokens < VOCABULARY, float("-inf"))
    return tl.where(value < peak, peak - value, tl.where(value == peak, 0.0, float("inf")))


@triton.jit
def _weigh(
    row: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Turn the row into weights, which are 1 for the likeliest token and 0 outside the top k. Returns their sum."""
    least, ties = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    if top_k > 0:
        least, above = _threshold(row, peak, top_k.to(tl.float32), True, VOCABULARY, TILE)
        ties = top_k - above.to(tl.int32)
    totals = tl.zeros((TILE,), tl.float32)
    for start in range(0, VOCABULARY, TILE):
        tokens = start + tl.arange(0, TILE)
        distance = _distances(row, tokens, peak, VOCABULARY)
        weight = tl.exp(tl.div_rn(-distance, temperature))
        if top_k > 0:
            # The lower token wins a tie.
            key = -distance.to(tl.int32, bitcast=True)
            tied = (key == least).to(tl.int32)
            weight = tl.where((key > least) | ((key == least) & (tl.cumsum(tied) <= ties)), weight, 0.0)
            ties -= tl.sum(tied)
        tl.store(row + tokens, weight, tokens < VOCABULARY)
        totals += weight
    tl.debug_barrier()
    return tl.sum(totals)


@triton.jit
def _threshold(
    row: tl.tensor,
    peak: tl.tensor,
    need: tl.tensor,
    BY_COUNT: tl.constexpr,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The largest key whose tokens, with all above it, add up to `need`. Also returns the sum strictly above that key.

    With BY_COUNT (top-k), the row holds logits, and a key is minus the bits of a distance from the peak. Otherwise
    (top-p), a key is the bits of a weight. Both bounds jump to keys that occur, so ties do not lengthen the search.
    """
    if BY_COUNT:
        low, high = tl.full((), -_BITS_OF_INFINITY, tl.int32), tl.full((), 0, tl.int32)
    else:
        low, high = tl.full((), 0, tl.int32), tl.full((), _BITS_OF_ONE, tl.int32)
    above = tl.full((), 0, tl.float32)
    while low < high:
        middle = high - (high - low) // 2
        amounts = tl.zeros((TILE,), tl.float32)
        least_in, most_out = tl.zeros((TILE,), tl.int32) + high, tl.zeros((TILE,), tl.int32) + low
        for start in range(0, VOCABULARY, TILE):
            tokens = start + tl.arange(0, TILE)
            if BY_COUNT:
                key = -_distances(row, tokens, peak, VOCABULARY).to(tl.int32, bitcast=True)
                amounts += tl.where(key >= middle, 1.0, 0.0)
            else:
                weight = tl.load(row + tokens, tokens < VOCABULARY, 0.0)
                key = weight.to(tl.int32, bitcast=True)
                amounts += tl.where(key >= middle, weight, 0.0)
            least_in = tl.where(key >= middle, tl.minimum(least_in, key), least_in)
            most_out = tl.where(key >= middle, most_out, tl.maximum(most_out, key))
        amount = tl.sum(amounts)
        if amount >= need:
            low = tl.min(least_in)
        else:
            high, above = tl.max(most_out), amount
    return low, above


@triton.jit
def _parts(
    row: tl.tensor, start: tl.tensor, least: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    tokens = start + tl.arange(0, TILE)
    weight = tl.load(row + tokens, tokens < VOCABULARY, 0.0)
    return (tl.where(weight >= least, weight, 0.0) * _PARTS).to(tl.int64)


@triton.jit
def _token_at(
    row: tl.tensor, least: tl.tensor, uniform: tl.tensor, VOCABULARY: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The token at that fraction of the running sum of the weights that are at least `least`."""
    totals = tl.zeros((TILE,), tl.int64)
    for first in range(0, VOCABULARY, TILE):
        totals += _parts(row, first, least, VOCABULARY, TILE)
    total = tl.sum(totals)
    left = tl.minimum((uniform * total.to(tl.float64)).to(tl.int64), total - 1)
    start = tl.full((), 0, tl.int32)
    in_tile = tl.sum(_parts(row, start, least, VOCABULARY, TILE))
    while (in_tile <= left) & (start + TILE < VOCABULARY):
        left -= in_tile
        start += TILE
        in_tile = tl.sum(_parts(row, start, least, VOCABULARY, TILE))
    passed = tl.cumsum(_parts(row, start, least, VOCABULARY, TILE)) <= left
    return tl.minimum(start + tl.sum(passed.to(tl.int32)), VOCABULARY - 1)

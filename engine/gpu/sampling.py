"""The sampler on the device. It gives the results of `engine.sampler`, for many rows at once.

`picks.py` packs a step's tasks into arrays. The kernels in `drawing.py` and the scoring here write all results into one
vector, which `results.py` unpacks. No shape or launch depends on a value on the device, so the host can queue all of
this while the model is still running.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from engine.backend import Chunk
from engine.choosing import SamplingResult, SamplingTask
from engine.gpu import drawing
from engine.gpu.picks import PICK_WIDTH, SHIFTS, SamplingBatch, Slots, make_batch
from engine.gpu.results import PendingResults
from engine.gpu.staging import Arrays, Download, Staging, Tensors
from engine.interface import Sampling
from engine.sampler import has_penalties

# How many rows are scored at a time, and the most temporary bytes that this takes for each logit.
SCORED_AT_ONCE, SCORING_BYTES = 128, 40


def settings_to_check(likely_token: int) -> list[Sampling]:
    """What the start-up check compares with the host's sampler. Between them, they use every option."""
    greedy = Sampling(temperature=0, logit_bias=((likely_token, 3.0),))
    return [
        Sampling(temperature=0),
        Sampling(temperature=1.0, seed=1),
        Sampling(temperature=1.5, top_k=20, seed=2),
        Sampling(temperature=0.8, top_p=0.9, min_p=0.01, seed=3),
        greedy._replace(repetition_penalty=1.5, presence_penalty=1, frequency_penalty=1),
    ]


class DeviceSampler:
    def __init__(self, vocabulary: int, max_running: int, device: str) -> None:
        self._vocabulary = vocabulary
        # Enough for two masks a request.
        self._staging = Staging((1 << 20) + max_running * vocabulary // 4, device)
        self._slots = Slots(max_running)
        self._counts = torch.empty(max_running, vocabulary, dtype=torch.int32, device=device)
        # The last launch's results and each of its tasks' first pick, from which an overlapped step takes its tokens.
        self._earlier = torch.zeros(1, dtype=torch.float64, device=device)
        self._earlier_picks: list[int] = []

    @staticmethod
    def step_bytes(rows: int, vocabulary: int) -> int:
        """The most temporary memory that sampling and scoring `rows` rows can take."""
        return vocabulary * (4 * rows + SCORED_AT_ONCE * SCORING_BYTES)

    def feeding(self, chunks: Sequence[Chunk], tasks: Sequence[SamplingTask]) -> Arrays:
        """The arrays that `feed` needs. Empty if no task's last token is a placeholder."""
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        pairs = [(end, self._earlier_picks[t.fed]) for end, t in zip(ends, tasks, strict=False) if t.fed is not None]
        if not pairs:
            return {}
        after, picks = np.array(pairs, np.int64).T
        return {"rows": after - 1, "sources": PICK_WIDTH * picks}

    def feed(self, tokens: Tensor, fed: Tensors) -> None:
        """Replace placeholders with the last launch's tokens. A request that failed there gets token 0."""
        tokens.index_copy_(0, fed["rows"], self._earlier.index_select(0, fed["sources"]).clamp_(min=0).int())

    def choose(self, logits: Tensor, tasks: Sequence[SamplingTask]) -> list[SamplingResult]:
        return self.launch(logits, tasks).results()

    def launch(self, logits: Tensor, tasks: Sequence[SamplingTask]) -> PendingResults:
        """Queue sampling and scoring, and return at once.

        The result vector holds each pick's token and flag, then each row's largest magnitude (to detect NaN), then the
        scores.
        """
        if len(tasks) > self._slots.size < (needed := sum(has_penalties(task.sampling) for task in tasks)):
            self._slots, self._counts = Slots(needed), self._counts.new_empty(needed, self._vocabulary)
        batch = make_batch(tasks, self._vocabulary, self._slots, self._earlier_picks)
        (arrays,) = self._staging.send([batch.arrays])
        self._count(arrays)
        scored, width = len(arrays.get("scored", ())), 2 + 2 * batch.top
        sizes = [PICK_WIDTH * batch.picks, len(logits), scored * width]
        # One extra element, so that the vector has an address for the next step's kernel even when it is empty.
        vector = self._earlier.new_empty(sum(sizes) + 1)
        chosen, magnitudes, scores, _ = vector.split([*sizes, 1])
        if batch.picks:
            self._sample(logits, batch, arrays, chosen)
        if len(logits):
            magnitudes.copy_(torch.linalg.vector_norm(logits, torch.inf, dim=1))
        if scored:
            _score_all(logits, batch, arrays, chosen, scores.view(scored, width))
        self._earlier, self._earlier_picks = vector, batch.first_picks
        return PendingResults(Download(vector), tasks, batch)

    def _count(self, arrays: Tensors) -> None:
        flat = self._counts.view(-1)
        if "cleared" in arrays:
            self._counts.index_fill_(0, arrays["cleared"], 0)
            flat.index_fill_(0, arrays["prompted"], 1)
        if "counted" in arrays:
            flat.index_add_(0, arrays["counted"], arrays["counted_by"])

    def _sample(self, logits: Tensor, batch: SamplingBatch, arrays: Tensors, out: Tensor) -> None:
        values = drawing.penalize(logits, batch.picks, arrays, self._counts, self._earlier)
        for name in SHIFTS:
            if name in arrays:
                values.view(-1).index_add_(0, arrays[name], arrays[f"{name}_by"])
        drawing.draw(values, arrays, out)


def _score_all(logits: Tensor, batch: SamplingBatch, arrays: Tensors, chosen: Tensor, out: Tensor) -> None:
    rows, tokens, picks = arrays["scored"].unbind(1)
    if batch.picks:
        tokens = torch.where(picks < 0, tokens, chosen[PICK_WIDTH * picks.clamp(min=0)].long())
    for start in range(0, len(rows), SCORED_AT_ONCE):
        part = slice(start, start + SCORED_AT_ONCE)
        own = logits[rows[part]].float().nan_to_num_(0, 0, 0)
        out[part] = _score(own, tokens[part], arrays["watched"][part], batch.top)


def _likeliest(values: Tensor, count: int) -> Tensor:
    """The indices of each row's `count` largest values, none of which is above zero. The lower index wins a tie."""
    # topk breaks ties arbitrarily, so the index is packed below the value's bits to make every key distinct.
    keys = values.abs().view(torch.int32).long() << 32 | torch.arange(values.shape[1], device=values.device)
    return keys.topk(count, dim=1, largest=False).indices


def _score(logits: Tensor, tokens: Tensor, watched: Tensor, top: int) -> Tensor:
    """For each row: the token's logprob, the watched probability, the `top` likeliest tokens, and their logprobs."""
    logprobs = logits.log_softmax(1)
    columns = [
        logprobs.gather(1, tokens.clamp(min=0)[:, None]),
        (logprobs.gather(1, watched.clamp(min=0)).exp() * (watched >= 0)).sum(1, keepdim=True),
    ]
    if top:
        order = _likeliest(logprobs, top)
        columns += [order, logprobs.gather(1, order)]
    return torch.cat([column.double() for column in columns], dim=1)

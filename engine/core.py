"""The engine: requests, their credit, and a step that reads schedule, run, sample."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from engine.backend import Backend, Chunk, Floats
from engine.sampler import Constraint, NothingAllowed, Sampling, Score, sample, score
from engine.scheduler import Scheduler, Sequence


@dataclass(frozen=True, slots=True)
class Scoring:
    """Which scores a request wants with its tokens."""

    output: bool = False
    prompt: bool = False
    top: int = 0
    # The tokens whose probability, summed, is Score.watched_probability.
    watched: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Output:
    request: int
    tokens: tuple[int, ...]
    overruled: tuple[bool, ...]
    scores: tuple[Score, ...]
    # For every prompt token but the first. Sent once, with the first output.
    prompt_scores: tuple[Score, ...]
    # How many of the tokens that it was admitted with were found in the cache.
    cached: int


@dataclass(frozen=True, slots=True)
class Fault:
    """A request that cannot go on. The engine has already released it."""

    request: int
    cause: str


@dataclass(eq=False, slots=True, kw_only=True)
class _Request(Sequence):
    id: int
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    constraints: tuple[Constraint, ...] = ()
    prompt_scores: list[Score] = field(default_factory=list)


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler[Any], context: int) -> None:
        self.backend = backend
        self.scheduler: Scheduler[_Request] = scheduler
        self.context = context
        self._requests: dict[int, _Request] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def admit(
        self,
        request: int,
        tokens: Iterable[int],
        prompt_length: int,
        sampling: Sampling,
        scoring: Scoring,
        salt: bytes = b"",
    ) -> None:
        """Take in a request, which does nothing until it has a grant. Tokens past `prompt_length` are its output."""
        self._requests[request] = state = _Request(
            list(tokens),
            id=request,
            prompt_length=prompt_length,
            sampling=sampling,
            scoring=scoring,
            salt=salt,
            scored_from=0 if scoring.prompt else None,
        )
        self.scheduler.add(state)

    def grant(
        self,
        request: int,
        position: int,
        constraints: tuple[Constraint, ...],
        forced: tuple[int, ...] = (),
        draft: tuple[int, ...] = (),
    ) -> None:
        """Give credit for one output: keep the first `position` tokens, append `forced`, and sample what follows.

        There is one constraint for that token and one more for each token of `draft`. Sampling goes on for as long as
        it agrees with the draft. With no constraints nothing is sampled, and the prompt is only scored.
        """
        if (state := self._requests.get(request)) is None:
            return
        state.tokens[position:] = forced
        state.computed = min(state.computed, position, len(state.tokens) - 1)
        state.settled = len(state.tokens)
        state.tokens += draft
        state.constraints, state.credit, state.paused = constraints, 1 + len(draft), False

    def renew(self, request: int) -> None:
        """Give credit for one more token under the last grant's first constraint, keeping all that was sampled."""
        if (state := self._requests.get(request)) is not None:
            self.grant(request, len(state.tokens), state.constraints[:1])

    def pause(self, request: int) -> None:
        """No grant will come for a while, so others may have this request's blocks."""
        if (state := self._requests.get(request)) is not None:
            state.paused = True

    def release(self, request: int) -> None:
        if (state := self._requests.pop(request, None)) is not None:
            self.scheduler.remove(state)

    def step(self) -> list[Output | Fault] | None:
        """Run the model once. Returns None if nobody could run."""
        plan = self.scheduler.plan()
        if not plan:
            return None
        chunks = [_chunk(state, count) for state, count in plan]
        logits = self.backend.forward(chunks)
        results: list[Output | Fault] = []
        row = 0
        for (state, _), chunk in zip(plan, chunks, strict=True):
            state.computed += len(chunk.tokens)
            if result := _read(state, logits[row : row + chunk.wanted]):
                results.append(result)
                if isinstance(result, Fault):
                    self.release(state.id)
            row += chunk.wanted
        return results


def _chunk(state: _Request, count: int) -> Chunk:
    end = state.computed + count
    wanted = max(0, end - max(state.first_wanted, state.computed))
    return Chunk(state.tokens[state.computed : end], state.computed, state.blocks, wanted)


def _read(state: _Request, logits: Floats) -> Output | Fault | None:
    """Turn the logits of a request's last computed tokens into its output, if that is due."""
    if not np.isfinite(logits).all():
        return Fault(state.id, "the model produced logits that are not finite")
    scoring = state.scoring
    if state.scored_from is not None:
        following = state.tokens[state.computed - len(logits) + 1 : min(state.computed + 1, state.prompt_length)]
        state.prompt_scores += [score(row, t, scoring.top, ()) for row, t in zip(logits, following, strict=False)]
        state.scored_from = len(state.prompt_scores)
    if state.computed < len(state.tokens):
        return None
    position = len(state.tokens) - state.credit + 1
    draft: list[int | None] = [*state.tokens[position:], None]
    del state.tokens[position:]
    overruled, scores = [], []
    for row, constraint, guess in zip(logits[-state.credit :], state.constraints, draft, strict=False):
        try:
            token, masked = sample(row, state.sampling, constraint, state.tokens, state.prompt_length)
        except NothingAllowed:
            return Fault(state.id, "the request's rules leave no token that the model may choose")
        state.tokens.append(token)
        overruled.append(masked)
        if scoring.output:
            scores.append(score(row, token, scoring.top, scoring.watched))
        if token != guess:
            break
    state.computed = min(state.computed, len(state.tokens) - 1)
    prompt_scores, state.prompt_scores = tuple(state.prompt_scores), []
    state.credit, state.scored_from = 0, None
    return Output(
        state.id, tuple(state.tokens[position:]), tuple(overruled), tuple(scores), prompt_scores, state.cached or 0
    )

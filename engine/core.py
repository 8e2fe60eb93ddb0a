"""The engine: requests, their credit, and a step that reads schedule, run, sample."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from engine.backend import Backend, Chunk, blocks_for
from engine.choosing import Chooser, SamplingResult, SamplingTask, choose_on_host
from engine.interface import Constraint, Failed, Sampled, Sampling, Score, Scoring, Standing
from engine.scheduler import Scheduler
from engine.sequence import Sequence


@dataclass(eq=False, slots=True, kw_only=True)
class _Request(Sequence):
    id: int
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    constraints: tuple[Constraint | int, ...] = ()
    prompt_scores: list[bytes] = field(default_factory=list)


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler[Any], context: int) -> None:
        self.backend = backend
        self.scheduler: Scheduler[_Request] = scheduler
        self.context = context
        self._chooser = backend if isinstance(backend, Chooser) else None
        self._requests: dict[int, _Request] = {}
        # With one object for each id, a prompt takes a fifth of the memory.
        self._token_ids = tuple(range(backend.vocabulary_size))
        # How many tokens the last step ran, and how far it got with each prompt that it did not finish.
        self.last_tokens = 0
        self.last_unfinished: tuple[tuple[int, int], ...] = ()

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
        standing: Standing = Standing(),  # noqa: B008
    ) -> None:
        """Take in a request, which does nothing until it has a grant. Tokens past `prompt_length` are its output."""
        self._requests[request] = state = _Request(
            [self._token_ids[token] for token in tokens],
            id=request,
            prompt_length=prompt_length,
            sampling=sampling,
            scoring=scoring,
            salt=salt,
            standing=standing,
            scored_from=0 if scoring.prompt else None,
        )
        self.scheduler.add(state)

    def grant(
        self,
        request: int,
        position: int,
        constraints: tuple[Constraint | int, ...],
        forced: tuple[int, ...] = (),
        draft: tuple[int, ...] = (),
    ) -> None:
        """Give credit for one output: keep the first `position` tokens, append `forced`, and sample what follows.

        There is one constraint for that token and one more for each token of `draft`; a number allows that token
        alone. Sampling goes on for as long as it agrees with the draft. With no constraints, the prompt is only scored.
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

    def step(self) -> list[Sampled | Failed] | None:
        """Run the model once. Returns None if nobody could run."""
        plan = self.scheduler.plan()
        if not plan:
            return None
        chunks = [_chunk(state, count) for state, count in plan]
        tasks = [_task(state, chunk) for (state, _), chunk in zip(plan, chunks, strict=True)]
        if self._chooser:
            chosen = self._chooser.choose(chunks, tasks)
        else:
            chosen = choose_on_host(self.backend.forward(chunks), tasks)
        outputs: list[Sampled | Failed] = []
        for (state, count), result in zip(plan, chosen, strict=True):
            state.computed += count
            if result.fault:
                outputs.append(Failed(state.id, result.fault))
                self.scheduler.spoil(state)
                self.release(state.id)
            elif output := _accept(state, result):
                outputs.append(output)
        self.last_tokens = sum(count for _, count in plan)
        self.last_unfinished = tuple((state.id, state.computed) for state, _ in plan if state.credit)
        return outputs

    def rehearse(self, tokens: int) -> int:
        """Run a step of up to so many tokens, for its time alone, before any request has come. Returns how many."""
        tokens = min(tokens, self.context - 1)
        self.backend.forward([Chunk([0] * tokens, 0, list(range(blocks_for(tokens))), 1)])
        return tokens


def _chunk(state: _Request, count: int) -> Chunk:
    start, end = state.computed - state.replayed, state.computed + count
    wanted = max(0, end - max(state.first_wanted, state.computed))
    return Chunk(state.tokens[start:end], start, state.blocks, wanted, state.state, state.saves)


def _task(state: _Request, chunk: Chunk) -> SamplingTask:
    end, tokens = chunk.start + len(chunk.tokens), state.tokens
    following = () if state.scored_from is None else tokens[end - chunk.wanted + 1 : min(end + 1, state.prompt_length)]
    due = state.constraints[: state.credit] if end == len(tokens) else ()
    drafted = state.credit - 1
    return SamplingTask(
        chunk.wanted, following, tokens, drafted, due, state.prompt_length, state.sampling, state.scoring
    )


def _accept(state: _Request, result: SamplingResult) -> Sampled | None:
    """Take in the result for a request's last computed tokens. Returns its output, if that is due."""
    if state.scored_from is not None:
        state.prompt_scores += map(Score.pack, result.prompt_scores)
        state.scored_from = len(state.prompt_scores)
    if state.computed < len(state.tokens):
        return None
    state.tokens[len(state.tokens) - state.credit + 1 :] = result.tokens
    state.computed = min(state.computed, len(state.tokens) - 1)
    prompt_scores, state.prompt_scores = tuple(state.prompt_scores), []
    state.credit, state.scored_from = 0, None
    return Sampled(
        state.id, tuple(result.tokens), tuple(result.overruled), tuple(result.scores), prompt_scores, state.cached or 0
    )

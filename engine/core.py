"""The engine's step: schedule, run the model, sample.

A request runs only while it has *credit*: permission, given by `grant`, to produce its next output. That lets the front
end check each token for a stop before the next is computed.

With a `Launcher`, steps overlap: a second step may be launched before the first is collected. The second is planned as
if the first had ended, with a placeholder for each token that the device passes from one to the other.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from engine.backend import BLOCK, Backend, Chunk, blocks_for
from engine.choosing import Chooser, Launched, Launcher, SamplingResult, SamplingTask, choose_on_host
from engine.interface import Constraint, Failed, Sampled, Sampling, Score, Scoring, Standing
from engine.request import Request
from engine.scheduler import Scheduler

PLACEHOLDER = 0


class _Part(NamedTuple):
    """A request's share of a step."""

    task: SamplingTask
    # How many of its tokens were computed before the step, and how many after.
    start: int
    end: int
    # Whether the step reaches the request's last token, so that it gives an output and spends the credit.
    due: bool


_Parts = dict[Request, _Part]


class Engine:
    """Owns the running requests. Not thread-safe. Calls that name a request that has been released do nothing."""

    def __init__(self, backend: Backend, scheduler: Scheduler[Any], context: int) -> None:
        self.backend = backend
        self.scheduler: Scheduler[Request] = scheduler
        self.context = context
        self._chooser = backend if isinstance(backend, Chooser) else None
        # Hybrids never overlap steps, because a step that is planned ahead cannot know which recurrent state to read.
        self._launcher = (
            backend if isinstance(backend, Launcher) and backend.overlaps and not backend.state_bytes else None
        )
        # Launched and not yet collected, oldest first.
        self._flights: list[tuple[_Parts, Launched]] = []
        self._requests: dict[int, Request] = {}
        # Prompts share one int object for each token id, and so take a fifth of the memory.
        self._token_ids = tuple(range(backend.vocabulary_size))
        # How many tokens the last step ran, and (request, tokens computed) for each prefill that it left unfinished.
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
        """Add a request, which waits until it has a grant. Any tokens past `prompt_length` are earlier output."""
        self._requests[request] = state = Request(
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

        `constraints` has one entry for the sampled token, and one more for each token of `draft`. An int in it forces
        that token. Sampling continues for as long as it agrees with the draft. With no constraints, the prompt is only
        scored. The output of the request's previous credit must have been collected.
        """
        if (state := self._requests.get(request)) is None:
            return
        if position < state.named * BLOCK:
            # The token to replace (sampled by running ahead) lies in a block that is already in the prefix cache, and
            # must not be overwritten. So the request is scheduled afresh, and gets another block.
            self.scheduler.remove(state)
            self.scheduler.add(state)
        del state.names[position // BLOCK :]
        state.tally.take_back(position)
        state.tokens[position:] = forced
        state.computed = min(state.computed, position, len(state.tokens) - 1)
        state.settled = len(state.tokens)
        state.tokens += draft
        state.constraints, state.credit, state.paused = constraints, 1 + len(draft), False

    def renew(self, request: int) -> None:
        """Give credit for one more token under the last grant's first constraint, keeping all that was sampled.

        Does nothing if `launch_ahead` has already given it.
        """
        if (state := self._requests.get(request)) is not None and not (state.credit or state.awaited):
            state.renew()

    def pause(self, request: int) -> None:
        """Note that no grant will come for a while, so the scheduler may preempt this request first."""
        if (state := self._requests.get(request)) is not None:
            state.paused = True

    def release(self, request: int) -> None:
        """Forget a request and free its blocks. It may still be part of a step in flight."""
        if (state := self._requests.pop(request, None)) is not None:
            for parts, _ in self._flights:
                if state in parts:
                    # Blocks that a step in flight is writing must not enter the prefix cache: they may hold NaN.
                    state.computed = min(state.computed, parts[state].start)
            self.scheduler.remove(state)

    def step(self) -> list[Sampled | Failed] | None:
        """Run one step to its end. No step may be in flight. Returns None if no request could run."""
        if not (plan := self.scheduler.plan()):
            return None
        parts, chunks, tasks = self._begin(plan)
        if self._chooser:
            return self._end(parts, self._chooser.choose(chunks, tasks))
        return self._end(parts, choose_on_host(self.backend.forward(chunks), tasks))

    @property
    def overlaps(self) -> bool:
        """Whether `launch`, `launch_ahead` and `collect` can take the place of `step`."""
        return self._launcher is not None

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def due(self) -> list[int]:
        """The requests that will have an output when the oldest step in flight is collected."""
        return [state.id for state, part in self._flights[0][0].items() if part.due and state.id in self._requests]

    def launch(self) -> None:
        """Launch a step, if any request can run. No step may be in flight."""
        self._launch(self.scheduler.plan())

    def launch_ahead(self, renewed: set[int]) -> None:
        """Launch a second step behind the one in flight, if that helps. `collect` must be called next.

        `renewed` holds the requests that have credit for one more token after the one that is being sampled.
        """
        ((parts, _),) = self._flights
        if self._computes_a_wanted_prefix(parts):
            return
        settled = []
        for index, (state, part) in enumerate(parts.items()):
            if state.id in renewed and part.due and _can_be_fed(part.task):
                state.tokens.append(PLACEHOLDER)
                state.fed = index
                state.renew()
            # Lower `settled` while planning, so that no block enters the prefix cache with a placeholder in it, or
            # before its step has given finite logits.
            settled.append(state.settled)
            state.settled = min(state.settled, part.start)
        plan = self.scheduler.plan()
        for state, count in zip(parts, settled, strict=True):
            state.settled = count
        self._launch(plan)

    def is_done(self) -> bool:
        """Whether `collect` would return without waiting."""
        return self._flights[0][1].is_done()

    def collect(self) -> list[Sampled | Failed]:
        """Wait for the oldest step in flight. A request that was released meanwhile still has its output."""
        parts, launched = self._flights.pop(0)
        return self._end(parts, launched.results())

    def _launch(self, plan: list[tuple[Request, int]]) -> None:
        if plan and self._launcher:
            parts, chunks, tasks = self._begin(plan)
            self._flights.append((parts, self._launcher.launch(chunks, tasks)))

    def _computes_a_wanted_prefix(self, parts: _Parts) -> bool:
        """Whether this step computes a block that a queued request could reuse, if it waited for the step to end."""

        def block_of(state: Request, start: int) -> list[int]:
            return state.tokens[start - start % BLOCK : start - start % BLOCK + BLOCK]

        prompts = [(s, p.start) for s, p in parts.items() if p.start < s.prompt_length - 1 and s.prompt_length >= BLOCK]
        waiting = [state for state in self._requests.values() if not state.blocks] if prompts else []
        for state, start in prompts:
            block = block_of(state, start)
            if any(other.salt == state.salt and block_of(other, start) == block for other in waiting):
                return True
        return False

    def _begin(self, plan: list[tuple[Request, int]]) -> tuple[_Parts, list[Chunk], list[SamplingTask]]:
        """Build a step's inputs, and make every change to the requests that does not depend on its results."""
        parts, chunks, tasks = {}, [], []
        for state, count in plan:
            chunks.append(chunk := state.chunk(count, as_array=self._launcher is not None))
            tasks.append(task := state.task(chunk))
            start, due = state.computed, state.computed + count == len(state.tokens)
            parts[state] = _Part(task, start, start + count, due)
            state.computed += count
            if due:
                state.credit, state.scored_from, state.awaited = 0, None, state.awaited + 1
            elif state.scored_from is not None:
                state.scored_from += len(task.following)
        return parts, chunks, tasks

    def _end(self, parts: _Parts, results: list[SamplingResult]) -> list[Sampled | Failed]:
        outputs: list[Sampled | Failed] = []
        for (state, part), result in zip(parts.items(), results, strict=True):
            if state.failed:
                continue
            if result.fault:
                state.failed = True
                if state.id in self._requests:
                    outputs.append(Failed(state.id, result.fault))
                    self.scheduler.spoil(state)
                    self.release(state.id)
                continue
            if result.prompt_scores:
                state.prompt_scores += map(Score.pack, result.prompt_scores)
            if part.due:
                outputs.append(state.accept(part.task.drafted, result))
        self.last_tokens = sum(part.end - part.start for part in parts.values())
        self.last_unfinished = tuple((state.id, part.end) for state, part in parts.items() if not part.due)
        return outputs

    def rehearse(self, tokens: int) -> int:
        """Run a dummy prefill so that the caller can time it. Only before any request. Returns the tokens run."""
        tokens = min(tokens, self.context - 1)
        self.backend.forward([Chunk([0] * tokens, 0, list(range(blocks_for(tokens))), 1)])
        return tokens


def _can_be_fed(task: SamplingTask) -> bool:
    return not task.drafted and len(task.constraints) == 1 and not isinstance(task.constraints[0], int)

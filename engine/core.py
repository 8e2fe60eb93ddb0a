"""The engine: requests, their credit, and a step that reads schedule, run, sample.

With a `Launcher`, a step is launched and later collected, and one more may be launched in between. That one is planned
as if the first had ended, with a placeholder for each token that the device is to pass from one to the other.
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
    # Whether the step spends its credit.
    due: bool


_Parts = dict[Request, _Part]


class Engine:
    def __init__(self, backend: Backend, scheduler: Scheduler[Any], context: int) -> None:
        self.backend = backend
        self.scheduler: Scheduler[Request] = scheduler
        self.context = context
        self._chooser = backend if isinstance(backend, Chooser) else None
        # A step that is planned ahead cannot know where a recurrent state will stand.
        self._launcher = (
            backend if isinstance(backend, Launcher) and backend.overlaps and not backend.state_bytes else None
        )
        # Launched and not yet collected, oldest first.
        self._flights: list[tuple[_Parts, Launched]] = []
        self._requests: dict[int, Request] = {}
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

        There is one constraint for that token and one more for each token of `draft`; a number allows that token
        alone. Sampling goes on for as long as it agrees with the draft. With no constraints, the prompt is only scored.
        The output of the request's last credit must have been collected.
        """
        if (state := self._requests.get(request)) is None:
            return
        if position < state.named * BLOCK:
            # A token from running ahead is replaced in a block that others can find. So it starts again in another.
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
        """No grant will come for a while, so others may have this request's blocks."""
        if (state := self._requests.get(request)) is not None:
            state.paused = True

    def release(self, request: int) -> None:
        if (state := self._requests.pop(request, None)) is not None:
            for parts, _ in self._flights:
                if state in parts:
                    # Nobody may find what has yet to prove finite.
                    state.computed = min(state.computed, parts[state].start)
            self.scheduler.remove(state)

    def step(self) -> list[Sampled | Failed] | None:
        """Run the model once, with no step in flight. Returns None if nobody could run."""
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
        """Begin a step, if anybody can run. None may be in flight."""
        self._launch(self.scheduler.plan())

    def launch_ahead(self, renewed: set[int]) -> None:
        """Begin a step behind the one in flight, if that is of use. `collect` must come next.

        Those in `renewed` have credit for the token after the one that they are due.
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
            # No block is named for a placeholder, or before its values have proved finite.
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
        """Whether a request that waits may find in the cache, once this step is collected, what it would compute."""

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
        """Also does all to the requests that does not depend on the step's results."""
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
        """Run a step of up to so many tokens, for its time alone, before any request has come. Returns how many."""
        tokens = min(tokens, self.context - 1)
        self.backend.forward([Chunk([0] * tokens, 0, list(range(blocks_for(tokens))), 1)])
        return tokens


def _can_be_fed(task: SamplingTask) -> bool:
    return not task.drafted and len(task.constraints) == 1 and not isinstance(task.constraints[0], int)

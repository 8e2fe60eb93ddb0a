"""The front end's connection to the batcher: it sends all requests' messages in one frame, and routes the replies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import trio

from actors.messages import Admit, Extend, FromBatcher, Grant, Limits, Load, Measure, Pause, Release, Step, ToBatcher
from actors.runtime import Closed, Handle
from actors.wire import BadFrame
from engine.interface import Failed, Sampled, Sampling, Scoring, Standing
from stopping import Constraint


class BatcherLost(Exception):
    """The batcher has died or hangs. No request can go on."""


class Link:
    """One for each server. Requests reach the batcher through a `Lease`, and `run` does the I/O for all of them."""

    def __init__(self) -> None:
        self.load = Load()
        # Tokens that were sampled for a request that had already ended.
        self.wasted_tokens = 0
        self.accepted_drafts = self.rejected_drafts = 0
        self._ids = itertools.count()
        self._leases: dict[int, Lease] = {}
        self._by_owner: dict[Handle[Sampled | Failed], Lease] = {}
        # The credit of all leases that the engine has yet to spend.
        self._in_engine = 0
        self._on_measured: Callable[[Limits | Step], None] | None = None
        # A request has at most a few messages here, since each grant waits for its reply.
        self._outgoing: list[ToBatcher] = []
        # If the last outgoing message is an Extend, its list of requests. Appending here lets one Extend serve a step.
        self._extended: list[int] = []
        self._has_outgoing = trio.Event()
        self._silent_since = math.inf

    def lease(
        self,
        owner: Handle[Sampled | Failed],
        tokens: tuple[int, ...],
        prompt_length: int,
        sampling: Sampling,
        scoring: Scoring,
        salt: bytes = b"",
        standing: Standing = Standing(),  # noqa: B008
    ) -> Lease:
        """Register a request with the engine. Its results go to `owner`, whose inbox must always have room for two."""
        lease = Lease(self, next(self._ids), owner, len(tokens))
        self._leases[lease.request] = self._by_owner[owner] = lease
        self._send(Admit(lease.request, tokens, prompt_length, sampling, scoring, salt, standing))
        return lease

    def lease_of(self, owner: Handle[Sampled | Failed]) -> Lease | None:
        return self._by_owner.get(owner)

    def measure(self, on_measured: Callable[[Limits | Step], None]) -> None:
        """Have `on_measured` called with the engine's limits, and then for every step. Call before the first lease."""
        self._on_measured = on_measured
        self._send(Measure())

    async def run(
        self,
        out: trio.abc.SendChannel[Sequence[ToBatcher]],
        inbox: trio.abc.ReceiveChannel[Sequence[FromBatcher]],
        step_timeout: float = math.inf,
    ) -> None:
        """Carry messages until cancelled. Raises `BatcherLost` if the wire fails, or a step outlasts the timeout."""
        cause = "the batcher has exited"
        async with trio.open_nursery() as nursery:

            async def watch() -> None:
                nonlocal cause
                while (now := trio.current_time()) < self._silent_since + step_timeout:  # noqa: ASYNC110
                    await trio.sleep_until(min(self._silent_since, now) + step_timeout)
                cause = f"the batcher has not answered for {step_timeout:g} s"
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch)
            nursery.start_soon(self._write, out)
            try:
                with suppress(trio.BrokenResourceError):
                    async for frame in inbox:
                        self._deliver(frame)
            except BadFrame:
                cause = "the batcher has sent something unreadable"
            except BatcherLost as error:
                cause = str(error)
            nursery.cancel_scope.cancel()
        raise BatcherLost(cause)

    def _send(self, message: ToBatcher) -> None:
        if not self._outgoing:
            self._has_outgoing.set()
        self._outgoing.append(message)
        self._extended = []

    def _extend(self, request: int) -> None:
        if self._extended:
            self._extended.append(request)
        else:
            self._send(Extend(requests := [request]))
            self._extended = requests

    def _take_frame(self) -> list[ToBatcher]:
        frame, self._outgoing, self._extended = self._outgoing, [], []
        return frame

    async def _write(self, out: trio.abc.SendChannel[Sequence[ToBatcher]]) -> None:
        # A frame of results wakes all its requests, and they run before this task does, so their grants share a frame.
        with suppress(trio.BrokenResourceError):
            while True:
                await self._has_outgoing.wait()
                frame, self._has_outgoing = self._take_frame(), trio.Event()
                self._silent_since = min(self._silent_since, trio.current_time())
                await out.send(frame)

    def _deliver(self, frame: Sequence[FromBatcher]) -> None:
        for message in frame:
            if isinstance(message, (Load, Step, Limits)):
                self._note(message)
                continue
            # A step counts as one computed token, however long its draft was.
            computed = isinstance(message, Sampled) and bool(message.tokens)
            if (lease := self._leases.get(message.request)) is None:
                self.wasted_tokens += computed
                continue
            spent = lease.in_engine
            if isinstance(message, Sampled):
                spent, lease.cached = 1, message.cached
            lease.in_engine -= spent
            self._in_engine -= spent
            lease.unread += computed
            try:  # noqa: SIM105
                lease.owner.try_tell(message)
            except Closed:
                pass
        self._silent_since = trio.current_time() if self._in_engine else math.inf

    def _note(self, message: Load | Step | Limits) -> None:
        if isinstance(message, Load):
            self.load = message
        elif self._on_measured:
            self._on_measured(message)
        for request, computed in message.unfinished if isinstance(message, Step) else ():
            if lease := self._leases.get(request):
                lease.computed = computed


class Lease:
    """One request's registration with the engine, owned by its actor.

    No method blocks. Leaving a `with` block releases the lease.
    """

    def __init__(self, link: Link, request: int, owner: Handle[Sampled | Failed], position: int) -> None:
        self._link = link
        self.request, self.owner = request, owner
        # Steps granted and not yet passed to `keep`; those of them that the engine has yet to run; and results that
        # have arrived but that the actor has not read.
        self.credit = self.in_engine = self.unread = 0
        # The number of tokens kept so far, including the prompt.
        self.position = position
        # Prompt tokens found in the prefix cache, and prompt tokens prefilled so far (only after `Link.measure`).
        self.cached = self.computed = 0
        self.paused = False
        self._guesses = 0

    @property
    def running(self) -> int:
        """How many requests share the engine."""
        return len(self._link._leases)

    def grant(self, forced: tuple[int, ...], draft: tuple[int, ...], constraints: tuple[Constraint | int, ...]) -> None:
        """Give credit for one `Sampled`, which goes to the owner. Call `keep` on reading it, before the next grant.

        `forced` is appended to the tokens kept so far, and the next token is sampled under the first constraint. Each
        token of `draft` needs one more constraint, for the token after it.
        """
        self._count_credit()
        self._link._send(Grant(self.request, self.position, forced, draft, constraints))
        self.position += len(forced)
        self._guesses = len(draft) if draft and not isinstance(constraints[0], int) else 0

    def score_prompt(self) -> None:
        """Give credit for one `Sampled` that has the prompt's scores and no tokens."""
        self.grant((), (), ())

    def extend(self) -> None:
        """Give credit for one more `Sampled` under the last grant's constraint, even while a result is outstanding."""
        self._count_credit()
        self._link._extend(self.request)

    def keep(self, count: int) -> None:
        """Keep the first `count` tokens of the result that was just read. The next grant rolls back the rest."""
        self.position += count
        self.credit -= 1
        self.unread = max(0, self.unread - 1)
        if self._guesses:
            accepted = max(0, count - 1)
            self._link.accepted_drafts += accepted
            self._link.rejected_drafts += self._guesses - accepted
            self._guesses = 0

    def pause(self) -> None:
        """Tell the batcher not to wait for this request. It may be preempted until it gives credit again."""
        self.paused = True
        self._link._send(Pause(self.request))

    def release(self) -> None:
        """Free the KV cache blocks before the next step. May be repeated, and works in a cancelled task."""
        if self._link._leases.pop(self.request, None):
            del self._link._by_owner[self.owner]
            self._link._in_engine -= self.in_engine
            self._link.wasted_tokens += self.unread
            self._link.rejected_drafts += self._guesses
            self._link._send(Release(self.request))

    def _count_credit(self) -> None:
        self.credit += 1
        self.in_engine += 1
        self._link._in_engine += 1
        self.paused = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

"""One call, between its request actor and its transport. Whatever the reader has not yet taken is joined."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import trio

from actors.messages import Sampled, Score
from actors.request import INBOX_CAPACITY, Drained, End, RequestMessage, Steering
from actors.runtime import Closed, Died, Handle, Inbox, mailbox
from service.errors import CallError, Status
from service.metrics import Metrics
from service.replies import write_finish, write_logprobs
from service.validation import Request
from stopline.v1 import generation_pb2 as pb
from stopping import Generation, Progress, Reason, Steer

# A reader that is this many tokens behind gets no more until it catches up.
MOST_UNREAD_TOKENS = 256


class Call:
    """The transport waits for `wake`, and then takes `started`, `take_delta()`, `finish` and `error`, in that order.

    Only `steer` is async. The rest may also be used from asyncio code on the same thread.
    """

    def __init__(self, wake: Callable[[], None], streaming: bool, metrics: Metrics) -> None:
        self.id = uuid.uuid4().hex
        self.arrived = time.monotonic()
        self.started: pb.Started | None = None
        self.finish: pb.Finish | None = None
        self.error: CallError | None = None
        self.scope = trio.CancelScope()
        self.handle: Handle[RequestMessage]
        self.inbox: Inbox[RequestMessage]
        self.handle, self.inbox = mailbox(INBOX_CAPACITY)
        self._wake, self._streaming, self._metrics = wake, streaming, metrics
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._reasoning_text: list[str] = []
        self._scores: list[Score] = []
        self._prompt_scores: Sequence[Score] = ()
        self._last_token_at: float | None = None
        self._cached = 0
        self._paused = self._ending = False

    @property
    def over(self) -> bool:
        return self.finish is not None or self.error is not None

    # From the transport.

    def take_delta(self) -> pb.Delta | None:
        if not (self._tokens or self._text or self._reasoning_text or self._prompt_scores):
            return None
        delta = pb.Delta(text="".join(self._text), token_ids=self._tokens, reasoning_text="".join(self._reasoning_text))
        if self.request.trace_eos:
            delta.eos_probabilities.extend(score.watched_probability for score in self._scores)
        if self.request.logprobs:
            delta.logprobs.extend(write_logprobs(self._tokens, self._scores))
        if self._prompt_scores:
            delta.prompt_logprobs.extend(write_logprobs(self.request.prompt[1:], self._prompt_scores))
        self._tokens, self._text, self._reasoning_text, self._scores, self._prompt_scores = [], [], [], [], ()
        if self._paused:
            self._paused = False
            self._tell(Drained())
        return delta

    async def steer(self, steer: Steer) -> None:
        """Returns when the steer has taken effect, or the call has ended."""
        with suppress(Closed, Died):
            await self.handle.ask(lambda done: Steering(steer, done))

    def end(self, reason: Reason) -> None:
        """Ask for a `Finish` now."""
        if not self._ending:
            self._ending = True
            self._tell(End(reason))

    def fail(self, error: CallError) -> None:
        if not self.over:
            self.error = error
            self.drop()
            self._wake()

    def drop(self) -> None:
        """Free whatever the call still holds."""
        self.scope.cancel()

    # From the front and the request actor.

    def begin(self, request: Request, generation: Generation, fingerprint: str) -> None:
        self.request, self._fingerprint = request, fingerprint
        self.started = pb.Started(
            request_id=self.id,
            prompt_tokens=len(request.tokens),
            token_limit=generation.token_limit,
            warnings=generation.warnings,
            seed=request.sampling.seed,
        )
        self._metrics.prompt_tokens.inc(self.started.prompt_tokens)
        if self._streaming:
            self._wake()

    def put(self, progress: Progress, sampled: Sampled | None = None) -> None:
        if self.error is not None:
            return
        tokens, text, reasoning_text, finish = progress
        if tokens:
            self._tokens += tokens
            self._count(len(tokens))
        if text:
            self._text.append(text)
        if reasoning_text:
            self._reasoning_text.append(reasoning_text)
        if sampled is not None:
            self._scores += sampled.scores[: len(tokens)]
            self._prompt_scores = self._prompt_scores or sampled.prompt_scores
            self._cached = sampled.cached
        if finish:
            self.finish = write_finish(finish, self.request, self._cached, self._fingerprint)
            if self.request.fail_on_truncation and finish.reason.truncated and finish.reason is not Reason.CANCELLED:
                cause = f"{finish.reason.name} after {finish.completion_tokens} tokens"
                self.error = CallError(Status.OUT_OF_RANGE, f"the output was truncated by {cause}")
        if finish or self._streaming:
            self._wake()

    def backed_up(self) -> bool:
        self._paused = self._streaming and len(self._tokens) >= MOST_UNREAD_TOKENS
        return self._paused

    def _count(self, tokens: int) -> None:
        now, metrics = time.monotonic(), self._metrics
        metrics.output_tokens.inc(tokens)
        if self._last_token_at is None:
            metrics.first_token.observe(now - self.arrived)
        else:
            metrics.inter_token.observe(now - self._last_token_at)
        self._last_token_at = now

    def _tell(self, message: RequestMessage) -> None:
        with suppress(Closed):
            self.handle.try_tell(message)

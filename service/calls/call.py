"""`Call` buffers one generation's output, between the request actor and the transport."""

from __future__ import annotations

import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from actors.request import INBOX_CAPACITY, Drained, End, RequestMessage, Steering
from actors.runtime import Closed, Died, Handle, Inbox, mailbox
from engine.interface import Sampled, Standing
from service.calls import footprint
from service.calls.group import CallGroup, Prompt
from service.calls.memory import Use
from service.calls.replies import add_logprobs, write_finish, write_steer, write_tool_call
from service.calls.validation import Request
from service.errors import CallError, Status
from service.telemetry.ended import Accepted, EndedCall
from service.telemetry.metrics import Metrics
from stopline.v1 import generation_pb2 as pb
from stopping import Finish, Generation, Progress, Reason, Steer, ToolCall

# Back pressure: generation pauses while the reader is this many tokens behind.
MOST_UNREAD_TOKENS = 256
# The output's memory is counted for this many tokens at a time.
TOKENS_COUNTED = 64

# Tells a transport to look at its call. The argument says whether to hurry: true up to the first text, and at the end.
Wake = Callable[[bool], None]


class Call:
    """The transport waits for `wake`, and then takes `started`, `take_delta()`, `finish` and `error`, in that order.

    Prompt log probabilities, if requested, are in `prompt.scores` before the first token arrives. With no
    `stall_timeout` the call is not streamed, and wakes the transport only at its start and its end. Only `steer` is
    async. The other methods may also be used from asyncio code on the same thread.
    """

    def __init__(
        self, group: CallGroup, prompt: Prompt, wake: Wake, stall_timeout: float | None, metrics: Metrics
    ) -> None:
        self.id, self.group, self.prompt = secrets.token_hex(16), group, prompt
        self.standing = Standing(group.caller.name, prompt.start.priority, group.number)
        self.arrived = time.monotonic()
        self.first_token_at: float | None = None
        self.started: pb.Started | None = None
        # `started.warnings` as `Phrase`s, so that HTTP can rename the fields in them: see `stopping.errors`.
        self.warnings: tuple[str, ...] = ()
        self.finish: pb.Finish | None = None
        self.error: CallError | None = None
        self.handle: Handle[RequestMessage]
        self.inbox: Inbox[RequestMessage]
        self.handle, self.inbox = mailbox(INBOX_CAPACITY)
        self._scope = trio.CancelScope()
        self._wake, self._stall_timeout, self._metrics = wake, stall_timeout, metrics
        self._tokens: list[int] = []
        self._text: list[str] = []
        self._reasoning_text: list[str] = []
        self._tool_calls: list[ToolCall] = []
        # The next Delta, if it has log probabilities. They are far smaller in protobuf than as Python objects.
        self._scored: pb.Delta | None = None
        self._interventions: list[pb.Intervention] = []
        self._position = self._cached = 0
        # Bytes to give back to the group's `Hold` when this call ends, and output tokens that are not counted yet.
        self._held: Counter[Use] = Counter()
        self._uncounted = 0
        # In a replay, characters that the caller already has.
        self._known_text = self._known_reasoning = 0
        self._last_token_at = 0.0
        self._on_first_step: Callable[[], None] | None = None
        self._paused = self._ending = False
        # Whether the transport has taken any text, and whether it has been woken since it last took a Delta.
        self._spoken = self._woken = False

    @property
    def over(self) -> bool:
        return self.finish is not None or self.error is not None

    # From the transport.

    def take_delta(self) -> pb.Delta | None:
        """All the output since the last call, or None. This also resumes a paused generation."""
        self._woken = False
        has_output = self._tokens or self._text or self._reasoning_text or self._tool_calls
        if not (has_output or self._interventions):
            return None
        if self._text or self._reasoning_text:
            self._spoken = True
        delta = pb.Delta(text="".join(self._text), token_ids=self._tokens)
        if self._scored is not None:
            self._scored.MergeFrom(delta)
            delta, self._scored = self._scored, None
        self._text = []
        if self._reasoning_text:
            delta.reasoning_text, self._reasoning_text = "".join(self._reasoning_text), []
        if self._tool_calls:
            delta.tool_calls.extend(map(write_tool_call, self._tool_calls))
            self._tool_calls = []
        if self._interventions:
            delta.interventions.extend(self._interventions)
            self._interventions = []
        self._tokens = []
        if self._paused:
            self._paused, self._scope.deadline = False, math.inf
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
        """End the call with an error, unless it is already over."""
        if not self.over:
            self.error = error
            self.drop()
            self._wake(True)

    def drop(self) -> None:
        """Cancel the call's task, which frees all that it holds. May be repeated."""
        self._scope.cancel()

    # From the dispatcher and the request actor.

    @contextmanager
    def running(self) -> Iterator[None]:
        """The block is cancelled when the call is dropped, or when its reader has stalled for too long."""
        try:
            with self._scope, self.inbox:
                yield
        finally:
            for use, size in self._held.items():
                self.group.hold.shrink(size, use)
        if trio.current_time() >= self._scope.deadline:
            raise CallError(Status.DEADLINE_EXCEEDED, f"the stream was not read for {self._stall_timeout:g} s")

    def hold(self, size: int, what: str, use: Use = Use.SETTING_UP) -> None:
        """Count memory that is free again when the `running` block ends. Raises `CallError`."""
        self.group.hold.grow(size, what, use)
        self._held[use] += size

    def begin(
        self,
        request: Request,
        generation: Generation,
        fingerprint: str,
        replayed: Progress | None,
        on_first_step: Callable[[], None],
    ) -> None:
        """Accept the call: set `started`, and queue the output of any replay."""
        self.request, self._on_first_step = request, on_first_step
        self.warnings = request.warnings + generation.phrased_warnings
        if request.replay and replayed:
            self._position = len(request.replay.tokens)
            self._known_text, self._known_reasoning = request.replay.text_length, request.replay.reasoning_length
        self.started = pb.Started(
            request_id=self.id,
            prompt_tokens=len(request.tokens),
            token_limit=generation.token_limit,
            warnings=map(str, self.warnings),
            seed=request.sampling.seed,
            fingerprint=fingerprint,
            prompt_digest=request.prompt_digest,
        )
        self._metrics.prompt_tokens += self.started.prompt_tokens
        if replayed:
            self.put(replayed)
        self._wake(True)

    def put(self, progress: Progress, sampled: Sampled | None = None) -> None:
        if self.error is not None:
            return
        tokens, text, reasoning_text, finish = progress
        if self._known_text or self._known_reasoning:
            text, self._known_text = text[self._known_text :], max(0, self._known_text - len(text))
            known = self._known_reasoning
            reasoning_text, self._known_reasoning = reasoning_text[known:], max(0, known - len(reasoning_text))
        if tokens:
            self._tokens += tokens
            self._count(len(tokens))
        if text:
            self._text.append(text)
        if reasoning_text:
            self._reasoning_text.append(reasoning_text)
        if calls := progress.tool_calls:
            self._tool_calls += calls
            self._metrics.tool_calls.inc(len(calls))
        if sampled is not None:
            self._note(sampled, tokens, finished=finish is not None)
        if self._uncounted >= TOKENS_COUNTED and not finish:
            self._hold_output()
        if finish:
            assert self.started is not None
            cached = min(self._cached, self.started.prompt_tokens)
            self.finish = write_finish(finish, self.request, cached, self.started.fingerprint)
            if self.request.fail_on_truncation and finish.reason is not Reason.CANCELLED:
                self.error = _truncation_error(finish)
            self._wake(True)
        elif self._stall_timeout and not self._woken:
            self._woken = True
            self._wake(not self._spoken)

    def steered(self, steer: Steer) -> None:
        self.hold(footprint.steer_bytes(steer), "the steer", Use.RUNNING)
        self._interventions.append(pb.Intervention(position=self._position, steer=write_steer(steer)))

    def hurried(self, tokens: int) -> None:
        self._interventions.append(pb.Intervention(position=self._position, tokens_in_time=tokens))

    def backed_up(self) -> bool:
        if self._stall_timeout and not self._paused and len(self._tokens) >= MOST_UNREAD_TOKENS:
            self._paused, self._scope.deadline = True, trio.current_time() + self._stall_timeout
        return self._paused

    def ended(self) -> EndedCall:
        accepted = None
        if self.started is not None:
            request, limit = self.request, self.started.token_limit
            tools = len(request.rules.tools.definitions) if request.rules.tools else 0
            accepted = Accepted(request.prompt, request.sampling, request.rules.max_tokens, limit, tools)
        return EndedCall(
            id=self.id,
            caller=self.group.caller.name,
            traceparent=self.group.caller.traceparent,
            operation="chat" if self.prompt.start.HasField("chat") else "text_completion",
            seconds=time.monotonic() - self.arrived,
            first_token_seconds=None if self.first_token_at is None else self.first_token_at - self.arrived,
            accepted=accepted,
            finish=self.finish,
            error=self.error,
        )

    def _hold_output(self) -> None:
        tokens, self._uncounted = self._uncounted, 0
        self.hold(tokens * footprint.A_GENERATED_TOKEN, "the output", Use.RUNNING)
        if self.group.keeps_output:
            self.group.hold.grow(tokens * footprint.kept_token_bytes(self.request), "the reply", Use.RUNNING)

    def _note(self, sampled: Sampled, tokens: tuple[int, ...], finished: bool) -> None:
        self._cached, kept = sampled.cached, len(tokens)
        # This marks the end of prefill. The first token would not, since the rules can force one before any step.
        if self._on_first_step:
            self._on_first_step()
            self._on_first_step = None
        if sampled.prompt_scores:
            self.prompt.scores.rows = sampled.prompt_scores
        if self.request.scoring.prompt:
            self.prompt.scores.settled.set()
        if scores := sampled.scores[:kept]:
            self._scored = delta = self._scored or pb.Delta()
            if self.request.trace_eos:
                delta.eos_probabilities.extend(score.watched_probability for score in scores)
            if self.request.logprobs:
                add_logprobs(delta.logprobs, tokens, scores)
        if kept < len(sampled.tokens) and not finished:
            self._interventions.append(pb.Intervention(position=self._position, refused_token_id=sampled.tokens[kept]))

    def _count(self, tokens: int) -> None:
        now, metrics = time.monotonic(), self._metrics
        self._position += tokens
        self._uncounted += tokens
        metrics.output_tokens += tokens
        if self.first_token_at is None:
            self.first_token_at = now
            metrics.first_token.observe(now - self.arrived)
        else:
            metrics.inter_token.observe(now - self._last_token_at)
        self._last_token_at = now

    def _tell(self, message: RequestMessage) -> None:
        with suppress(Closed):
            self.handle.try_tell(message)


def _truncation_error(finish: Finish) -> CallError | None:
    cause = f"{finish.reason.name} after {finish.completion_tokens} tokens"
    if finish.truncated:
        return CallError(Status.OUT_OF_RANGE, f"the output was truncated by {cause}")
    if finish.reasoning_open:
        return CallError(Status.OUT_OF_RANGE, f"the output has no answer: it was ended inside its trace by {cause}")
    return None

"""The state of one generation across retries and replicas. It does no I/O: the sync and async streams both drive it.

A `Session` keeps all that it has given the caller. When an RPC is lost or shut down, the next RPC sends that as a
`Replay`, and the server sends only what follows. So nothing is repeated or lost, and no resume token is needed.
A tool call arrives with the token that completed it, so the replayed tokens also say which calls the caller has.
"""

from __future__ import annotations

import random
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence

import grpc

from stopline._errors import Error
from stopline._stops import find_split_stops
from stopline.v1 import generation_pb2 as pb

FIRST_DELAY, LONGEST_DELAY = 0.05, 1.0
# After cancel(), retry for at most this many seconds to get the Finish.
PATIENCE_AFTER_CANCEL = 2.0
_UNKNOWN_FIELD = "has a field that this server does not know"

# Sends the RPC's next message. None half-closes the RPC.
Send = Callable[[pb.GenerateRequest | None], None]


class Patience:
    """Whether to try again after an error, and how soon."""

    def __init__(self, timeout: float | None, patience: float, replicas: int, closed: threading.Event) -> None:
        self.closed = closed
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._patience, self._replicas = patience, replicas
        self._failures, self._failing_since = 0, 0.0

    @property
    def time_left(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def renew(self) -> None:
        self._failures = 0

    def shorten(self, patience: float) -> None:
        self._patience = min(self._patience, patience)

    def require_open(self) -> None:
        if self.closed.is_set():
            raise Error(grpc.StatusCode.CANCELLED, "the client was closed")

    def delay_after(self, error: Error) -> float | None:
        """Seconds to wait before the next attempt, or None if the error is final."""
        self.require_open()
        if error.code is not grpc.StatusCode.UNAVAILABLE and error.retry_after is None:
            return None
        now = time.monotonic()
        self._failing_since = self._failing_since if self._failures else now
        self._failures += 1
        # Every replica gets a try before there is any waiting.
        rounds, untried = divmod(self._failures, self._replicas)
        delay = 0.0 if untried else error.retry_after or min(FIRST_DELAY * 2 ** min(rounds - 1, 10), LONGEST_DELAY)
        delay *= random.uniform(1, 1.5)
        ends = [self._failing_since + self._patience, *([] if self._deadline is None else [self._deadline])]
        return delay if now + delay < min(ends) else None


class Session:
    """What a caller can ask of a generation, and read from it."""

    def __init__(self, start: pb.Start, patience: Patience) -> None:
        self.started: pb.Started | None = None
        self.finish: pb.Finish | None = None
        # All the Deltas so far, joined, but for their text.
        self._received = pb.Delta()
        self._text: list[str] = []
        self._reasoning_text: list[str] = []
        self._start = pb.Start()
        self._start.CopyFrom(start)
        if start.HasField("replay"):
            raise ValueError("start.replay is the client's own to set")
        for path, rest in find_split_stops(start.stopping):
            warnings.warn(path + rest, stacklevel=_depth_of_caller())
        self._patience, self._began = patience, time.monotonic()
        # A SHUTDOWN is the Finish only if no other replica takes over.
        self._shutdown: pb.Finish | None = None
        self._lock = threading.Lock()
        self._send: Send | None = None
        self._unconfirmed: deque[pb.Steer] = deque()
        self._cancelled = False
        self._sends_digest = True
        self._fails_on_truncation = start.stopping.fail_on_truncation

    @property
    def text(self) -> str:
        """The answer so far."""
        return "".join(self._text)

    @property
    def reasoning_text(self) -> str:
        return "".join(self._reasoning_text)

    @property
    def tool_calls(self) -> list[pb.ToolCall]:
        """The complete tool calls so far. An unfinished call appears only in `finish.cut_call`."""
        return list(pb.Delta(tool_calls=self._received.tool_calls).tool_calls)

    def steer(
        self, *, max_tokens: int | None = None, add_stop_strings: Sequence[str] = (), wrap_up: bool = False
    ) -> None:
        """Change the budget, add stops, or ask for a clean end. Never blocks, and does nothing after the end."""
        stops = [add_stop_strings] if isinstance(add_stop_strings, str) else add_stop_strings
        steer = pb.Steer(max_tokens=max_tokens, add_stop_strings=stops, wrap_up=wrap_up)
        with self._lock:
            self._unconfirmed.append(steer)
            if self._send:
                self._send(pb.GenerateRequest(steer=steer))

    def cancel(self) -> None:
        """Ask for a `Finish` now. Go on reading to get it."""
        with self._lock:
            if self._send and not self._cancelled:
                self._send(pb.GenerateRequest(cancel=pb.Cancel()))
            self._cancelled = True
            self._patience.shorten(PATIENCE_AFTER_CANCEL)

    def _connect(self, send: Send) -> None:
        with self._lock:
            self._send = send
            send(pb.GenerateRequest(start=self._next_start()))
            for steer in self._unconfirmed:
                send(pb.GenerateRequest(steer=steer))
            if self._cancelled:
                send(pb.GenerateRequest(cancel=pb.Cancel()))

    def _disconnect(self) -> None:
        with self._lock:
            if self._send:
                self._send(None)
            self._send = None

    def _receive(self, reply: pb.GenerateResponse) -> pb.Delta | None:
        """May raise `Error`, which ends the call as if it were the server's."""
        if reply.HasField("started"):
            self.started = self.started or reply.started
            _require_same_prompt(self.started, reply.started)
        elif reply.HasField("finish"):
            _require_every_call(len(self._received.tool_calls), reply.finish)
            if reply.finish.reason == pb.FINISH_REASON_SHUTDOWN:
                self._shutdown = reply.finish
            else:
                self.finish = reply.finish
        elif reply.HasField("delta"):
            self._keep(reply.delta)
            return reply.delta
        return None

    def _delay_after(self, error: Error | None) -> float | None:
        """After a call's end: how long to wait before the next, or None if the generation is over. May raise."""
        truncated = error is not None and error.code is grpc.StatusCode.OUT_OF_RANGE
        # fail_on_truncation may be the server's default, which the client learns only from this status.
        self._fails_on_truncation |= truncated
        if self.finish is None:
            if error and self._stops_sending_digest(error):
                return 0.0
            lost = Error(grpc.StatusCode.UNAVAILABLE, "the call ended without a Finish")
            if (delay := self._patience.delay_after(lost if error is None or truncated else error)) is not None:
                return delay
            if self._shutdown is None:
                raise error or lost
            self.finish = self._shutdown
        # The OUT_OF_RANGE after a Finish may have been lost with its connection, so the client raises it itself.
        asked = self._fails_on_truncation and self.finish.reason != pb.FINISH_REASON_CANCELLED
        if error and truncated:
            raise error
        if asked and self.finish.truncated:
            reason = pb.FinishReason.Name(self.finish.reason).removeprefix("FINISH_REASON_")
            raise Error(grpc.StatusCode.OUT_OF_RANGE, f"the output was truncated by {reason}")
        if asked and self.finish.reasoning_open:
            raise Error(grpc.StatusCode.OUT_OF_RANGE, "the output ended inside its trace, so there is no answer")
        return None

    def _stops_sending_digest(self, error: Error) -> bool:
        """In a rolling upgrade, a replica of version 0.1.0 refuses a `Replay` for having a digest."""
        if not (self._sends_digest and self.started and self.started.prompt_digest):
            return False
        self._sends_digest = not (error.code is grpc.StatusCode.INVALID_ARGUMENT and _UNKNOWN_FIELD in error.details)
        return not self._sends_digest

    def _require_finish(self) -> None:
        """A stream that was dropped or has failed must not end like a whole one when it is read again."""
        if self.finish is None:
            raise Error(grpc.StatusCode.CANCELLED, "the stream has been dropped or has failed, so it has no Finish")

    def _joined(self) -> pb.CompleteResponse:
        response = pb.CompleteResponse(started=self.started, output=self._received, finish=self.finish)
        response.output.text, response.output.reasoning_text = self.text, self.reasoning_text
        return response

    def _keep(self, delta: pb.Delta) -> None:
        self._patience.renew()
        self._shutdown = None
        self._received.MergeFrom(delta)
        self._text.append(delta.text)
        self._reasoning_text.append(delta.reasoning_text)
        for intervention in delta.interventions:
            if intervention.HasField("steer"):
                with self._lock:
                    self._unconfirmed.popleft()

    def _next_start(self) -> pb.Start:
        start = pb.Start()
        start.CopyFrom(self._start)
        if start.stopping.HasField("max_time_ms"):
            spent = int((time.monotonic() - self._began) * 1000)
            start.stopping.max_time_ms = max(0, start.stopping.max_time_ms - spent)
        if self.started is not None:
            start.sampling.seed = self.started.seed
            # Should only the Finish have been lost, max_time_ms tells the server whether it was TIME or CANCELLED.
            if self._cancelled:
                start.stopping.ClearField("max_time_ms")
            elif (left := self._patience.time_left) is not None and not start.stopping.HasField("max_time_ms"):
                start.stopping.max_time_ms = int(min(left * 1000, 2**32 - 1))
            if self._received.prompt_logprobs:
                start.logprobs.prompt = False
            replay = pb.Replay(
                fingerprint=self.started.fingerprint,
                token_ids=self._received.token_ids,
                text_length=len(self.text),
                reasoning_length=len(self.reasoning_text),
                interventions=self._received.interventions,
                prompt_digest=self.started.prompt_digest if self._sends_digest else "",
            )
            start.replay.CopyFrom(replay)
        return start


def _require_same_prompt(first: pb.Started, again: pb.Started) -> None:
    """Checks a replay's prompt, in case the server did not. Without both digests, only the lengths are compared."""
    digests = {first.prompt_digest, again.prompt_digest} - {""}
    if len(digests) > 1 or first.prompt_tokens != again.prompt_tokens:
        cause = "its chat template, or a date that it writes, differs from the first call's"
        raise Error(grpc.StatusCode.INVALID_ARGUMENT, f"this replica makes another prompt of the request: {cause}")


def _require_every_call(received: int, finish: pb.Finish) -> None:
    """A replica with another tool syntax finds other calls in the replayed tokens, and takes them for delivered."""
    if received != finish.tool_calls:
        counts = f"the answer has {finish.tool_calls} tool calls, but {received} were received"
        raise Error(grpc.StatusCode.DATA_LOSS, f"{counts}: give every replica the same tool syntax")


def _depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside this package, for the function that calls this."""
    depth, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        depth, frame = depth + 1, frame.f_back
    return depth

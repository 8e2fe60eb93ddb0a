"""A call that has ended, as its records see it."""

from __future__ import annotations

from dataclasses import dataclass

from engine.interface import Sampling
from service.errors import CallError
from stopline.v1 import generation_pb2 as pb


@dataclass(frozen=True, slots=True)
class Accepted:
    """What is known only of a call that passed validation."""

    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int | None
    token_limit: int
    # How many were declared.
    tools: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EndedCall:
    """With neither a `finish` nor an `error`, its caller went away."""

    id: str
    caller: str
    traceparent: str | None
    # As OpenTelemetry names them: chat or text_completion.
    operation: str
    seconds: float
    first_token_seconds: float | None
    accepted: Accepted | None
    finish: pb.Finish | None
    error: CallError | None

"""The summary of an ended call, from which the metrics, the request log and spans are written."""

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
    # The number of tools that the request declared.
    tools: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EndedCall:
    """If both `finish` and `error` are None, the caller went away."""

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

"""The messages between the front end and the batcher. Both come from one installation, so there are no versions.

    front end                              batcher
    Admit, Grant           ------------>
                           <------------   Sampled or Failed, Load
    Grant, Extend,         ------------>
    Pause or Release

Under `--max-wait`, the front end first sends `Measure`. The batcher answers with `Limits`, and from then on sends a
`Step` with the results of each step.

Positions count tokens from the start of the prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from engine.interface import Capabilities, Constraint, Failed, Sampled, Sampling, Scoring, Standing

# Seconds without a `Beat` after which a rank counts as lost. Importing and compiling can delay a beat for a long time.
SILENCE, SILENCE_WHILE_LOADING = 20, 120


@dataclass(frozen=True, slots=True)
class Admit:
    """Register a request. Nothing is computed for it until its first `Grant`."""

    request: int
    # The prompt, then any output from before a resume.
    tokens: tuple[int, ...]
    prompt_length: int
    sampling: Sampling
    scoring: Scoring
    # Only requests with the same salt share a cached prefix.
    salt: bytes
    standing: Standing


@dataclass(frozen=True, slots=True)
class Grant:
    """Credit for one `Sampled`: keep the first `position` tokens, append `forced`, and sample what follows.

    `constraints` has one item for the next token, and one more for each token of `draft`. An int allows only that
    token. Sampling continues for as long as it agrees with the draft. With no constraints, the prompt is only scored.
    """

    request: int
    position: int
    forced: tuple[int, ...]
    draft: tuple[int, ...]
    constraints: tuple[Constraint | int, ...]


@dataclass(frozen=True, slots=True)
class Extend:
    """Credit for one more `Sampled` for each request, under its last constraint. Sent early, it lets them run ahead."""

    requests: Sequence[int]


@dataclass(frozen=True, slots=True)
class Pause:
    """No grant is coming for now: do not wait for one, and preempt the request if others need its blocks."""

    request: int


@dataclass(frozen=True, slots=True)
class Release:
    """The request has ended: free its blocks."""

    request: int


@dataclass(frozen=True, slots=True)
class Measure:
    """Report the duration of every step, beginning with two dummy steps."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The engine's capacity. `seats` is the most requests that may run at once."""

    cache_tokens: int
    block_tokens: int
    step_tokens: int
    seats: int


@dataclass(frozen=True, slots=True)
class Step:
    """One step's size and duration, and the scheduler's state after it, for predicting waits."""

    tokens: int
    # Includes the wait for grants before the step, unless the batcher was idle.
    seconds: float
    # The answer length for which the scheduler reserves KV cache.
    usual_length: float
    # The room in the cache that running requests save by sharing prefixes.
    shared_tokens: int = 0
    # Each request that is still in prefill, and how many of its tokens are done.
    unfinished: tuple[tuple[int, int], ...] = ()
    # Each caller who has been served more than the least-served one, and by how many tokens.
    leads: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Load:
    """The scheduler's gauges, for the metrics."""

    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Loading:
    """A line for the log, while the model loads."""

    news: str


@dataclass(frozen=True, slots=True)
class LoadFailed:
    cause: str


@dataclass(frozen=True, slots=True)
class Ready:
    """The model is loaded and warmed up. `backend` and `device` are only for display."""

    backend: str
    device: str
    vocabulary_size: int
    context: int
    blocks: int
    cache_tokens: int
    # Also covers the options that change the model's output, such as quantization.
    weights_digest: bytes
    capabilities: Capabilities


@dataclass(frozen=True, slots=True)
class Beat:
    """A rank's heartbeat. `serving` is false while it loads."""

    serving: bool


@dataclass(frozen=True, slots=True)
class Stopped:
    """A rank's last message, with the reason why it exits."""

    cause: str


ToBatcher = Admit | Grant | Extend | Pause | Release | Measure
# Before any of these the batcher sends Loading any number of times, and then Ready or LoadFailed.
FromBatcher = Sampled | Failed | Load | Limits | Step
# With tensor parallelism, each rank also has its own socket, for Loading, a Beat every second, and Stopped.
Message = ToBatcher | FromBatcher | Loading | LoadFailed | Ready | Beat | Stopped

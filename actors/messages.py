"""What the front end and the batcher say to each other. Both come from one installation, so nothing has a version.

    front end                              batcher
    Admit, Grant           ------------>
                           <------------   Sampled or Failed, Load
    Grant, Extend,         ------------>
    Pause or Release

A front end that predicts waits says `Measure` before all else. The batcher answers with `Limits`, and from then on
adds a `Step` to each `Load` that follows one.

Positions count tokens from the start of the prompt.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from engine.interface import Capabilities, Constraint, Failed, Sampled, Sampling, Scoring, Standing

# After so many seconds without a beat, a rank counts as lost. Importing and compiling can hold a beat back for long.
SILENCE, SILENCE_WHILE_LOADING = 20, 120


@dataclass(frozen=True, slots=True)
class Admit:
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

    There is a constraint for that token, and one more for each token of `draft`; a number allows that token alone.
    Sampling goes on for as long as it agrees with the draft. With no constraints, the prompt is only scored.
    """

    request: int
    position: int
    forced: tuple[int, ...]
    draft: tuple[int, ...]
    constraints: tuple[Constraint | int, ...]


@dataclass(frozen=True, slots=True)
class Extend:
    """Credit for one more `Sampled` each, under the last grant's constraint. Sent early, it allows running ahead."""

    requests: Sequence[int]


@dataclass(frozen=True, slots=True)
class Pause:
    """No grant for now: do not wait for one, and give the blocks to others if they need them."""

    request: int


@dataclass(frozen=True, slots=True)
class Release:
    request: int


@dataclass(frozen=True, slots=True)
class Measure:
    """Report every step, beginning with two that are run only to be timed."""


@dataclass(frozen=True, slots=True)
class Limits:
    cache_tokens: int
    block_tokens: int
    step_tokens: int
    seats: int


@dataclass(frozen=True, slots=True)
class Step:
    tokens: int
    # With the wait for credit before it, unless the batcher was idle.
    seconds: float
    # The length of answer that the scheduler keeps room for.
    usual_length: float
    # The room in the cache that running requests save by sharing prefixes.
    shared_tokens: int = 0
    # Each request whose prompt is not finished, and how many of its tokens are.
    unfinished: tuple[tuple[int, int], ...] = ()
    # Each caller who has been served more than the least, and by how many tokens.
    leads: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0


@dataclass(frozen=True, slots=True)
class Loading:
    news: str


@dataclass(frozen=True, slots=True)
class LoadFailed:
    cause: str


@dataclass(frozen=True, slots=True)
class Ready:
    """The model is loaded and warm. The names of the back end and device are only for showing."""

    backend: str
    device: str
    vocabulary_size: int
    context: int
    blocks: int
    cache_tokens: int
    # Also covers the options that change what the weights answer.
    weights_digest: bytes
    capabilities: Capabilities


@dataclass(frozen=True, slots=True)
class Beat:
    """A rank's process is running."""

    serving: bool


@dataclass(frozen=True, slots=True)
class Stopped:
    cause: str


ToBatcher = Admit | Grant | Extend | Pause | Release | Measure
# Before any of these the batcher sends Loading any number of times, and then Ready or LoadFailed.
FromBatcher = Sampled | Failed | Load | Limits | Step
# With several ranks, each has a second socket, which takes its Loading, its Beat every second, and at last Stopped.
Message = ToBatcher | FromBatcher | Loading | LoadFailed | Ready | Beat | Stopped

"""What goes into the engine and what comes out of it, as plain data.

This is the only module of the engine that the front end imports, so it must stay free of NumPy and of model code. The
named tuples cross the socket between the two processes as they are.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, NamedTuple

from stopping import Constraint as Constraint

# The share of the running requests' expected growth that is reserved in the KV cache. It is under 1 because some
# requests end before others have grown.
SHARE_SET_ASIDE = 0.75


class Range(NamedTuple):
    """The values that the sampler can take for an option. The front end refuses others."""

    least: float
    most: float


class Sampling(NamedTuple):
    """How a request's tokens are chosen. With the defaults, they are drawn from the model's own distribution.

    `engine.sampler` gives each field its meaning. The names are those of the proto's `Sampling` message.
    """

    temperature: Annotated[float, Range(0, 1e6)] = 1.0
    top_k: Annotated[int, Range(0, 2**32 - 1)] = 0
    top_p: Annotated[float, Range(0, 1)] = 1.0
    min_p: Annotated[float, Range(0, 1)] = 0.0
    repetition_penalty: Annotated[float, Range(1e-6, 1e6)] = 1.0
    presence_penalty: Annotated[float, Range(-1e6, 1e6)] = 0.0
    frequency_penalty: Annotated[float, Range(-1e6, 1e6)] = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0

    @property
    def greedy(self) -> bool:
        """Whether the likeliest token is always chosen. Any top-p above zero would draw among tied tokens."""
        return not (self.temperature and self.top_p)


class Scoring(NamedTuple):
    """Which log probabilities a request wants with its tokens."""

    output: bool = False
    prompt: bool = False
    # How many of the likeliest tokens each score lists.
    top: int = 0
    # The tokens whose probability, summed, is Score.watched_probability.
    watched: tuple[int, ...] = ()


class Standing(NamedTuple):
    """What the scheduler uses to order a request among others: its caller, priority and group."""

    # Callers share the queue and the batch equally, by tokens.
    caller: str = ""
    # Among one caller's requests, the lower goes first.
    priority: int = 0
    # The `n` choices of one HTTP request share a group number, and take one place in the queue. 0 is no group.
    group: int = 0

    def place(self, arrived: float) -> float:
        """The sort key within a caller's queue. A priority level equals 10 s of waiting, so no request starves."""
        return arrived + 10 * self.priority


class Score(NamedTuple):
    """The model's raw log probabilities at one position, before any penalty, bias, mask or temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]
    watched_probability: float

    def pack(self) -> bytes:
        """Encode in a tenth of the memory, for a prompt's many scores.

        Nothing is lost: prompt scores have no `watched_probability`, and the API's floats have 32 bits.
        """
        return struct.pack("<f" + "If" * len(self.top), self.logprob, *chain.from_iterable(self.top))

    @classmethod
    def unpack(cls, row: bytes) -> Score:
        return cls(struct.unpack_from("<f", row)[0], tuple(struct.iter_unpack("<If", row[4:])), 0.0)


class Sampled(NamedTuple):
    """The output for one grant of credit: a token, or several if a draft was accepted."""

    request: int
    tokens: tuple[int, ...]
    # For each token, whether the mask forbade the one that would have been likeliest.
    overruled: tuple[bool, ...]
    scores: tuple[Score, ...]
    # Packed, for every prompt token but the first. Sent once, with the first tokens.
    prompt_scores: tuple[bytes, ...]
    # How many of the request's initial tokens were found in the prefix cache.
    cached: int


@dataclass(frozen=True, slots=True)
class Failed:
    """A request that cannot go on. The engine has already released it."""

    request: int
    cause: str


class Capabilities(NamedTuple):
    """Facts about a back end, from which the front end sets its defaults without knowing back ends by name."""

    # Up to this many tokens, a step is bound by reading the weights, so checking a draft costs little.
    cheap_rows: int
    # A row's logits have the same bits in any batch, so checking a draft cannot change an answer.
    batch_invariant: bool
    # Steps run on a GPU, which would idle while the front end checks each token, unless requests run ahead.
    accelerated: bool

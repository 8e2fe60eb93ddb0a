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

# Only this share of the running requests' expected growth is kept free, since some end before others have grown.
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
        """Whether the likeliest token is always the choice. Any top-p above zero would draw among those that tie."""
        return not (self.temperature and self.top_p)


class Scoring(NamedTuple):
    """Which scores a request wants with its tokens."""

    output: bool = False
    prompt: bool = False
    # How many of the likeliest tokens each score lists.
    top: int = 0
    # The tokens whose probability, summed, is Score.watched_probability.
    watched: tuple[int, ...] = ()


class Standing(NamedTuple):
    """What decides a request's turn."""

    # Callers share the queue and the batch equally, by tokens.
    caller: str = ""
    # Among one caller's requests, the lower goes first.
    priority: int = 0
    # The choices of one HTTP request have the same number, and queue as one. 0 is a request on its own.
    group: int = 0

    def place(self, arrived: float) -> float:
        """One caller's requests go in this order. A level is worth ten seconds of waiting, so that none starves."""
        return arrived + 10 * self.priority


class Score(NamedTuple):
    """The model's own view of one position, before any penalty, bias, mask or temperature."""

    logprob: float
    top: tuple[tuple[int, float], ...]
    watched_probability: float

    def pack(self) -> bytes:
        """A tenth of the size, for a prompt's many scores. They watch no tokens, and the API's floats have 32 bits."""
        return struct.pack("<f" + "If" * len(self.top), self.logprob, *chain.from_iterable(self.top))

    @classmethod
    def unpack(cls, row: bytes) -> Score:
        return cls(struct.unpack_from("<f", row)[0], tuple(struct.iter_unpack("<If", row[4:])), 0.0)


class Sampled(NamedTuple):
    """What one grant of credit gave: a token, or several if a draft was accepted."""

    request: int
    tokens: tuple[int, ...]
    # For each token, whether the mask forbade the one that would have been likeliest.
    overruled: tuple[bool, ...]
    scores: tuple[Score, ...]
    # Packed, for every prompt token but the first. Sent once, with the first tokens.
    prompt_scores: tuple[bytes, ...]
    # How many of the tokens that the request was admitted with were found in the cache.
    cached: int


@dataclass(frozen=True, slots=True)
class Failed:
    """A request that cannot go on. The engine has already released it."""

    request: int
    cause: str


class Capabilities(NamedTuple):
    """What a back end says of itself, so that the front end can set its defaults without knowing back ends by name."""

    # Up to this many rows, a step's time is mostly that of reading the weights, so a draft costs little.
    cheap_rows: int
    # A row's logits have the same bits in any batch, so checking a draft cannot change an answer.
    batch_invariant: bool
    # Steps run on an accelerator, which would idle while the front end judges a token unless credit is given ahead.
    accelerated: bool

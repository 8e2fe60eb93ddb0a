"""Sampling parameters: their defaults, their ranges, and their form in the API."""

from __future__ import annotations

import secrets

from engine.interface import Sampling
from stopline.v1 import generation_pb2 as pb
from stopping import Model
from stopping.checks import MAX_BIAS, check_range
from stopping.errors import invalid

MAX_BIASED_TOKENS = 1024
# Below this, dividing by the temperature overflows, and the choice is the greedy one anyway.
LEAST_TEMPERATURE = 1e-6

NEUTRAL = Sampling(
    temperature=1.0,
    top_k=0,
    top_p=1.0,
    min_p=0.0,
    repetition_penalty=1.0,
    presence_penalty=0.0,
    frequency_penalty=0.0,
    logit_bias=(),
    seed=0,
)


def read_sampling(given: pb.Sampling, defaults: Sampling, model: Model) -> Sampling:
    # Through the message, so that a default is rounded to float32 just as it will be in a resume token. The seed is
    # short enough to survive a JSON reader that takes numbers for doubles.
    merged = write_sampling(defaults._replace(seed=secrets.randbits(53)))
    merged.MergeFrom(given)
    values = {name: getattr(merged, name) for name in Sampling._fields}
    sampling = Sampling(**values)._replace(logit_bias=tuple(sorted(merged.logit_bias.items())))
    check_sampling(sampling, model)
    return sampling._replace(temperature=0.0) if sampling.temperature < LEAST_TEMPERATURE else sampling


def write_sampling(sampling: Sampling) -> pb.Sampling:
    values = sampling._asdict()
    values["logit_bias"] = dict(sampling.logit_bias)
    return pb.Sampling(**values)


def check_sampling(sampling: Sampling, model: Model) -> None:
    check_range("sampling.temperature", sampling.temperature, 0, 1e6)
    check_range("sampling.top_k", sampling.top_k, 0, 2**32 - 1)
    check_range("sampling.top_p", sampling.top_p, 0, 1, above=True)
    check_range("sampling.min_p", sampling.min_p, 0, 1)
    check_range("sampling.repetition_penalty", sampling.repetition_penalty, 1e-6, 1e6)
    check_range("sampling.presence_penalty", sampling.presence_penalty, -1e6, 1e6)
    check_range("sampling.frequency_penalty", sampling.frequency_penalty, -1e6, 1e6)
    if (count := len(sampling.logit_bias)) > MAX_BIASED_TOKENS:
        raise invalid("sampling.logit_bias", f" has {count} tokens but the limit is {MAX_BIASED_TOKENS}")
    for token, bias in sampling.logit_bias:
        if token >= (size := len(model.vocabulary)):
            raise invalid("sampling.logit_bias", f" names token {token} but the model's tokens are 0 to {size - 1}")
        check_range(f"sampling.logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)

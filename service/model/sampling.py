"""Sampling options: their defaults, a request's own values, and their protobuf form. `Sampling` lists the options."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterable
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from engine.interface import Range, Sampling
from service.errors import CannotStart
from service.model.checkpoint import Checkpoint
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Model
from stopping.checks import MAX_BIAS, check_range
from stopping.errors import invalid

MAX_BIASED_TOKENS = 1024
# Below this, dividing by the temperature overflows, and the choice is the greedy one anyway.
LEAST_TEMPERATURE = 1e-6
_LAST_OF_FIRST_RELEASE = pb.Sampling.LOGIT_BIAS_FIELD_NUMBER

# The options that are one number each: their type and range. A generation config may give their defaults.
_NUMBERS: dict[str, tuple[type, Range]] = {
    name: get_args(hint)
    for name, hint in get_type_hints(Sampling, include_extras=True).items()
    if get_origin(hint) is Annotated
}


def default_sampling(checkpoint: Checkpoint, operators: Iterable[tuple[str, float]] = ()) -> Sampling:
    """The checkpoint's defaults, with the operator's --sampling-defaults over them.

    Raises `CannotStart` for a bad value in the checkpoint, unless the operator overrides that value.
    """
    config = checkpoint.generation_config
    chosen: dict[str, Any] = dict(operators)
    given = {name: config[name] for name in _NUMBERS if config.get(name) is not None}
    if config.get("do_sample") is False:
        given["temperature"] = 0.0
    checked = {name: _read_default(checkpoint, name, value) for name, value in given.items() if name not in chosen}
    return Sampling(**checked | chosen)


def _read_default(checkpoint: Checkpoint, name: str, value: Any) -> Any:
    shown = checkpoint.gguf.sampling_keys[name] if checkpoint.gguf else f"generation_config.json: {name}"
    way_out = f"correct it{' with gguf-set-metadata' * bool(checkpoint.gguf)}, or set {name} in --sampling-defaults"
    if not isinstance(value, int | float) or not -math.inf < value < math.inf:
        raise CannotStart(f"{shown} is {value!r}, which is not a number: {way_out}")
    kind, bounds = _NUMBERS[name]
    # Some configs switch a count off with -1.
    value = max(0, int(value)) if kind is int else value
    try:
        check_range(shown, value, *bounds)
    except InvalidRequest as error:
        raise CannotStart(f"{error}: {way_out}") from None
    return value


def describe_defaults(defaults: Sampling, operators: Iterable[tuple[str, float]]) -> str:
    """For the start-up log: the temperature and each other option that is in use, with where its value is from."""
    chosen, parts = dict(operators), []
    for name in _NUMBERS:
        value = getattr(defaults, name)
        source = "--sampling-defaults" if name in chosen else "the model" * (value != Sampling._field_defaults[name])
        if source or name == "temperature":
            parts.append(f"{name}={value:.7g}" + (f" (from {source})" if source else ""))
    return ", ".join(parts)


def read_sampling(given: pb.Sampling, defaults: Sampling, model: Model) -> Sampling:
    """A request's options over the defaults, with a random seed if it gave none. Raises `InvalidRequest`."""
    # Merged as protobuf messages, so that a default is rounded to float32 just as it will be in a resume token.
    merged = write_sampling(defaults._replace(seed=random_seed()))
    merged.MergeFrom(given)
    values = {name: getattr(merged, name) for name in Sampling._fields}
    sampling = Sampling(**values)._replace(logit_bias=tuple(sorted(merged.logit_bias.items())))
    _check(sampling, model)
    return sampling._replace(temperature=0.0) if sampling.temperature < LEAST_TEMPERATURE else sampling


def random_seed() -> int:
    """A seed of 53 bits, so that a JSON reader that parses numbers as doubles reads it exactly."""
    return secrets.randbits(53)


def write_sampling(sampling: Sampling) -> pb.Sampling:
    values = sampling._asdict()
    values["logit_bias"] = dict(sampling.logit_bias)
    return pb.Sampling(**values)


def drop_unused_options(sampling: pb.Sampling) -> None:
    """Clear the options that the first release lacked and that are off.

    Resume tokens and batch results store the sampling options. Without this, a new option would make an older server
    refuse every token, and `stopline batch` refuse to carry on any older file.
    """
    for name, off in _later_options():
        if getattr(sampling, name) == off:
            sampling.ClearField(name)


def restore_unused_options(sampling: pb.Sampling) -> None:
    """Undo `drop_unused_options`. An option that was left out was off, whatever this server's default for it is."""
    for name, off in _later_options():
        if not sampling.HasField(name):
            setattr(sampling, name, off)


def _later_options() -> list[tuple[str, Any]]:
    """The options added since the first release, each with the value that switches it off."""
    neutral = write_sampling(Sampling()).ListFields()
    return [(option.name, off) for option, off in neutral if option.number > _LAST_OF_FIRST_RELEASE]


def _check(sampling: Sampling, model: Model) -> None:
    for name, (_, bounds) in _NUMBERS.items():
        check_range(f"sampling.{name}", getattr(sampling, name), *bounds)
    for token, bias in sampling.logit_bias:
        if token >= (size := len(model.vocabulary)):
            raise invalid("sampling.logit_bias", f" names token {token} but the model's tokens are 0 to {size - 1}")
        check_range(f"sampling.logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)

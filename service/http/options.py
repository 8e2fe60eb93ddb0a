"""Maps top-level JSON fields to a `Start`'s options, for those that a protocol has no field of its own for."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import Fields
from stopline.v1 import generation_pb2 as pb
from stopping import Rules

# From each JSON field to its path in a Start. A new sampling or stopping option is here as soon as it is in the proto.
OPTIONS = {
    **{name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: f"stopping.{name}" for name in pb.Stopping.DESCRIPTOR.fields_by_name},
    **{name: name for name in ("reasoning", "format", "resumable", "trace_eos", "cache_salt")},
}


def option_name(path: str) -> str:
    """Where a path in a `Start`, such as `stopping.eos_ramp.bias`, is in the JSON."""
    return path.removeprefix("sampling.").removeprefix("stopping.")


def read_landing(body: Fields, start: pb.Start, by_default: bool) -> bool | None:
    """Take the field `land`, once `start` has its format and its options. Returns its value, or None if unset."""
    land, stopping = body.take("land", bool), start.stopping
    if land and start.format.no_landing:
        raise refuse("land", "is true but so is format.no_landing: drop one")
    for key in ("land_within", "land_on_time"):
        if land is False and getattr(stopping, key):
            raise refuse("land", f"is false but {key} asks to land: drop one")
    # A resume token carries the first request's choice, and the answer must go on as it began.
    lands = (by_default or stopping.land_on_time or "resume_token" in body) if land is None else land
    if start.format.WhichOneof("kind") and not lands:
        start.format.no_landing = True
    return land


def landing_warnings(land: bool | None, rules: Rules) -> list[str]:
    """Warnings for a `land` that has no effect. `rules` are the accepted call's, including a resume token's."""
    if rules.format is None:
        in_vain = land and not (rules.land_within or rules.land_on_time)
        return ["land does nothing without a format: to end on a sentence, set land_within"] if in_vain else []
    if land is rules.format.no_landing:
        return ["land does nothing here, since resume_token carries the first request's choice"]
    return []

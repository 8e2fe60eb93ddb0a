"""The options of a `Start` as top-level JSON fields. A protocol takes so those that it has no field of its own for."""

from __future__ import annotations

from stopline.v1 import generation_pb2 as pb

# From each JSON field to its path in a Start. A new sampling or stopping option is here as soon as it is in the proto.
OPTIONS = {
    **{name: f"sampling.{name}" for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: f"stopping.{name}" for name in pb.Stopping.DESCRIPTOR.fields_by_name},
    **{name: name for name in ("reasoning", "format", "resumable", "trace_eos", "cache_salt")},
}


def option_name(path: str) -> str:
    """Where a path in a `Start`, such as `stopping.eos_ramp.bias`, is in the JSON."""
    return path.removeprefix("sampling.").removeprefix("stopping.")

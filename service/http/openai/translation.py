"""What the readers of one request's fields build up between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from stopline.v1 import generation_pb2 as pb


@dataclass(slots=True)
class Translation:
    # All but the input, which may differ between the choices.
    rules: pb.Start = field(default_factory=pb.Start)
    # The caller's names for paths in a Start, where they are not the options' own.
    names: dict[str, str] = field(default_factory=dict)
    # About fields that were accepted and do nothing. They already have the caller's names.
    warnings: list[str] = field(default_factory=list)
    # The texts of which the answer must be one, if the format is such a list.
    labels: tuple[str, ...] = ()

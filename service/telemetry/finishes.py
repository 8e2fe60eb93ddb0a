"""A `Finish` as the plain fields that logs, results and the terminal share."""

from __future__ import annotations

from typing import Any

from stopline.v1 import generation_pb2 as pb


def reason_name(finish: pb.Finish) -> str:
    return pb.FinishReason.Name(finish.reason).removeprefix("FINISH_REASON_")


def finish_fields(finish: pb.Finish) -> dict[str, Any]:
    return {
        "reason": reason_name(finish),
        **{name: getattr(finish, name) for name in ("truncated", "landed", "reasoning_cut", "reasoning_open")},
        **{field.name: getattr(finish.usage, field.name) for field in finish.usage.DESCRIPTOR.fields},
    }

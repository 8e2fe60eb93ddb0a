"""Names for the finish reasons, which protobuf's Python classes hold as bare integers."""

from __future__ import annotations

from enum import Enum, EnumType, IntEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

    from stopline.v1 import generation_pb2 as pb

    class _BothEnums(EnumType, EnumTypeWrapper): ...

    # The stubs give `Finish.reason` a type of its own. Unless the members have that type too, a strict type checker
    # calls `finish.reason == FinishReason.EOS` a comparison that can never hold.
    class _Number(pb.FinishReason, Enum, metaclass=_BothEnums): ...

else:
    _Number = IntEnum


class FinishReason(_Number):
    """Why a generation ended. A member equals the number in `Finish.reason`, and prints as its name.

    `FinishReason(finish.reason)` also takes a number that only a newer server knows, and names it `UNKNOWN_<number>`.
    """

    UNSPECIFIED = 0
    EOS = 1
    STOP_STRING = 2
    STOP_TOKEN = 3
    STOP_PATTERN = 4
    FORMAT_COMPLETE = 5
    MAX_TOKENS = 6
    CONTEXT = 7
    TIME = 8
    REPETITION = 9
    CANCELLED = 10
    SHUTDOWN = 11
    TOOL_CALL = 12

    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.name, spec)

    @classmethod
    def _missing_(cls, value: object) -> FinishReason | None:
        if not isinstance(value, int):
            return None
        unknown = int.__new__(cls, value)
        unknown._name_, unknown._value_ = f"UNKNOWN_{value}", value
        return unknown

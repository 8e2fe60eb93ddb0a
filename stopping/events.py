"""What a generation gives back."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Reason(enum.Enum):
    EOS = enum.auto()
    STOP_STRING = enum.auto()
    STOP_TOKEN = enum.auto()
    STOP_PATTERN = enum.auto()
    FORMAT_COMPLETE = enum.auto()
    MAX_TOKENS = enum.auto()
    CONTEXT = enum.auto()
    TIME = enum.auto()
    REPETITION = enum.auto()
    CANCELLED = enum.auto()
    SHUTDOWN = enum.auto()
    TOOL_CALL = enum.auto()

    @property
    def truncated(self) -> bool:
        """True unless the model or one of the caller's stops ended the output."""
        return self not in _COMPLETE


_COMPLETE = {Reason.EOS, Reason.STOP_STRING, Reason.STOP_TOKEN, Reason.STOP_PATTERN, Reason.FORMAT_COMPLETE}
_COMPLETE |= {Reason.TOOL_CALL}


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A call that the model finished."""

    id: str
    name: str
    # A JSON object.
    arguments: str
    # How many calls came before it, in earlier parts too.
    index: int
    # How many characters of this part's text came before it.
    text_offset: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CutCall:
    """A call that the model had not finished, or a scrap that could have become one."""

    # Empty unless the model got as far as that.
    name: str
    # What the model wrote, markers included.
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """With the prompt and the rules, all that is needed to go on exactly. The rest is rebuilt from the tokens."""

    tokens: tuple[int, ...]
    # Every stop string, steered ones too.
    stop_strings: tuple[str, ...]
    answer_sent: int
    trace_sent: int
    forced: tuple[int, ...] = ()
    reasoning_cut: bool = False
    reasoning_barred: bool = False
    wrapping_up: bool = False
    lost_choice: bool = False
    cut_pointer: str | None = None
    # It is wrapping up for lack of time, not at the caller's wish.
    out_of_time: bool = False
    # Characters of white space that a format has passed over. Any others are the document's own.
    passed_over: int = 0
    # Whether the markers brought their family's headers and footer. The first release read every pair as just a pair.
    has_layout: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    reason: Reason
    completion_tokens: int
    landed: bool = False
    matched_text: str = ""
    matched_token_id: int | None = None
    cut_pointer: str | None = None
    reasoning_tokens: int = 0
    overruled_tokens: int = 0
    reasoning_cut: bool = False
    reasoning_open: bool = False
    held_text: str = ""
    snapshot: Snapshot | None = None
    # All of this part's calls.
    tool_calls: tuple[ToolCall, ...] = ()
    cut_call: CutCall | None = None

    @property
    def truncated(self) -> bool:
        return self.reason.truncated


class Progress(NamedTuple):
    """The tokens that were kept, the text that became safe to show, and the end if it has come."""

    tokens: tuple[int, ...]
    text: str
    reasoning_text: str
    finish: Finish | None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that these tokens closed. They are no item of the tuple, which callers unpack."""
        return ()


class _ProgressWithCalls(Progress):
    tool_calls: tuple[ToolCall, ...] = ()


def with_calls(progress: Progress, calls: Sequence[ToolCall]) -> Progress:
    if not calls:
        return progress
    made = _ProgressWithCalls(*progress)
    made.tool_calls = tuple(calls)
    return made


def join_progress(steps: Sequence[Progress]) -> Progress:
    """Steps that followed each other, as one."""
    joined = Progress(
        tuple(token for step in steps for token in step.tokens),
        "".join(step.text for step in steps),
        "".join(step.reasoning_text for step in steps),
        steps[-1].finish if steps else None,
    )
    return with_calls(joined, [call for step in steps for call in step.tool_calls])


class Constraint(NamedTuple):
    """What the model may choose next."""

    # One bit a token, lowest bit first. None allows all.
    mask: bytes | None = None
    banned: tuple[int, ...] = ()
    bias: tuple[tuple[int, float], ...] = ()

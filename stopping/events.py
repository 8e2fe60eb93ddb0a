"""What a `Generation` returns: progress, constraints, tool calls, the finish, and a snapshot to resume from."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Reason(enum.Enum):
    """Why a generation ended. docs/stopping.md says when each applies."""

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
        """False if the model, a stop, a completed format or a last tool call ended the output. Otherwise True."""
        return self not in _COMPLETE


_COMPLETE = {Reason.EOS, Reason.STOP_STRING, Reason.STOP_TOKEN, Reason.STOP_PATTERN, Reason.FORMAT_COMPLETE}
_COMPLETE |= {Reason.TOOL_CALL}


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    """A tool call that the model finished. Below, a *part* is one stretch of a resumed output."""

    id: str
    name: str
    # The text of a JSON object.
    arguments: str
    # How many calls came before it, in earlier parts too.
    index: int
    # How many characters of this part's text came before it.
    text_offset: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CutCall:
    """A tool call that was truncated, or a fragment that could have begun one. Never execute it."""

    # The tool's name, or empty if the model had not finished it.
    name: str
    # What the model wrote, markers included.
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """The state from which a truncated output resumes exactly, given the same prompt and rules.

    It holds the tokens, and only the state that replaying them cannot rebuild. Pass it on unchanged, as `resume`.
    """

    tokens: tuple[int, ...]
    # Every stop string, steered ones too.
    stop_strings: tuple[str, ...]
    # How many characters of the answer, and of the trace, the caller has been given.
    answer_sent: int
    trace_sent: int
    forced: tuple[int, ...] = ()
    reasoning_cut: bool = False
    # Whether the format left no room for a trace, so that an open marker is plain text.
    reasoning_barred: bool = False
    wrapping_up: bool = False
    # Whether a format has overridden the model in order to close the document.
    lost_choice: bool = False
    cut_pointer: str | None = None
    # Whether `wrapping_up` was caused by a time limit, rather than by the caller.
    out_of_time: bool = False
    # How many characters of white space a format has skipped. Any other white space belongs to the document.
    passed_over: int = 0
    # Whether the markers are read with their family's headers and footer. Snapshots from 0.1.0 are read without.
    has_layout: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Finish:
    """How a generation ended. Counts are for this part only, if the output was resumed."""

    reason: Reason
    completion_tokens: int
    # Whether a truncated output ended cleanly: on a sentence end, or as a valid document.
    landed: bool = False
    # The stop string or pattern match, or else the end or stop token, that ended the output.
    matched_text: str = ""
    matched_token_id: int | None = None
    # For landed JSON, the JSON Pointer of the first value that was cut or filled in.
    cut_pointer: str | None = None
    # The tokens of the trace.
    reasoning_tokens: int = 0
    # How many times a format or a tool call overrode the model's first choice.
    overruled_tokens: int = 0
    reasoning_cut: bool = False
    # Whether the output ended inside the trace, and so has no answer.
    reasoning_open: bool = False
    # Text that was kept back for a resume. Append it if you do not resume.
    held_text: str = ""
    # Set after `SHUTDOWN`, and after any other truncation under `Rules.resumable`.
    snapshot: Snapshot | None = None
    # All the tool calls that this part finished.
    tool_calls: tuple[ToolCall, ...] = ()
    cut_call: CutCall | None = None

    @property
    def truncated(self) -> bool:
        """Whether the output was cut short. A landed output is truncated too."""
        return self.reason.truncated


class Progress(NamedTuple):
    """The result of a step: the accepted tokens, the text that became safe to show, and any `Finish`.

    `text` and `reasoning_text` are new since the previous `Progress`, and are never taken back.
    """

    tokens: tuple[int, ...]
    text: str
    reasoning_text: str
    finish: Finish | None

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that these tokens closed. Not an item of the tuple, because callers unpack four items."""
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
    """Merge consecutive steps into one `Progress`."""
    joined = Progress(
        tuple(token for step in steps for token in step.tokens),
        "".join(step.text for step in steps),
        "".join(step.reasoning_text for step in steps),
        steps[-1].finish if steps else None,
    )
    return with_calls(joined, [call for step in steps for call in step.tool_calls])


class Constraint(NamedTuple):
    """What to apply to the next logits before sampling."""

    # One bit for each token, lowest bit first, set if the token is allowed. None allows all.
    mask: bytes | None = None
    # Tokens that are not allowed, whatever the mask says.
    banned: tuple[int, ...] = ()
    # Pairs of a token and an amount to add to its logit.
    bias: tuple[tuple[int, float], ...] = ()

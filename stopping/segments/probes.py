"""Detect a chat template's reasoning markers, by rendering sample chats and seeing what it writes or removes.

Searching the template's source is unreliable: a marker may appear only in a comment, or be assembled from parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from stopping.segments.families import KNOWN_MARKERS, markers_shown

# Takes the messages and the template's variables by name. None if the template refuses them.
RenderProbe = Callable[..., str | None]

_QUESTION = {"role": "user", "content": "probe-question"}
_ANSWER, _TRACE = "probe-answer", "probe-trace"
_FUNCTION = {"name": "probe", "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
# Nine letters and digits, as Mistral's templates demand.
CALL_ID = "probe0001"
TOOL_CALL = {"id": CALL_ID, "type": "function", "function": {"name": "probe", "arguments": {}}}
_SWITCHES = ("enable_thinking", "thinking")
_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    dict.fromkeys(_SWITCHES, True),
    dict.fromkeys(_SWITCHES, False),
    {"tools": [{"type": "function", "function": _FUNCTION}]},
)


def probe_markers(render: RenderProbe) -> tuple[str, str] | None:
    """The open and the close marker, or None for a template that shows no known pair."""
    written = (
        render(messages, add_generation_prompt=prompting, **options)
        for messages, prompting in _chats()
        for options in _OPTIONS
    )
    return markers_shown("\0".join(filter(None, written))) or _markers_cut(render)


def _chats() -> Iterator[tuple[list[dict[str, Any]], bool]]:
    """Sample chats, each with its `add_generation_prompt`. The answers put a trace wherever some template reads one."""
    yield [_QUESTION], True
    yield [{"role": "system", "content": "probe-system"}, _QUESTION], True
    traces = dict.fromkeys(("reasoning_content", "reasoning", "thinking", "thought"), _TRACE)
    answers: list[dict[str, Any]] = [
        {"content": _ANSWER},
        {"content": _ANSWER, **traces},
        {"content": "", "tool_calls": [TOOL_CALL], "tool_plan": _TRACE, **traces},
        {"content": [{"type": "thinking", "thinking": _TRACE}, {"type": "text", "text": _ANSWER}]},
        {"content": {"blocks": [{"type": "thoughts", "text": _TRACE}, {"type": "response", "text": _ANSWER}]}},
    ]
    for answer in answers:
        yield [_QUESTION, {"role": "assistant", **answer}], False


def _markers_cut(render: RenderProbe) -> tuple[str, str] | None:
    """Some templates never write a marker, and only cut old traces out of the history."""

    def cuts(open: str, close: str) -> bool:
        old = {"role": "assistant", "content": open + _TRACE + close + _ANSWER}
        messages = [_QUESTION, old, _QUESTION, {"role": "assistant", "content": "probe-last"}, _QUESTION]
        written = render(messages, add_generation_prompt=True) or ""
        return _ANSWER in written and _TRACE not in written

    # Several families may cut at the same marker. The evidence supports only the one with the shortest close marker.
    found = [pair for pair in KNOWN_MARKERS if cuts(*pair)]
    return min(found, key=lambda pair: len(pair[1]), default=None)

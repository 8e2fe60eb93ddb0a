"""Applies a protocol's own thinking fields. They may repeat stopline's extra fields, but not contradict them."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import Fields, shown
from service.http.translating.translation import Translation
from stopline.v1 import generation_pb2 as pb

_SUMMARIES = ("auto", "concise", "detailed")


def read_reasoning(given: Fields, into: Translation) -> str | None:
    """Read stopline's fields from OpenAI's `reasoning` object. Returns the kind of summary that it asks for."""
    for key in pb.Reasoning.DESCRIPTOR.fields_by_name:
        given.take_into(key, into.rules, f"reasoning.{key}")
    wanted = None
    for key in ("generate_summary", "summary"):
        if summary := given.take(key, str):
            if summary not in _SUMMARIES:
                raise refuse(given.name(key), f"is {shown(summary)} but must be auto, concise or detailed")
            into.warnings.append(f"{given.name(key)} does nothing, since the reply has the whole trace")
            wanted = summary
    return wanted


def set_thinking_option(into: Translation, path: str, value: bool | int | str, name: str) -> None:
    """Set an option, or raise `Refusal` if it already has another value. `name` is the caller's field.

    `path` is `chat.enable_thinking`, `chat.reasoning_effort` or `reasoning.max_tokens`.
    """
    parent, _, key = path.partition(".")
    message = getattr(into.rules, parent)
    if any(field.name == key and other != value for field, other in message.ListFields()):
        raise refuse(name, f"disagrees with {into.name_of(path)}, which is {shown(getattr(message, key))}: drop one")
    setattr(message, key, value)
    into.names[path] = name


def set_effort(into: Translation, effort: str | None, name: str) -> None:
    """Set the reasoning effort. Call this after the input has been read."""
    if effort and into.rules.HasField("chat"):
        set_thinking_option(into, "chat.reasoning_effort", effort, name)
    elif effort:
        into.warnings.append(f"{name} does nothing, since resume_token carries the prompt")

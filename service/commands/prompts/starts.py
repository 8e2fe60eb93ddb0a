"""A row's `Start`: what the flags say, with the row's input, and with the row's own settings laid over it.

The row wins field by field. A list, such as `stop`, is one field, and so is a format.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

from service.commands.prompts.rows import Prompt
from service.commands.start_flags import rules_from
from service.commands.tool_flags import tools_from
from stopline import Client
from stopline.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from service.commands.prompts.translation import TraitsProbe, Translated

# The fields of a `Start` that each key of a body replaces, even with a value such as 0, false or an empty list.
_REPLACED = {
    **{name: (f"sampling.{name}",) for name in pb.Sampling.DESCRIPTOR.fields_by_name},
    **{name: (f"stopping.{name}",) for name in pb.Stopping.DESCRIPTOR.fields_by_name if name != "fail_on_truncation"},
    "stop": ("stopping.stop_strings",),
    "include_stop_str_in_output": ("stopping.include_stop",),
    "thinking_token_budget": ("reasoning.max_tokens",),
    "tools": ("tools.definitions",),
    "tool_choice": ("tools.choice", "tools.only"),
    "response_format": ("format",),
    "priority": ("priority",),
}


class RowStarts:
    """Makes the `Start` of each row of one run. It may be called from many threads."""

    def __init__(self, client: Client, model: pb.DescribeResponse, flags: argparse.Namespace) -> None:
        self._client, self._model, self._flags = client, model, flags
        # Under --row-settings, flags such as --tool-choice may be given for tools that only the rows declare.
        self._shared = rules_from(flags, tools_from(argparse.Namespace(**vars(flags) | {"tools": flags.tools or []})))

    def from_flags(self) -> pb.Start:
        """The rules of a row that has no settings, with no input."""
        start = pb.Start()
        start.CopyFrom(self._shared)
        _drop_idle_options(start)
        return start

    def for_row(self, prompt: Prompt, seed: int | None) -> tuple[pb.Start, list[str]]:
        """The `Start`, and warnings about the row. `seed` is for a row that has none of its own.

        Raises `ValueError` for a bad row, and `Error` if the server fails.
        """
        start, request, warnings = pb.Start(), prompt.request, []
        start.CopyFrom(self._shared)
        if seed is not None:
            start.sampling.seed = seed % 2**64
        if request is None or request.endpoint is None:
            set_input(start, prompt, self._flags, self._model.has_chat_template)
        thinking = getattr(self._flags, "thinking", None)
        if request is not None:
            from service.commands.prompts.translation import translate

            own = translate(request, self._flags, self._probe.traits_for(request))
            if request.model not in (None, "", self._model.model):
                warnings.append(f"the row names the model {request.model!r:.80}, but is sent to {self._model.model}")
            warnings += [*own.warnings, *_lay_over(start, own, request.body)]
        if start.HasField("chat"):
            _add_system(start.chat, self._flags.system)
            if thinking is not None and not start.chat.HasField("enable_thinking"):
                start.chat.enable_thinking = thinking
        elif thinking is not None:
            warnings.append("--thinking and --no-thinking do nothing for a plain completion, which has no template")
        _drop_idle_options(start)
        return start, warnings

    @cached_property
    def _probe(self) -> TraitsProbe:
        from service.commands.prompts.translation import TraitsProbe

        return TraitsProbe(self._client, self._model)


def set_input(start: pb.Start, prompt: Prompt, flags: argparse.Namespace, has_chat_template: bool) -> None:
    """For a plain row. Its text is a user's message, unless --raw is given or the model has no chat template."""
    if prompt.text is not None and (flags.raw or not (has_chat_template or flags.system is not None)):
        start.prompt = prompt.text
        return
    start.chat.CopyFrom(pb.Chat(messages=prompt.messages or [{"role": "user", "content": prompt.text or ""}]))
    _add_system(start.chat, flags.system)


def _add_system(chat: pb.Chat, system: str | None) -> None:
    if system is not None and chat.messages[0].role not in ("system", "developer"):
        chat.messages.insert(0, pb.ChatMessage(role="system", content=system))


def _lay_over(start: pb.Start, own: Translated, body: dict[str, Any]) -> list[str]:
    """Merge the row's `Start` into that of the flags. Returns warnings about settings that can have no effect."""
    row, warnings = own.start, []
    for path in _replaced_paths(row, body):
        *parents, name = path.split(".")
        # Clearing a field would create its parent, and an empty `reasoning` switches reasoning on.
        if all(map(start.HasField, parents)):
            reduce(getattr, parents, start).ClearField(name)
    if "tool_choice" not in body and row.HasField("tools"):
        row.tools.ClearField("choice")
    if start.HasField("prompt") and row.HasField("chat"):
        if row.chat.ListFields():
            warnings.append("the chat template's options do nothing, since this prompt is sent without the template")
        row.ClearField("chat")
    start.MergeFrom(row)
    if not start.format.WhichOneof("kind"):
        return warnings + ["land does nothing without a format"] * bool(own.land)
    if own.land is not None:
        start.format.no_landing = not own.land
    # As over HTTP. A stop and a format that are both from the flags are left for the server to refuse.
    for name in ("stop_strings", "stop_patterns"):
        if getattr(start.stopping, name) and (getattr(row.stopping, name) or row.format.WhichOneof("kind")):
            start.stopping.ClearField(name)
            warnings.append(f"the {name.replace('_', ' ')} do nothing beside a format, which they could cut open")
    return warnings


def _replaced_paths(row: pb.Start, body: dict[str, Any]) -> Iterator[str]:
    for key in body:
        yield from _REPLACED.get(key, ())
    yield from (f"reasoning.{key}" for key in body.get("reasoning", ()) if key in ("answer_reserve", "already_open"))
    if row.format.WhichOneof("kind") or body.get("text", {}).get("format"):
        yield "format"


def _drop_idle_options(start: pb.Start) -> None:
    """Options for tools or for a format, in a request that has none."""
    if not start.tools.definitions:
        start.ClearField("tools")
    if not start.format.WhichOneof("kind"):
        start.ClearField("format")

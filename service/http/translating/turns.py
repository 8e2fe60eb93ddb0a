"""Builds a chat's messages from the separate text, trace, call and result items of Responses and Messages."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from service.calls.chats import MAX_CHAT_CALLS
from service.calls.inputs import MAX_CHAT_MESSAGES
from service.http.errors import refuse
from service.http.fields import Fields, checked, shown
from service.http.translating.traits import AnyModel, traits_of
from service.http.translating.translation import Translation
from service.threads import stop_if_abandoned
from stopline.v1 import generation_pb2 as pb

_INSTRUCTIONS = ("system", "developer")
_ITEMS_BETWEEN_CHECKS = 256


@dataclass(slots=True)
class _Turn:
    message: pb.ChatMessage
    texts: list[str] = field(default_factory=list)
    traces: list[str] = field(default_factory=list)


class Turns:
    """Merges consecutive items of one role into one message, since many chat templates require roles to alternate.

    Each `where` is the caller's name for the item, for errors. `into.rules.chat` is complete after `close`.
    """

    def __init__(self, into: Translation, loaded: AnyModel, key: str) -> None:
        self._into, self._loaded, self._key = into, loaded, key
        self._turns: list[_Turn] = []
        self._past_instructions, self._calls = False, 0
        self._moved: list[str] = []
        into.rules.chat.SetInParent()
        into.names |= {"chat": key, "chat.messages": key}

    def add_text(self, role: str, text: str, where: str) -> None:
        if role not in _INSTRUCTIONS or not self._past_instructions or self._takes_late_instructions:
            self._turn(role, where).texts.append(text)
            return
        self._moved.append(where)
        # After a result, a user's message would end the assistant's turn, which some templates refuse.
        last = self._turns[-1]
        (last if last.message.role == "tool" else self._turn("user", where)).texts.append(text)

    def add_field(self, role: str, text: str, key: str) -> None:
        """A message that is the whole of a top-level field."""
        self.add_text(role, text, key)
        self._name({".role": key, ".content": key})

    def add_trace(self, text: str, where: str) -> None:
        if text:
            self._turn("assistant", where).traces.append(text)
            self._name({".reasoning": where})

    def add_call(self, call: pb.ToolCall, where: str, id_key: str, arguments_key: str) -> None:
        if self._calls == MAX_CHAT_CALLS:
            raise refuse(self._key, f"has more than {MAX_CHAT_CALLS} tool calls, which is the limit: send fewer")
        calls = self._turn("assistant", where).message.tool_calls
        path = f".tool_calls[{len(calls)}]"
        self._name({".tool_calls": where, path: where})
        self._name({f"{path}.id": f"{where}.{id_key}", f"{path}.arguments": f"{where}.{arguments_key}"})
        calls.append(call)
        self._calls += 1

    def add_result(self, call_id: str, text: str, where: str, id_key: str, text_key: str) -> None:
        # The validator matches results to calls, but lets a tool's message pass in a chat that has no call at all.
        if not self._calls:
            way_out = "send the call before its result"
            raise refuse(f"{where}.{id_key}", f"is {shown(call_id)}, which no earlier call has as its id: {way_out}")
        turn = self._turn("tool", where)
        turn.message.tool_call_id = call_id
        turn.texts.append(text)
        self._name({".role": where, ".tool_call_id": f"{where}.{id_key}", ".content": f"{where}.{text_key}"})

    def close(self) -> None:
        for turn in self._turns:
            turn.message.content = "\n\n".join(filter(None, turn.texts))
            turn.message.reasoning = "\n\n".join(turn.traces)
        if self._moved:
            others = f", with {len(self._moved) - 1} more," if len(self._moved) > 1 else ""
            cause = "this model's chat template takes instructions only at the start"
            self._into.warnings.append(
                f"{self._moved[0]}{others} is shown as text of the user or of a tool, since {cause}"
            )

    def _turn(self, role: str, where: str) -> _Turn:
        self._past_instructions |= role not in _INSTRUCTIONS
        if role == "tool" or not self._turns or self._turns[-1].message.role != role:
            # An empty last message may yet be dropped. The validator has the exact limit.
            if len(self._turns) > MAX_CHAT_MESSAGES:
                cause = f"comes to more than {MAX_CHAT_MESSAGES} messages and results, which is the limit"
                raise refuse(self._key, f"{cause}: send fewer")
            self._turns.append(_Turn(self._into.rules.chat.messages.add(role=role)))
            self._name({"": where})
        return self._turns[-1]

    def _name(self, names: Mapping[str, str]) -> None:
        """Record the caller's names for paths within the last message. A path keeps the first name that it gets."""
        for path, name in names.items():
            self._into.names.setdefault(f"chat.messages[{len(self._turns) - 1}]{path}", name)

    @cached_property
    def _takes_late_instructions(self) -> bool:
        """Whether the template shows system messages after the start. Coding agents send them at every turn."""
        roles = ("system", "user", "system", "assistant", "system", "user", "system")
        probe = pb.Chat(messages=[pb.ChatMessage(role=role, content=f"probe-{at}") for at, role in enumerate(roles)])
        return traits_of(self._loaded).takes_chat(probe)


def listed_turns(name: str, given: object) -> Iterator[tuple[str, Fields]]:
    """Each of a request's messages or items, with its name."""
    if (count := len(items := checked(name, given, list))) > MAX_CHAT_MESSAGES:
        raise refuse(name, f"has {count} items but the limit is {MAX_CHAT_MESSAGES}")
    return listed(name, items)


def listed(name: str, given: object) -> Iterator[tuple[str, Fields]]:
    if not isinstance(given, list):
        raise refuse(name, f"is {shown(given)} but must be a list")
    for index, item in enumerate(given):
        if (index + 1) % _ITEMS_BETWEEN_CHECKS == 0:
            stop_if_abandoned()
        yield f"{name}[{index}]", Fields(item, f"{name}[{index}]")


def read_text(name: str, given: object, keys: Mapping[str, str], harmless: Mapping[str, object]) -> str:
    """Join a string or a list of text parts. `keys` maps each type of part to the key that holds its text."""
    if not isinstance(given, str | list | None):
        raise refuse(name, f"is {shown(given)} but must be a string or a list")
    if isinstance(given, str):
        return checked(name, given, str)
    texts = []
    for _, part in listed(name, given or []):
        if (kind := part.need("type", str)) not in keys:
            raise refuse(part.name("type"), f"is {shown(kind)} but only text is supported: use {next(iter(keys))}")
        texts.append(part.need(keys[kind], str))
        part.refuse_the_rest(harmless)
    return "\n".join(texts)

"""Validates a request's `Chat`, and turns it into prompt tokens with the model's chat template."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from service.calls.lengths import (
    MAX_CHAT_VALUES,
    check_characters,
    check_sample,
    preferring_the_count,
    scale,
    template_allowance,
)
from service.json_text import TooManyValues, parse_json
from service.model.chat import Arguments, Call, ChatOptions, Turn
from service.model.chat.allowance import check_size, timed
from service.model.chat.options import EFFORT, KWARGS, THINKING, kwarg_field
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import Reasoning, Tools
from stopping.checks import check_range
from stopping.errors import Field, Phrase, excerpt, invalid
from stopping.segments.families import family_of
from stopping.tools.definitions import check_name

MAX_KWARGS_DEPTH = 32
MAX_ARGUMENTS_DEPTH = 128
MAX_CHAT_CALLS = 10_000
# With more messages, rendering may be slow, so first check a sample of the text against the context.
_MANY_MESSAGES = 500
ROLES = ("system", "developer", "user", "assistant", "tool")
_WORD = re.compile(r"[\w-]{1,32}", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Continued(NamedTuple):
    """For `continue_final_message`: the assistant message that the output continues, and the prompt before it."""

    before: str
    content: str

    def is_in_trace(self, reasoning: Reasoning) -> bool:
        open, end = reasoning.open.strip(), family_of(reasoning.open, reasoning.close).end or reasoning.close
        opened = self.before.rstrip().endswith(open) or self.content.lstrip().startswith(open)
        return opened and end.strip() not in self.content.lstrip().removeprefix(open)


class ReadChat(NamedTuple):
    """A prompt's tokens, with any warnings. It also serves for inputs that are not chats."""

    tokens: list[int]
    warnings: tuple[str, ...] = ()
    continued: Continued | None = None


def read_chat(
    chat: pb.Chat,
    loaded: LoadedModel,
    check_length: Callable[[int], None],
    tools: Tools | None = None,
    most_tokens: int | None = None,
) -> ReadChat:
    """Render and tokenize a chat. `check_length` is called with a text's length before any work on that text.

    Raises `InvalidRequest`, `TooCostly`, and whatever `WindowedTokenizer.encode` raises.
    """
    if (encoder := loaded.chat) is None:
        way_out = "send a prompt or tokens instead, or serve it with --chat-template"
        raise invalid("chat", f": this model has no chat template: {way_out}")
    calls = sum(len(message.tool_calls) for message in chat.messages)
    check_range(Phrase("the number of tool calls in ", Field("chat.messages")), calls, 0, MAX_CHAT_CALLS)
    check_length(characters := sum(map(len, _texts(chat, tools))))
    if most_tokens and len(chat.messages) > _MANY_MESSAGES and characters > 8 * most_tokens:
        check_sample(encoder.windows, _shown_texts(chat), most_tokens)
    with preferring_the_count(encoder.windows, _shown_texts(chat), most_tokens), template_allowance(loaded):
        check_characters(characters, loaded)
        schemas = (tool.parameters for tool in tools.definitions) if tools else ()
        check_size(encoder.sealed_length(itertools.chain(_texts(chat, tools), schemas), bool(tools or calls)))
        objects = _Objects(round(MAX_CHAT_VALUES * scale(loaded)))
        turns = [_read_message(f"chat.messages[{at}]", given, objects) for at, given in enumerate(timed(chat.messages))]
        syntax = (tools and tools.syntax) or loaded.model.tool_syntax
        written = encoder.write(turns, replace(_read_options(chat, objects), tools=tools, tool_syntax=syntax))
    check_length(len(written.text))
    continued, warnings = None, written.warnings
    if chat.continue_final_message and turns[-1].role == "assistant":
        continued = Continued(written.text.rstrip().removesuffix(turns[-1].content.strip()), turns[-1].content)
        if special := encoder.special_spelling.search(continued.content):
            cause = f" spells the special token {special[0]}, which in a message is only text: to have the token, send"
            warnings += (Phrase(Field(f"chat.messages[{len(turns) - 1}].content"), f"{cause} a prompt instead"),)
    del turns
    return ReadChat(encoder.tokenize(written, most_tokens), warnings, continued)


def _texts(chat: pb.Chat, tools: Tools | None) -> Iterator[str]:
    yield chat.template_kwargs
    for tool in tools.definitions if tools else ():
        yield from (tool.name, tool.description)
    for message in chat.messages:
        yield from (message.content, message.name, message.reasoning)
        yield from (call.arguments for call in message.tool_calls)


def _shown_texts(chat: pb.Chat) -> Iterator[str]:
    """The texts that are sure to be in the prompt. An assistant's is not, since the template may drop its trace."""
    return (message.content for message in chat.messages if message.role != "assistant")


def _read_message(field: str, message: pb.ChatMessage, objects: _Objects) -> Turn:
    if (role := message.role) not in ROLES:
        raise invalid(f"{field}.role", f" is {excerpt(role)}: use one of {', '.join(ROLES)}")
    for name in ("tool_calls", "reasoning"):
        if getattr(message, name) and role != "assistant":
            raise invalid(f"{field}.{name}", f" is in a message whose role is {role}: move it to the assistant's")
    calls = (_read_call(f"{field}.tool_calls[{at}]", call, objects) for at, call in enumerate(message.tool_calls))
    return Turn(role, message.content, message.name, tuple(calls), message.tool_call_id, message.reasoning)


def _read_call(field: str, call: pb.ToolCall, objects: _Objects) -> Call:
    check_name(f"{field}.name", call.name)
    text, way_out = call.arguments.strip() or "{}", "with a key for each argument"
    return Call(
        call.id, call.name, Arguments(objects.read(f"{field}.arguments", text, MAX_ARGUMENTS_DEPTH, way_out), text)
    )


def _read_options(chat: pb.Chat, objects: _Objects) -> ChatOptions:
    if chat.continue_final_message and chat.add_generation_prompt:
        other = Field("chat.add_generation_prompt")
        raise invalid("chat.continue_final_message", " leaves a turn open but ", other, " opens a new one: drop one")
    kwargs = _read_kwargs(chat.template_kwargs, objects)
    thinks = _either(THINKING, chat.enable_thinking if chat.HasField("enable_thinking") else None, kwargs, bool)
    effort = _either(EFFORT, chat.reasoning_effort or None, kwargs, str) or ""
    if effort and not _WORD.fullmatch(effort):
        raise invalid(EFFORT, f" is {excerpt(effort)}: give one word, such as none, low, medium or high")
    return ChatOptions(
        template_kwargs=kwargs,
        enable_thinking=thinks,
        reasoning_effort=effort,
        add_generation_prompt=chat.add_generation_prompt or not chat.HasField("add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
    )


def _either(field: Field, value: Any, kwargs: dict[str, Any], kind: type) -> Any:
    """The value of an option that may be given in its own field or among the kwargs. It is removed from `kwargs`."""
    name = field.removeprefix("chat.")
    if (other := kwargs.pop(name, None)) is None:
        return value
    if not isinstance(other, kind):
        raise invalid(kwarg_field(name), f" must be {'true or false' if kind is bool else 'a string'}")
    if value not in (None, other):
        raise invalid(field, " disagrees with ", kwarg_field(name), ": drop one")
    return other


def _read_kwargs(text: str, objects: _Objects) -> dict[str, Any]:
    kwargs = objects.read(KWARGS, text or "{}", MAX_KWARGS_DEPTH, "with a key for each variable")
    # A surrogate can only have come from an escape.
    if "\\u" in text and _SURROGATE.search(json.dumps(kwargs, ensure_ascii=False)):
        raise invalid(KWARGS, " has half of a surrogate pair, which is no character")
    return kwargs


class _Objects:
    """Parses the JSON objects of one chat, under one limit on the number of values in all of them."""

    def __init__(self, most_values: int) -> None:
        self._most_values, self._values = most_values, 0

    def read(self, field: str, text: str, most_depth: int, way_out: str) -> dict[str, Any]:
        def refuse(constant: str) -> NoReturn:
            raise ValueError(f"{constant} is not a number")

        try:
            value = parse_json(text, refuse)
        except RecursionError:
            raise invalid(field, f" is nested more than {most_depth} deep") from None
        except TooManyValues as error:
            raise invalid(field, f" {error}") from None
        except ValueError as error:
            raise invalid(field, f" is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise invalid(field, f" is {excerpt(text)}: give a JSON object, {way_out}")
        level: list[Any] = [value]
        for _ in range(most_depth):
            self._values += sum(map(len, level))
            if self._values > self._most_values:
                raise invalid(field, f" brings the chat's JSON to more than {self._most_values} values: send fewer")
            items = (item for outer in timed(level) for item in (outer.values() if isinstance(outer, dict) else outer))
            if not (level := [item for item in items if isinstance(item, dict | list)]):
                return value
        raise invalid(field, f" is nested more than {most_depth} deep")

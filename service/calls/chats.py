"""A caller's `Chat`, checked and put to the model's chat template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from service.model.chat import ChatOptions, Turn
from service.model.chat.options import EFFORT, KWARGS, THINKING, kwarg_field
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import Reasoning, Tools
from stopping.errors import Field, Phrase, excerpt, invalid
from stopping.segments.families import family_of

MAX_KWARGS_DEPTH = 32
ROLES = ("system", "developer", "user", "assistant", "tool")
_WORD = re.compile(r"[\w-]{1,32}", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Continued(NamedTuple):
    """An assistant's message that the output goes on from, and the prompt before it."""

    before: str
    content: str

    def is_in_trace(self, reasoning: Reasoning) -> bool:
        open, end = reasoning.open.strip(), family_of(reasoning.open, reasoning.close).end or reasoning.close
        opened = self.before.rstrip().endswith(open) or self.content.lstrip().startswith(open)
        return opened and end.strip() not in self.content.lstrip().removeprefix(open)


class ReadChat(NamedTuple):
    tokens: list[int]
    warnings: tuple[str, ...] = ()
    continued: Continued | None = None


def read_chat(
    chat: pb.Chat, loaded: LoadedModel, check_length: Callable[[int], None], tools: Tools | None = None
) -> ReadChat:
    """`check_length` is given a number of characters, before any work on that many. Raises `InvalidRequest`."""
    if loaded.chat is None:
        way_out = "send a prompt or tokens instead, or serve it with --chat-template"
        raise invalid("chat", f": this model has no chat template: {way_out}")
    turns = [Turn(message.role, message.content, message.name) for message in chat.messages]
    for index, (role, _, _) in enumerate(turns):
        if role not in ROLES:
            raise invalid(f"chat.messages[{index}].role", f" is {excerpt(role)}: use one of {', '.join(ROLES)}")
    check_length(sum(len(turn.content) + len(turn.name) for turn in turns) + len(chat.template_kwargs))
    written = loaded.chat.write(turns, _read_options(chat))
    check_length(len(written.text))
    continued, warnings = None, written.warnings
    if chat.continue_final_message and turns[-1].role == "assistant":
        continued = Continued(written.text.rstrip().removesuffix(turns[-1].content.strip()), turns[-1].content)
        if special := loaded.model.vocabulary.special_spelling.search(continued.content):
            cause = f" spells the special token {special[0]}, which in a message is only text: to have the token, send"
            warnings += (Phrase(Field(f"chat.messages[{len(turns) - 1}].content"), f"{cause} a prompt instead"),)
    return ReadChat(loaded.chat.tokenize(written), warnings, continued)


def _read_options(chat: pb.Chat) -> ChatOptions:
    if chat.continue_final_message and chat.add_generation_prompt:
        other = Field("chat.add_generation_prompt")
        raise invalid("chat.continue_final_message", " leaves a turn open but ", other, " opens a new one: drop one")
    kwargs = _read_kwargs(chat.template_kwargs)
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
    """An option that has a field of its own may also come among the kwargs. It is taken out of them."""
    name = field.removeprefix("chat.")
    if (other := kwargs.pop(name, None)) is None:
        return value
    if not isinstance(other, kind):
        raise invalid(kwarg_field(name), f" must be {'true or false' if kind is bool else 'a string'}")
    if value not in (None, other):
        raise invalid(field, " disagrees with ", kwarg_field(name), ": drop one")
    return other


def _read_kwargs(text: str) -> dict[str, Any]:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    try:
        kwargs = json.loads(text or "{}", parse_constant=refuse)
    except RecursionError:
        raise invalid(KWARGS, f" is nested more than {MAX_KWARGS_DEPTH} deep") from None
    except ValueError as error:
        raise invalid(KWARGS, f" is not JSON: {error}") from None
    if not isinstance(kwargs, dict):
        raise invalid(KWARGS, f" is {excerpt(text)}: give a JSON object, with a key for each variable")
    _check_value(kwargs, MAX_KWARGS_DEPTH)
    return kwargs


def _check_value(value: Any, depth: int) -> None:
    if isinstance(value, str) and _SURROGATE.search(value):
        raise invalid(KWARGS, " has half of a surrogate pair, which is no character")
    if isinstance(value, dict | list):
        if not depth:
            raise invalid(KWARGS, f" is nested more than {MAX_KWARGS_DEPTH} deep")
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_value(item, depth - 1)

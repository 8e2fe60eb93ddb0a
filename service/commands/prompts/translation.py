"""A row's request as a `Start`, by way of the server's own HTTP translators.

A row therefore means what the same body means over HTTP, and is refused in the same words.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from typing import Any

from google.protobuf.json_format import MessageToDict

from service.commands.prompts.rows import Message, RowRequest
from service.http.errors import Refusal
from service.http.fields import Fields
from service.http.openai import requests as completions
from service.http.responses import requests as responses
from service.http.translating.single import SingleRequest
from service.http.translating.traits import ModelTraits
from stopline import Client, Error
from stopline.v1 import generation_pb2 as pb

# For checking a row before there is a server to ask. The traits decide only warnings and details of the prompt.
_ANY_MODEL = ModelTraits("", True, lambda: True, lambda _: True)
_HELLO = {"role": "user", "content": "Hello"}
# Over HTTP these add to the reply, and leave the answer as it is.
_NOT_IN_A_RESULT = ("logprobs", "top_logprobs", "echo", "resumable")


@dataclass(frozen=True)
class Translated:
    # With only what the row itself says. For a plain row, `chat` has the template's options and no messages.
    start: pb.Start
    # What the row said of landing.
    land: bool | None
    warnings: list[str]


def translate(request: RowRequest, flags: argparse.Namespace, traits: ModelTraits = _ANY_MODEL) -> Translated:
    """Raises `ValueError` with the cause."""
    body, warnings = dict(request.body), []
    if "resume_token" in body:
        raise ValueError("resume_token cannot be used in a file of prompts: give the prompt")
    if type(body.get("n")) in (int, float) and body["n"] > 1:
        raise ValueError(f"n is {body['n']} but a row has one result: repeat the row for more samples")
    for key in _NOT_IN_A_RESULT:
        if body.pop(key, False) is not False:
            warnings.append(f"{key} does nothing, since a result has no place for what it asks for")
    if body.pop("fail_on_truncation", False):
        warnings.append("fail_on_truncation does nothing in a row, since a truncated answer is recorded like any other")
    if request.endpoint is None:
        body["messages"] = [_HELLO]
    # A row's `tool_choice` may be about the tools of --tools, and the translators refuse a choice among no tools.
    borrows_tools = request.endpoint != "completions" and "tools" not in body
    if borrows_tools:
        body["tools"] = [_named_tool(tool["name"], request) for tool in getattr(flags, "tools", None) or ()]
    read: completions.CompletionRequest | SingleRequest
    try:
        if request.endpoint == "responses":
            read = responses.read_request(Fields(body), traits, models=())
        else:
            chat, strict = request.endpoint != "completions", getattr(flags, "no_landing", False)
            read = completions.read_request(Fields(body), traits, chat, (), completions.MAX_CHOICES, strict)
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    if len(read.starts) > 1:
        raise ValueError(f"prompt holds {len(read.starts)} prompts but a row has one result: give each its own row")
    start = read.starts[0]
    if request.endpoint is None:
        del start.chat.messages[:]
    if borrows_tools and start.HasField("tools"):
        del start.tools.definitions[:]
    return Translated(start, read.translation.land, [*warnings, *read.translation.warnings])


def input_of(start: pb.Start) -> tuple[str | None, tuple[Message, ...] | None]:
    """The text or the messages, for a result to show. A prompt of token ids is shown as their JSON list."""
    if not start.HasField("chat"):
        return start.prompt if start.HasField("prompt") else json.dumps(list(start.tokens.ids)), None
    if not start.chat.messages:
        raise ValueError("it has no messages")
    messages = (MessageToDict(message, preserving_proto_field_name=True) for message in start.chat.messages)
    return None, tuple({"role": "", "content": ""} | message for message in messages)


class TraitsProbe:
    """Finds a model's traits by asking its server, once for each trait that a row depends on."""

    def __init__(self, client: Client, model: pb.DescribeResponse) -> None:
        self._client, self._model = client, model
        self._tokens: dict[bytes, list[int] | None] = {}
        self._thinks: bool | None = True if model.HasField("reasoning") else None

    def traits_for(self, request: RowRequest) -> ModelTraits:
        """Raises `Error` if the server fails, as the traits' own functions do."""
        if self._thinks is None and "thinking_token_budget" in request.body:
            self._thinks = self._has_markers()
        return ModelTraits(self._model.model, bool(self._thinks), self._reads_verbosity, self._takes_chat)

    def _has_markers(self) -> bool:
        """`Describe` gives the markers of a chat template, but not those that only the tokenizer has."""
        stopping = pb.Stopping(max_tokens=0, fail_on_truncation=False)
        try:
            self._client.complete(pb.Start(prompt="Hello", reasoning=pb.Reasoning(), stopping=stopping))
        except Error as error:
            _raise_unless_refused(error)
            return False
        return True

    def _reads_verbosity(self) -> bool:
        chats = (pb.Chat(messages=[_HELLO], template_kwargs=json.dumps({"verbosity": to})) for to in ("low", "high"))
        low, high = map(self._tokenize, chats)
        return low != high

    def _takes_chat(self, chat: pb.Chat) -> bool:
        return self._tokenize(chat) is not None

    def _tokenize(self, chat: pb.Chat) -> list[int] | None:
        if (key := chat.SerializeToString()) not in self._tokens:
            try:
                self._tokens[key] = list(self._client.tokenize(pb.Start(chat=chat)).token_ids)
            except Error as error:
                _raise_unless_refused(error)
                self._tokens[key] = None
        return self._tokens[key]


def _named_tool(name: str, request: RowRequest) -> dict[str, Any]:
    return {"type": "function"} | ({"name": name} if request.endpoint == "responses" else {"function": {"name": name}})


def _raise_unless_refused(error: Error) -> None:
    # A server of release 0.1.0 has no `Tokenize`.
    if error.code.name not in ("INVALID_ARGUMENT", "UNIMPLEMENTED"):
        raise error

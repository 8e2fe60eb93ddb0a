"""A `Start`'s input as tokens, for generating and for counting alike."""

from __future__ import annotations

from collections.abc import Callable

from service.calls.chats import ReadChat, read_chat
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import Tools
from stopping.checks import check_range
from stopping.errors import Field, Phrase, invalid

MAX_CHAT_MESSAGES = 10_000


def input_field(start: pb.Start, resumed: bool) -> str:
    """What an error about the input's tokens calls them."""
    if resumed:
        return Phrase(Field("resume_token"), ": its prompt")
    return {"tokens": "tokens.ids", "chat": "chat.messages"}.get(start.WhichOneof("input") or "", "prompt")


def read_input(
    start: pb.Start, loaded: LoadedModel, tools: Tools | None, check_length: Callable[[int], None]
) -> ReadChat:
    """`check_length` is given a number of characters, before any work on that many. Raises `InvalidRequest`."""
    match start.WhichOneof("input"):
        case "tokens":
            return ReadChat(list(start.tokens.ids))
        case "prompt":
            check_length(len(start.prompt))
            return ReadChat(loaded.tokenizer.encode_batch_fast([start.prompt])[0].ids if start.prompt else [])
        case "chat":
            count = len(start.chat.messages)
            check_range(Phrase("the number of ", Field("chat.messages")), count, 1, MAX_CHAT_MESSAGES)
            return read_chat(start.chat, loaded, check_length, tools)
        case _:
            raise invalid("start", " has no input: set one of prompt, tokens, chat and resume_token")

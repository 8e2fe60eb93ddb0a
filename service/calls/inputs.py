"""Turns a `Start`'s prompt, chat or token ids into prompt tokens, for both generating and counting."""

from __future__ import annotations

from collections.abc import Callable

from service.calls.chats import ReadChat, read_chat
from service.calls.lengths import check_characters, preferring_the_count
from service.model.chat.allowance import TooCostly
from service.model.loaded import LoadedModel
from service.model.windows import NoJoint, TooManyTokens, WindowedTokenizer
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Tools
from stopping.checks import check_range
from stopping.errors import Field, Phrase, invalid

MAX_CHAT_MESSAGES = 10_000


def input_field(start: pb.Start, resumed: bool) -> str:
    """The field that an error about the prompt's tokens should name."""
    if resumed:
        return Phrase(Field("resume_token"), ": its prompt")
    return {"tokens": "tokens.ids", "chat": "chat.messages"}.get(start.WhichOneof("input") or "", "prompt")


def too_long(field: str, least: int, loaded: LoadedModel) -> InvalidRequest:
    cause = f" has at least {least} tokens and the model's context is {loaded.model.context}: shorten it"
    return invalid(field, cause, code="context_length_exceeded")


def read_input(
    start: pb.Start,
    loaded: LoadedModel,
    tools: Tools | None,
    check_length: Callable[[int], None],
    must_fit: bool = False,
) -> ReadChat:
    """Tokenize the input. Raises `InvalidRequest`.

    `check_length` is called with a text's length before any work on that text. With `must_fit`, an input that is far
    longer than the context is refused before all of it is tokenized.
    """
    field, context = input_field(start, resumed=False), loaded.model.context
    try:
        return _read(start, loaded, tools, check_length, context if must_fit else None)
    except TooManyTokens as found:
        raise too_long(field, found.least, loaded) from None
    except NoJoint as found:
        if must_fit and found.least >= context:
            raise too_long(field, found.least, loaded) from None
        cause = f" has a run of over {found.characters} characters that this model's tokenizer cannot read in parts"
        raise invalid(field, f"{cause}: break it into words, or shorten it") from None
    except TooCostly as cost:
        raise invalid(field, str(cost)) from None


def _read(
    start: pb.Start, loaded: LoadedModel, tools: Tools | None, check_length: Callable[[int], None], most: int | None
) -> ReadChat:
    match start.WhichOneof("input"):
        case "tokens":
            return ReadChat(list(start.tokens.ids))
        case "prompt":
            check_length(len(prompt := start.prompt))
            windows = WindowedTokenizer(loaded.tokenizer, loaded.model.context)
            with preferring_the_count(windows, (prompt,), most):
                check_characters(len(prompt), loaded)
            return ReadChat(windows.encode(prompt, most) if prompt else [])
        case "chat":
            count = len(start.chat.messages)
            check_range(Phrase("the number of ", Field("chat.messages")), count, 1, MAX_CHAT_MESSAGES)
            return read_chat(start.chat, loaded, check_length, tools, most)
        case _:
            raise invalid("start", " has no input: set one of prompt, tokens, chat and resume_token")

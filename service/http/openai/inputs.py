"""What a request goes on from: prompts, or a chat."""

from __future__ import annotations

from service.calls.validation import MAX_CHAT_MESSAGES
from service.http.errors import refuse
from service.http.fields import ANY, Fields, checked, checked_list, shown
from service.http.translating.prompts import read_template_options
from service.http.translating.translation import Translation
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

MAX_PROMPTS = 128


# A reply's message is commonly sent back whole. Its trace is no part of a later prompt.
_HARMLESS_IN_A_MESSAGE = {
    **dict.fromkeys(("reasoning_content", "reasoning", "annotations", "parsed", "provider_specific_fields"), ANY),
    "tool_calls": ([],),
}


def read_prompts(given: object) -> list[pb.Start]:
    if given is None or given == []:
        raise refuse("prompt", "is missing: give a string, a list of token ids, or a list of either")
    if not (isinstance(given, list) and isinstance(given[0], str | list)):
        return [_read_prompt("prompt", given)]
    if len(given) > MAX_PROMPTS:
        raise refuse("prompt", f"has {len(given)} prompts but the limit is {MAX_PROMPTS}: send fewer at once")
    return [_read_prompt(f"prompt[{index}]", prompt) for index, prompt in enumerate(given)]


def read_chat(body: Fields, into: Translation, loaded: LoadedModel) -> pb.Start:
    chat, messages = pb.Chat(), body.need("messages", list)
    if len(messages) > MAX_CHAT_MESSAGES:
        raise refuse("messages", f"has {len(messages)} messages but the limit is {MAX_CHAT_MESSAGES}")
    answers_a_call = False
    for index, given in enumerate(messages):
        message = Fields(given, f"messages[{index}]")
        answers_a_call |= bool(message.take("tool_call_id", str))
        chat.messages.append(_read_message(message))
    if answers_a_call:
        into.warnings.append("a message's tool_call_id is not shown to the model")
    read_template_options(body, chat, into, loaded)
    return pb.Start(chat=chat)


def _read_prompt(name: str, given: object) -> pb.Start:
    if isinstance(given, list):
        return pb.Start(tokens=pb.TokenIds(ids=checked_list(name, given, int)))
    return pb.Start(prompt=checked(name, given, str))


def _read_message(message: Fields) -> pb.ChatMessage:
    role, content, where = message.need("role", str), message.take_any("content"), message.name("content")
    if isinstance(content, list):
        content = "\n".join(_read_part(Fields(part, f"{where}[{at}]")) for at, part in enumerate(content))
    # An assistant's refusal is what it said in that turn.
    texts = ("" if content is None else checked(where, content, str), message.take("refusal", str))
    read = pb.ChatMessage(role=role, content="\n".join(filter(None, texts)), name=message.take("name", str))
    message.refuse_the_rest(_HARMLESS_IN_A_MESSAGE)
    return read


def _read_part(part: Fields) -> str:
    if (kind := part.need("type", str)) not in ("text", "refusal"):
        raise refuse(part.name("type"), f"is {shown(kind)} but only text is supported")
    text = part.need(kind, str)
    part.refuse_the_rest(dict.fromkeys(("cache_control", "prompt_cache_breakpoint"), ANY))
    return text

"""What a request goes on from: prompts, a chat with its template's options, or a resume token."""

from __future__ import annotations

import base64

from service.calls.validation import MAX_CHAT_MESSAGES
from service.http.errors import refuse
from service.http.fields import ANY, Fields, checked, checked_list, json_text, shown
from service.http.openai.translation import Translation
from stopline.v1 import generation_pb2 as pb

MAX_PROMPTS = 128
VERBOSITIES = ("low", "medium", "high")

# vLLM takes each of these at the top level, and among the template's variables too.
_CHAT_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool, "reasoning_effort": str}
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


def read_chat(body: Fields, into: Translation, reads_verbosity: bool) -> pb.Start:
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
    _read_template_options(body, chat, into, reads_verbosity)
    return pb.Start(chat=chat)


def read_resume_token(body: Fields, chat: bool, alone: bool) -> pb.Start:
    # OpenAI's clients insist on sending the input, if only an empty one.
    if body.take_any(key := "messages" if chat else "prompt"):
        raise refuse(key, "must be empty beside resume_token, which carries its own")
    if not alone or "chat_template_kwargs" in body:
        raise refuse("resume_token", "cannot be combined with n, echo or chat_template_kwargs")
    body.drop("add_generation_prompt", True)
    body.drop("continue_final_message", False)
    for key in (*_CHAT_OPTIONS, "verbosity"):
        if key in body:
            raise refuse(key, "cannot change the prompt that resume_token carries: leave it out")
    try:
        return pb.Start(resume_token=base64.b64decode(body.need("resume_token", str), validate=True))
    except ValueError:
        raise refuse("resume_token", "is not base64: send finish.resume_token unchanged") from None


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


def _read_template_options(body: Fields, chat: pb.Chat, into: Translation, reads_verbosity: bool) -> None:
    inner = body.take_object("chat_template_kwargs")
    inner.take_into("enable_thinking", chat, "enable_thinking")
    for key, kind in _CHAT_OPTIONS.items():
        into.names[f"chat.{key}"] = inner.name(key) if key in inner and key not in body else key
        if (value := _take_either(key, kind, body, inner)) is not None:
            setattr(chat, key, value)
    variables = {}
    if "verbosity" in body:
        into.names["chat.template_kwargs.verbosity"] = "verbosity"
        if (verbosity := _take_either("verbosity", str, body, inner)) not in VERBOSITIES:
            raise refuse("verbosity", f"is {shown(verbosity)}: use one of {', '.join(VERBOSITIES)}")
        if reads_verbosity:
            variables["verbosity"] = verbosity
        else:
            into.warnings.append("verbosity does nothing, since this model's chat template does not read it")
    if variables := variables | inner.take_the_rest():
        chat.template_kwargs = json_text("chat_template_kwargs", variables)


def _take_either(key: str, kind: type, body: Fields, inner: Fields) -> object:
    above: object = body.take(key, kind)
    within: object = inner.take(key, kind)
    if None not in (above, within) and above != within:
        raise refuse(key, f"is {shown(above)} but {inner.name(key)} is {shown(within)}: give one of them")
    return within if above is None else above

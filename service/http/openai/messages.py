"""Translates a chat completion's `messages` into a `Chat`, including replies that an SDK sends back unchanged."""

from __future__ import annotations

from service.calls.chats import MAX_CHAT_CALLS
from service.calls.inputs import MAX_CHAT_MESSAGES
from service.http.errors import refuse
from service.http.fields import ANY, Fields, checked, json_text, shown
from service.http.openai.tools import take_function
from service.http.translating.prompts import read_template_options
from service.http.translating.traits import AnyModel
from service.http.translating.translation import Translation
from service.http.translating.turns import listed
from stopline.v1 import generation_pb2 as pb

_TRACES = ("reasoning_content", "reasoning")
# What SDKs add to a reply's message, which is commonly sent back whole.
_HARMLESS_IN_A_MESSAGE = {
    **dict.fromkeys((*_TRACES, "annotations", "parsed", "provider_specific_fields", "cache_control"), ANY),
    **dict.fromkeys(("images", "thinking_blocks"), ([],)),
}
_HARMLESS_IN_A_CALL = dict.fromkeys(("index", "provider_specific_fields", "extra_content", "cache_control"), ANY)


def read_chat(body: Fields, into: Translation, loaded: AnyModel) -> pb.Start:
    """Call this after `read_tools`, since a chat with tools keeps its traces and call ids."""
    chat, items = pb.Chat(), body.need("messages", list)
    if len(items) > MAX_CHAT_MESSAGES:
        raise refuse("messages", f"has {len(items)} messages but the limit is {MAX_CHAT_MESSAGES}")
    into.names |= {"chat": "messages", "chat.messages": "messages"}
    messages = [message for _, message in listed("messages", items)]
    calls = sum(len(made) for given in items if isinstance(made := given.get("tool_calls"), list))
    if calls > MAX_CHAT_CALLS:
        raise refuse("messages", f"has {calls} tool calls but the limit is {MAX_CHAT_CALLS}")
    uses_tools = into.rules.HasField("tools") or calls > 0
    hides_an_id = False
    for message in messages:
        read = _read_text(message)
        for _, call in listed(message.name("tool_calls"), message.take("tool_calls", list) or []):
            read.tool_calls.append(_read_call(call, into))
        answered = message.take("tool_call_id", str) or ""
        if uses_tools:
            # A template needs the trace that led to a call. Without tools, a trace is no part of a later prompt.
            read.tool_call_id, read.reasoning = answered, _read_trace(message, into)
        hides_an_id |= bool(answered) and not uses_tools
        message.refuse_the_rest(_HARMLESS_IN_A_MESSAGE, instead={"function_call": "tool_calls"})
        chat.messages.append(read)
    if hides_an_id:
        into.warnings.append("a message's tool_call_id is not shown to the model")
    read_template_options(body, chat, into, loaded)
    return pb.Start(chat=chat)


def _read_text(message: Fields) -> pb.ChatMessage:
    role, content, where = message.need("role", str), message.take_any("content"), message.name("content")
    if isinstance(content, list):
        content = "\n".join(_read_part(part) for _, part in listed(where, content))
    # An assistant's refusal is what it said in that turn.
    texts = ("" if content is None else checked(where, content, str), message.take("refusal", str))
    return pb.ChatMessage(role=role, content="\n".join(filter(None, texts)), name=message.take("name", str))


def _read_part(part: Fields) -> str:
    if (kind := part.need("type", str)) not in ("text", "refusal"):
        raise refuse(part.name("type"), f"is {shown(kind)} but only text is supported")
    text = part.need(kind, str)
    part.refuse_the_rest(dict.fromkeys(("cache_control", "prompt_cache_breakpoint", "annotations"), ANY))
    return text


def _read_trace(message: Fields, into: Translation) -> str:
    """A message's reasoning. vLLM has used two names for the field, so callers send either or both."""
    for key in _TRACES:
        if trace := message.take(key, str):
            into.names[f"chat.{message.name('reasoning')}"] = message.name(key)
            return trace
    return ""


def _read_call(call: Fields, into: Translation) -> pb.ToolCall:
    function = take_function(call)
    into.names |= {f"chat.{call.name(key)}": function.name(key) for key in ("name", "arguments")}
    function.drop("arguments", "")
    arguments, where = function.take_any("arguments") if "arguments" in function else {}, function.name("arguments")
    # Chat templates take the arguments as an object, and callers who know that send one.
    text = json_text(where, arguments) if isinstance(arguments, dict) else checked(where, arguments, str)
    read = pb.ToolCall(id=call.need("id", str), name=function.need("name", str), arguments=text)
    function.refuse_the_rest({"parsed_arguments": ANY})
    call.refuse_the_rest(_HARMLESS_IN_A_CALL)
    return read

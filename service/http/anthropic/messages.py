"""Translates a Messages request's `system` and `messages` into a `Chat`."""

from __future__ import annotations

from service.http.anthropic.thinking import omitted_trace
from service.http.errors import refuse
from service.http.fields import ANY, Fields, json_text, shown
from service.http.translating.prompts import read_template_options
from service.http.translating.translation import Translation
from service.http.translating.turns import Turns, listed, listed_turns, read_text
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

_BLOCKS = {
    "user": ("text", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
    "system": ("text",),
}
_TEXT = {"text": "text"}
# A reply's blocks are commonly sent back whole, with what an SDK has added to them.
_HARMLESS = dict.fromkeys(("cache_control", "citations", "parsed_output"), ANY) | {"caller": ({"type": "direct"},)}
# Claude Code opens its system prompt with a line for Anthropic's servers. It differs at every request, so no prefix
# would ever be found in the cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def read_messages(body: Fields, into: Translation, loaded: LoadedModel) -> None:
    turns, chat = Turns(into, loaded, "messages"), into.rules.chat
    system = read_text("system", body.take_any("system"), _TEXT, _HARMLESS)
    if system.startswith(_BILLING_LINE):
        system = system.partition("\n")[2]
    if system:
        turns.add_field("system", system, "system")
    if not (messages := body.need("messages", list)):
        raise refuse("messages", "is empty: give at least one message")
    # For the warnings: each reason why a field has no effect, and the first such field.
    idle: dict[str, str] = {}
    for where, message in listed_turns("messages", messages):
        _read_message(where, message, turns, idle)
    into.warnings += [f"{name} {reason}" for reason, name in idle.items()]
    turns.close()
    # A final assistant message is a prefill, unless the caller has said how the prompt ends.
    decided = "continue_final_message" in body or "add_generation_prompt" in body
    read_template_options(body, chat, into, loaded)
    if not decided and messages[-1]["role"] == "assistant":
        _read_prefill(f"messages[{len(messages) - 1}]", into)


def _read_message(where: str, message: Fields, turns: Turns, idle: dict[str, str]) -> None:
    if (role := message.need("role", str)) not in _BLOCKS:
        raise refuse(message.name("role"), f"is {shown(role)}: use one of {', '.join(_BLOCKS)}")
    content, name = message.take_any("content"), message.name("content")
    if message.take("output_config", dict):
        idle.setdefault("does nothing: give output_config at the top level", message.name("output_config"))
    message.refuse_the_rest({"clear_at": ("never",)})
    if not (isinstance(content, list) and content):
        if (text := read_text(name, content, _TEXT, _HARMLESS)) or role != "system":
            turns.add_text(role, text, where)
        return
    if role == "assistant":
        # Open the turn first, so that errors name the message and not its first block.
        turns.add_text(role, "", where)
    texts = []
    for at, block in listed(name, content):
        match block.need("type", str):
            case kind if kind not in _BLOCKS[role]:
                way_out = f"a message whose role is {role} may hold only {', '.join(_BLOCKS[role])}"
                raise refuse(block.name("type"), f"is {shown(kind)} but {way_out}")
            case "text":
                texts.append(block.need("text", str))
            case "tool_use":
                arguments = json_text(block.name("input"), block.need("input", dict))
                call = pb.ToolCall(id=block.need("id", str), name=block.need("name", str), arguments=arguments)
                turns.add_call(call, at, "id", "input")
            case "tool_result":
                turns.add_result(block.need("tool_use_id", str), _read_result(block), at, "tool_use_id", "content")
            case "thinking":
                omitted = omitted_trace(block.name("signature"), block.take("signature", str) or "")
                turns.add_trace(block.take("thinking", str) or omitted, at)
            case _:
                block.take("data", str)
                idle.setdefault("is not shown to the model, since only the server that wrote it can read it", at)
        block.refuse_the_rest(_HARMLESS)
    # The text goes last, since tool results must directly follow their calls.
    if texts:
        turns.add_text(role, "\n".join(texts), where)


def _read_result(block: Fields) -> str:
    if (status := block.take("status", str)) not in (None, "completed", "failed"):
        raise refuse(block.name("status"), f"is {shown(status)}: use completed or failed")
    # Chat templates have no field for a failed result, so it is said in the text.
    failed = block.take("is_error", bool) or status == "failed"
    # A client's tool search returns `tool_reference` blocks, which are shown as the tools' names.
    kinds = _TEXT | {"tool_reference": "tool_name"}
    return ("Error: " if failed else "") + read_text(block.name("content"), block.take_any("content"), kinds, _HARMLESS)


def _read_prefill(where: str, into: Translation) -> None:
    """Make the output continue the final assistant message, if it has text and no calls."""
    chat = into.rules.chat
    last = chat.messages[-1]
    if last.tool_calls:
        return
    if not last.content:
        if last.reasoning:
            into.warnings.append(f"{where} is not shown to the model, since it has no text to go on from")
        del chat.messages[-1]
        return
    if into.rules.format.WhichOneof("kind"):
        raise refuse(where, f"begins the answer, but {into.name_of('format')} would begin it again: drop one")
    chat.continue_final_message = True
    into.names["chat.continue_final_message"] = where

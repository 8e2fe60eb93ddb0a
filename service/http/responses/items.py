"""Translates a Responses request's `instructions` and `input` items into a `Chat`."""

from __future__ import annotations

from service.http.errors import refuse
from service.http.fields import ANY, Fields, checked, shown
from service.http.responses.tools import qualified_name
from service.http.translating.traits import AnyModel
from service.http.translating.translation import Translation
from service.http.translating.turns import Turns, listed_turns, read_text
from stopline.v1 import generation_pb2 as pb

_ROLES = ("user", "assistant", "system", "developer")
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_TRACE_PARTS = {"reasoning_text": "text", "summary_text": "text", "text": "text"}
# A response's items are commonly sent back whole, with what an SDK has added to them.
_HARMLESS_IN_A_PART = dict.fromkeys(
    ("annotations", "logprobs", "parsed", "index", "prompt_cache_breakpoint", "cache_control"), ANY
)
_HARMLESS_IN_AN_ITEM = {
    **dict.fromkeys(("id", "status", "phase", "created_by", "parsed_arguments"), ANY),
    "internal_chat_message_metadata_passthrough": ANY,
    "caller": ({"type": "direct"},),
    "async": (False,),
}


def read_input(given: object, instructions: str, into: Translation, loaded: AnyModel) -> None:
    if not (isinstance(given, str | list) or (given is None and instructions)):
        raise refuse("input", f"is {'missing' if given is None else shown(given)}: give a string or a list of items")
    turns = Turns(into, loaded, "input")
    if instructions:
        turns.add_field("system", instructions, "instructions")
    if isinstance(given, str):
        turns.add_field("user", checked("input", given, str), "input")
    else:
        unread = [where for where, item in listed_turns("input", given or []) if not _read_item(where, item, turns)]
        if unread:
            cause = "is not shown to the model, since only the server that wrote it can read it"
            into.warnings.append(f"{unread[0]}.encrypted_content {cause}")
    turns.close()


def _read_item(where: str, item: Fields, turns: Turns) -> bool:
    """Add one item to `turns`. Returns False for a reasoning item that has only encrypted content."""
    readable = True
    match item.take("type", str) or ("item_reference" if "id" in item and "role" not in item else "message"):
        case "message":
            if (role := item.need("role", str)) not in _ROLES:
                raise refuse(item.name("role"), f"is {shown(role)}: use one of {', '.join(_ROLES)}")
            turns.add_text(role, _read_parts(item, "content", _TEXT_PARTS), where)
        case "function_call":
            name = qualified_name(item.take("namespace", str), item.need("name", str))
            call = pb.ToolCall(id=item.need("call_id", str), name=name, arguments=item.need("arguments", str))
            turns.add_call(call, where, "call_id", "arguments")
        case "function_call_output":
            # The call has these already.
            for key in ("name", "namespace"):
                item.take(key, str)
            if "output" not in item:
                raise refuse(item.name("output"), "is missing: give a string or a list of input_text parts")
            turns.add_result(
                item.need("call_id", str), _read_parts(item, "output", _TEXT_PARTS), where, "call_id", "output"
            )
        case "reasoning":
            content, summary = (_read_parts(item, key, _TRACE_PARTS) for key in ("content", "summary"))
            readable = not item.take("encrypted_content", str) or bool(content or summary)
            turns.add_trace(content or summary, where)
        case "item_reference":
            raise refuse(where, "refers to a stored item, but nothing is stored: send the item itself")
        case other:
            way_out = "use message, function_call, function_call_output or reasoning"
            raise refuse(item.name("type"), f"is {shown(other)}, which is not supported: {way_out}")
    item.refuse_the_rest(_HARMLESS_IN_AN_ITEM)
    return readable


def _read_parts(item: Fields, key: str, kinds: dict[str, str]) -> str:
    return read_text(item.name(key), item.take_any(key), kinds, _HARMLESS_IN_A_PART)

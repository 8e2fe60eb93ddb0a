"""A Messages request's `thinking` and `context_management`, and the signatures of `thinking` blocks."""

from __future__ import annotations

import base64

from service.http.errors import refuse
from service.http.fields import ANY, Fields, shown
from service.http.translating.thinking import set_effort, set_thinking_option
from service.http.translating.translation import Translation
from service.http.translating.turns import listed
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

# Clients drop a block that has no signature. Ours proves nothing, since a caller may write any history.
_SIGNATURE = "stopline."
_TYPES = ("enabled", "adaptive", "disabled")
_DISPLAYS = ("summarized", "omitted", "updates", "titles")


def signature(omitted_trace: str) -> str:
    """A block's signature. An omitted trace is encoded in it, and so comes back with the next request."""
    return _SIGNATURE + base64.b64encode(omitted_trace.encode()).decode()


def omitted_trace(name: str, signature: str) -> str:
    if not signature.startswith(_SIGNATURE):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise refuse(name, "has been changed: send it as it came") from None


def read_thinking(body: Fields, config: Fields, into: Translation, loaded: LoadedModel) -> bool:
    """Read `thinking`, and `effort` from `config`, after the messages. Returns whether the reply shows the trace."""
    effort, kind, display = config.take("effort", str), None, None
    if "thinking" in body:
        given = body.take_object("thinking")
        if (kind := given.need("type", str)) not in _TYPES:
            raise refuse(given.name("type"), f"is {shown(kind)}: use one of {', '.join(_TYPES)}")
        if (display := given.take("display", str)) not in (None, *_DISPLAYS):
            raise refuse(given.name("display"), f"is {shown(display)}: use one of {', '.join(_DISPLAYS)}")
        if display in ("updates", "titles"):
            into.warnings.append(f"{given.name('display')} does nothing: a thinking block has the whole trace")
        if kind == "disabled":
            _switch_off(into, loaded)
        else:
            _switch_on(given.take_count("budget_tokens", 0, 2**32 - 1), into, loaded)
        # `block_binding` says what to do when a signature does not match, and we check no signature.
        given.refuse_the_rest({"block_binding": ANY})
    if effort and kind == "disabled":
        into.warnings.append(f"{config.name('effort')} does nothing, since thinking is disabled")
    else:
        set_effort(into, effort, config.name("effort"))
    return display != "omitted"


def read_context_edits(given: Fields, chat: pb.Chat) -> None:
    """Of the ways to edit a conversation on the server, only the clearing of old traces is supported."""
    kept = None
    for _, edit in listed(given.name("edits"), given.take("edits", list) or []):
        if (kind := edit.need("type", str)) != "clear_thinking_20251015":
            raise refuse(edit.name("type"), f"is {shown(kind)}, which is not supported: shorten messages yourself")
        if (keep := edit.take_any("keep")) not in ("all", {"type": "all"}):
            turns = Fields({} if keep is None else keep, edit.name("keep"))
            count = turns.take_count("value", 1, 2**32 - 1) or 1
            kept = min(count, kept or count)
            turns.refuse_the_rest({"type": ("thinking_turns",)})
        edit.refuse_the_rest()
    given.refuse_the_rest()
    if kept:
        _clear_traces(chat, kept)


def _clear_traces(chat: pb.Chat, kept: int) -> None:
    """Drop all but the last `kept` turns' traces. A turn runs from one user message to the next."""
    thought = False
    for message in reversed(chat.messages):
        if message.role == "user":
            kept, thought = kept - thought, False
        elif message.reasoning:
            thought = True
            if kept <= 0:
                message.reasoning = ""


def _switch_on(budget: int | None, into: Translation, loaded: LoadedModel) -> None:
    if not (loaded.markers or into.rules.HasField("reasoning")):
        into.warnings.append("thinking does nothing, since this model has no known reasoning markers")
        return
    if _has_switch(loaded) and into.rules.HasField("chat"):
        set_thinking_option(into, "chat.enable_thinking", True, "thinking")
    into.rules.reasoning.SetInParent()
    if budget is not None:
        set_thinking_option(into, "reasoning.max_tokens", budget, "thinking.budget_tokens")


def _switch_off(into: Translation, loaded: LoadedModel) -> None:
    if _has_switch(loaded):
        if into.rules.HasField("chat"):
            set_thinking_option(into, "chat.enable_thinking", False, "thinking")
    elif (loaded.template and loaded.template.markers) or into.rules.HasField("reasoning"):
        set_thinking_option(into, "reasoning.max_tokens", 0, "thinking")


def _has_switch(loaded: LoadedModel) -> bool:
    return bool(loaded.template and loaded.template.habits.switch)

"""From the JSON of a Responses request to its `Start`."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from service.http.errors import Refusal, refuse
from service.http.fields import ANY, Fields, checked_list, json_text, shown
from service.http.protocol import Json
from service.http.responses.echoes import echoed
from service.http.responses.items import read_input
from service.http.responses.replies import ResponseWriter
from service.http.responses.tools import read_tools
from service.http.translating.formats import read_format, read_typed_format
from service.http.translating.models import read_model
from service.http.translating.prompts import read_resume_token, read_template_options, verbosity_variables
from service.http.translating.rules import read_options, read_stop, read_thinking_budget
from service.http.translating.single import SingleRequest
from service.http.translating.thinking import read_reasoning, set_effort
from service.http.translating.traits import AnyModel, traits_of
from service.http.translating.translation import Translation
from service.json_text import parse_json

_HARMLESS = {
    **dict.fromkeys(("user", "client_metadata", "service_tier", "stream_options"), ANY),
    **dict.fromkeys(("prompt_cache_options", "prompt_cache_retention"), ANY),
    # It counts only the calls of hosted tools.
    "max_tool_calls": ANY,
    "background": (False,),
    "truncation": ("disabled",),
    "context_management": ([],),
    "top_logprobs": (0,),
}
_INSTEAD = {
    **dict.fromkeys(("previous_response_id", "conversation"), "input for the whole conversation, as nothing is stored"),
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_output_tokens"),
    **dict.fromkeys(("logprobs", "top_logprobs"), "/v1/chat/completions"),
    "prompt": "instructions and input",
    "messages": "input",
    "response_format": "text.format",
}


def read_request(body: Fields, loaded: AnyModel, models: Collection[str]) -> SingleRequest:
    """Raises `Refusal`."""
    into = Translation(names={"stopping.max_tokens": "max_output_tokens"})
    # What a response repeats of its request.
    echo: Json = {"model": read_model(body, models) or loaded.name, "instructions": body.take("instructions", str)}
    body.take_into("max_output_tokens", into.rules, "stopping.max_tokens")
    stopping = into.rules.stopping
    echo["max_output_tokens"] = stopping.max_tokens if stopping.HasField("max_tokens") else None
    read_options(body, into, but=("reasoning",))
    read_stop(body, into)
    echo["reasoning"] = _read_reasoning(body.take_object("reasoning"), into)
    read_thinking_budget(body, into, thinks=traits_of(loaded).thinks)
    text = body.take_object("text")
    echo["text"] = {"format": _read_format(text, body, into)}
    tools = read_tools(body, into)
    echo |= tools.echo | _read_labels(body)
    _read_storage(body, into)
    stream = bool(body.take("stream", bool))
    # Refuse a stored conversation first. Its input lacks the earlier turns, which would give a misleading error.
    stored = {key: body.take_any(key) for key in ("previous_response_id", "conversation", "prompt", "messages")}
    Fields(stored).refuse_the_rest(instead=_INSTEAD)
    if "resume_token" in body:
        if echo["instructions"]:
            raise refuse("instructions", "must be empty beside resume_token, which carries its own")
        into.rules.MergeFrom(read_resume_token(body, "input"))
    else:
        read_input(body.take_any("input"), echo["instructions"] or "", into, loaded)
        read_template_options(body, into.rules.chat, into, loaded)
    set_effort(into, echo["reasoning"]["effort"], "reasoning.effort")
    echo["text"] |= _read_verbosity(text, into, loaded)
    text.refuse_the_rest()
    body.refuse_the_rest(_HARMLESS, _INSTEAD)
    return SingleRequest(into, stream, partial(ResponseWriter, echo, tools.namespaced))


def _read_reasoning(given: Fields, into: Translation) -> Json:
    """Read `reasoning`, and return its echo. Only stopline's own fields switch on the parsing of a trace."""
    summary, effort = read_reasoning(given, into), echoed(given.name("effort"), given.take("effort", str))
    given.refuse_the_rest({"context": ("auto", "all_turns"), "mode": ("standard",)})
    return {"effort": effort, "summary": summary}


def _read_format(text: Fields, body: Fields, into: Translation) -> Json:
    given = text.take("format", dict)
    read_format(body, into, read_typed_format(Fields({"format": given}, "text"), "format"), lands=False)
    if given is None or given["type"] != "json_schema":
        return {"type": given["type"] if given else "text"}
    described = Fields(given, "text.format")
    name, description = (echoed(described.name(key), described.take(key, str)) for key in ("name", "description"))
    head = {"type": "json_schema", "name": name or "", "description": description}
    return head | {"schema": given["schema"], "strict": True}


def _read_verbosity(text: Fields, into: Translation, loaded: AnyModel) -> Json:
    if (verbosity := text.take("verbosity", str)) is None:
        return {}
    name, chat = text.name("verbosity"), into.rules.chat
    if not into.rules.HasField("chat"):
        into.warnings.append(f"{name} does nothing, since resume_token carries the prompt")
        return {}
    if variables := verbosity_variables(name, verbosity, into, loaded):
        others = parse_json(chat.template_kwargs or "{}")
        if others.get("verbosity", verbosity) != verbosity:
            raise refuse(name, f"is {shown(verbosity)} but verbosity is {shown(others['verbosity'])}: drop one")
        chat.template_kwargs = json_text("chat_template_kwargs", others | variables)
    return {"verbosity": verbosity}


def _read_labels(body: Fields) -> Json:
    """Fields that are only echoed in the response. Its `metadata` may hold only strings."""
    metadata = {key: value for key, value in (body.take("metadata", dict) or {}).items() if isinstance(value, str)}
    labels = {"metadata": metadata} | {key: body.take(key, str) for key in ("safety_identifier", "prompt_cache_key")}
    return {key: echoed(key, value) for key, value in labels.items()}


def _read_storage(body: Fields, into: Translation) -> None:
    if body.take("store", bool):
        into.warnings.append("store does nothing, since this server keeps no response: send the whole conversation")
    # Other values have no effect: they ask for parts of hosted tools' items, or for an encrypted trace.
    for index, part in enumerate(checked_list("include", body.take("include", list) or [], str)):
        if part == "message.output_text.logprobs":
            cause = f"include[{index}] is {shown(part)}, which is not supported: use /v1/chat/completions"
            raise Refusal(cause, code="unsupported_parameter", field=f"include[{index}]")

"""From the JSON of a Messages request to its `Start`."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from service.http.anthropic.messages import read_messages
from service.http.anthropic.replies import MessageWriter
from service.http.anthropic.thinking import read_context_edits, read_thinking
from service.http.anthropic.tools import read_tools
from service.http.errors import refuse
from service.http.fields import ANY, Fields
from service.http.translating.formats import read_format, read_typed_format
from service.http.translating.models import read_model
from service.http.translating.prompts import read_resume_token
from service.http.translating.rules import read_options, read_stop, read_thinking_budget
from service.http.translating.single import SingleRequest
from service.http.translating.translation import Translation
from service.model.loaded import LoadedModel

_HARMLESS = {
    **dict.fromkeys(("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"), ANY),
    "mcp_servers": ([],),
}
_INSTEAD = {"stop": "stop_sequences", "response_format": "output_config.format", "max_tokens_to_sample": "max_tokens"}


def read_request(body: Fields, loaded: LoadedModel, models: Collection[str]) -> SingleRequest:
    """Raises `Refusal`."""
    into = Translation()
    model = read_model(body, models) or loaded.name
    body.take_into("max_tokens", into.rules, "stopping.max_tokens")
    read_options(body, into)
    read_stop(body, into, "stop_sequences")
    read_thinking_budget(body, into, thinks=loaded.markers is not None)
    config = body.take_object("output_config")
    # `output_format` is the older name of `output_config.format`.
    format, older = read_typed_format(config, "format"), read_typed_format(body, "output_format")
    if format and older:
        raise refuse(older.name, f"cannot be combined with {format.name}: drop one")
    read_format(body, into, format or older, lands=False)
    read_tools(body, into)
    if "resume_token" in body:
        if body.take_any("system"):
            raise refuse("system", "must be empty beside resume_token, which carries its own")
        into.rules.MergeFrom(read_resume_token(body, "messages"))
    else:
        read_messages(body, into, loaded)
    read_context_edits(body.take_object("context_management"), into.rules.chat)
    shows_trace = read_thinking(body, config, into, loaded)
    stream = bool(body.take("stream", bool))
    config.refuse_the_rest()
    body.refuse_the_rest(_HARMLESS, _INSTEAD)
    return SingleRequest(into, stream, partial(MessageWriter, model, shows_trace))

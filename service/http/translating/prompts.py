"""Reads the chat template's options, and the resume token that can replace a prompt."""

from __future__ import annotations

import base64

from service.http.errors import refuse
from service.http.fields import Fields, json_text, shown
from service.http.translating.traits import AnyModel, traits_of
from service.http.translating.translation import Translation
from stopline.v1 import generation_pb2 as pb

VERBOSITIES = ("low", "medium", "high")

# vLLM takes each of these at the top level, and among the template's variables too.
_CHAT_OPTIONS = {"add_generation_prompt": bool, "continue_final_message": bool, "reasoning_effort": str}


def read_resume_token(body: Fields, input_key: str, alone: bool = True) -> pb.Start:
    """A `Start` with the body's `resume_token`. `input_key` names the prompt's field, which must be empty.

    `alone` is false if the request has `n` or `echo`, which a resume cannot honour.
    """
    # OpenAI's clients insist on sending the input, if only an empty one.
    if body.take_any(input_key):
        raise refuse(input_key, "must be empty beside resume_token, which carries its own")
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


def read_template_options(body: Fields, chat: pb.Chat, into: Translation, loaded: AnyModel) -> None:
    """`chat_template_kwargs`, `add_generation_prompt`, `continue_final_message`, `reasoning_effort` and `verbosity`."""
    inner = body.take_object("chat_template_kwargs")
    inner.take_into("enable_thinking", chat, "enable_thinking")
    for key, kind in _CHAT_OPTIONS.items():
        into.names[f"chat.{key}"] = inner.name(key) if key in inner and key not in body else key
        if (value := _take_either(key, kind, body, inner)) is not None:
            setattr(chat, key, value)
    variables = {}
    if "verbosity" in body:
        variables = verbosity_variables("verbosity", _take_either("verbosity", str, body, inner), into, loaded)
    if variables := variables | inner.take_the_rest():
        chat.template_kwargs = json_text("chat_template_kwargs", variables)


def verbosity_variables(name: str, verbosity: object, into: Translation, loaded: AnyModel) -> dict[str, object]:
    """The template variables for a verbosity, which the caller gave in the field `name`."""
    into.names["chat.template_kwargs.verbosity"] = name
    if verbosity not in VERBOSITIES:
        raise refuse(name, f"is {shown(verbosity)}: use one of {', '.join(VERBOSITIES)}")
    if traits_of(loaded).reads_verbosity():
        return {"verbosity": verbosity}
    into.warnings.append(f"{name} does nothing, since this model's chat template does not read it")
    return {}


def _take_either(key: str, kind: type, body: Fields, inner: Fields) -> object:
    above: object = body.take(key, kind)
    within: object = inner.take(key, kind)
    if None not in (above, within) and above != within:
        raise refuse(key, f"is {shown(above)} but {inner.name(key)} is {shown(within)}: give one of them")
    return within if above is None else above

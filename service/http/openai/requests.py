"""From OpenAI's JSON to one `Start` a choice. The validator then checks each, as it does for gRPC."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from service.calls.validation import MAX_CHAT_MESSAGES, MAX_MESSAGE_BYTES, MAX_TOP_LOGPROBS
from service.http.errors import Refusal, refuse
from service.http.fields import ANY, Fields, checked, checked_list, shown
from service.http.openai.replies import CompletionWriter, ReplyOptions
from service.http.options import OPTIONS, option_name
from service.http.protocol import AcceptedChoice
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping.errors import excerpt

MAX_CHOICES = 128

_OWN_FORMS = ("seed", "top_k", "logit_bias", "max_tokens", "stop_strings", "include_stop")
# Fields that go into a Start as they are, and where.
PATHS = {key: path for key, path in OPTIONS.items() if key not in _OWN_FORMS}
PATHS["include_stop_str_in_output"] = "stopping.include_stop"
_NAMES = {
    "stopping.stop_strings": "stop",
    "stopping.include_stop": "include_stop_str_in_output",
    "chat": "messages",
    "chat.messages": "messages",
    "chat.enable_thinking": "chat_template_kwargs.enable_thinking",
}

_HARMLESS = {
    **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"), ANY),
    **dict.fromkeys(("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ANY),
    **dict.fromkeys(("store", "echo", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("tools", "functions", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("typical_p", "length_penalty"), (1,)),
    "priority": (0,),
    "spaces_between_special_tokens": ANY,
    "modalities": (["text"],),
    "suffix": ("",),
}
# A reply's message is commonly sent back whole. Its trace is no part of a later prompt.
_HARMLESS_IN_A_MESSAGE = {
    **dict.fromkeys(("reasoning_content", "annotations", "parsed", "provider_specific_fields"), ANY),
    "tool_calls": ([],),
}
# Other servers' fields, and ours in the wrong place. Merely leaving one out would change the answer.
_INSTEAD = {
    "guided_json": "response_format",
    **dict.fromkeys(("guided_regex", "guided_choice"), "format.regex"),
    "guided_grammar": "format.grammar",
    "structured_outputs": "response_format or format",
    "no_landing": "format.no_landing",
    "prompt_logprobs": "echo with logprobs",
    **dict.fromkeys(("reasoning_effort", "thinking_token_budget"), "reasoning.max_tokens"),
    "repetition_detection": "repetition",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    # `n` for the first prompt, then `n` for the next.
    starts: tuple[pb.Start, ...]
    reply: ReplyOptions
    # The caller's names for paths in a Start, where they are not the options' own.
    names: dict[str, str]

    @property
    def stream(self) -> bool:
        return self.reply.stream

    def name_of(self, choice: int, path: str) -> str:
        field, bracket, rest = path.partition("[")
        if field in ("prompt", "tokens.ids"):
            name = f"prompt[{choice // self.reply.n}]" if len(self.starts) > self.reply.n else "prompt"
        else:
            name = self.names.get(field) or option_name(field)
        return name + bracket + rest

    def writer(self, choices: Sequence[AcceptedChoice], loaded: LoadedModel) -> CompletionWriter:
        return CompletionWriter(self.reply, self.starts, choices, loaded)


def read_request(body: Fields, chat: bool, models: Collection[str], most_choices: int) -> CompletionRequest:
    """Raises `Refusal`."""
    start = pb.Start()
    if (model := body.take("model", str)) and model not in models:
        raise unknown_model(model, models)
    names = _NAMES | {"stopping.max_tokens": _read_budget(body, start)}
    for key, path in PATHS.items():
        body.take_into(key, start, path)
    _read_sampling(body, start)
    if (stop := body.take_any("stop")) is not None:
        if not isinstance(stop, str | list):
            raise refuse("stop", f"is {shown(stop)} but must be a string or a list")
        start.stopping.stop_strings.extend(checked_list("stop", [stop] if isinstance(stop, str) else stop, str))
    if "response_format" in body and _read_response_format(body.take_object("response_format"), start):
        names["format.json_schema"] = "response_format"
    echo = not chat and bool(body.take("echo", bool))
    _read_logprobs(body, start, chat, echo)
    n = body.take_count("n", 1, MAX_CHOICES) or 1
    stream, options = bool(body.take("stream", bool)), body.take_object("stream_options")
    include_usage = bool(options.take("include_usage", bool))
    running_usage = bool(options.take("continuous_usage_stats", bool))
    options.refuse_the_rest({"include_obfuscation": ANY})
    if "resume_token" in body:
        inputs = [_read_resume_token(body, chat, alone=n == 1 and not echo)]
    else:
        inputs = [pb.Start(chat=_read_chat(body))] if chat else _read_prompts(body.take_any("prompt"))
    body.refuse_the_rest(_HARMLESS | {"best_of": (n,)}, _INSTEAD)
    starts = _multiply(start, inputs, n, min(most_choices, MAX_CHOICES))
    return CompletionRequest(starts, ReplyOptions(chat, model, n, stream, include_usage, running_usage, echo), names)


def unknown_model(model: str, models: Collection[str]) -> Refusal:
    cause = f"model is {excerpt(model)} but this server has {', '.join(map(repr, models))}: name that, or leave it out"
    return Refusal(cause, 404, "model_not_found", "model")


def _multiply(rules: pb.Start, inputs: list[pb.Start], n: int, most: int) -> tuple[pb.Start, ...]:
    if (count := n * len(inputs)) > most:
        raise refuse("n", f"times the number of prompts is {count} but the limit is {most}: send fewer at once")
    if count * rules.ByteSize() + n * sum(given.ByteSize() for given in inputs) > MAX_MESSAGE_BYTES and count > 1:
        raise refuse("n", f"times the prompts and rules is more than {MAX_MESSAGE_BYTES} bytes: send fewer at once")
    starts = [pb.Start() for _ in range(count)]
    for index, start in enumerate(starts):
        start.MergeFrom(rules)
        start.MergeFrom(inputs[index // n])
        if rules.sampling.HasField("seed"):
            start.sampling.seed = (rules.sampling.seed + index % n) % 2**64
    return tuple(starts)


def _read_budget(body: Fields, start: pb.Start) -> str:
    """Returns the name that the caller used."""
    old, new = (body.take_count(key, 0, 2**32 - 1) for key in ("max_tokens", "max_completion_tokens"))
    if None not in (old, new) and old != new:
        raise refuse("max_tokens", f"is {old} but max_completion_tokens is {new}: give one of them")
    if (budget := old if new is None else new) is not None:
        start.stopping.max_tokens = budget
    return "max_tokens" if new is None else "max_completion_tokens"


def _read_sampling(body: Fields, start: pb.Start) -> None:
    if (seed := body.take_count("seed", -(2**63), 2**64 - 1)) is not None:
        start.sampling.seed = seed % 2**64
    # To vLLM's callers, -1 is off.
    if (top_k := body.take_count("top_k", -1, 2**32 - 1)) is not None:
        start.sampling.top_k = max(top_k, 0)
    for token, bias in (body.take("logit_bias", dict) or {}).items():
        if not re.fullmatch("[0-9]{1,9}", token):
            raise refuse("logit_bias", f"has the key {shown(token)} but each must be a token's id")
        start.sampling.logit_bias[int(token)] = checked(f"logit_bias[{token}]", bias, float)


def _read_response_format(given: Fields, start: pb.Start) -> bool:
    """Whether it asks for a format."""
    match given.need("type", str):
        case "text":
            schema = None
        case "json_object":
            schema = {"type": "object"}
        case "json_schema":
            described = given.take_object("json_schema")
            schema = described.need("schema", dict)
            described.refuse_the_rest(dict.fromkeys(("name", "description", "strict"), ANY))
        case other:
            raise refuse("response_format.type", f"is {shown(other)}: use text, json_object or json_schema")
    given.refuse_the_rest(instead={"schema": "the type json_schema, with json_schema.schema"})
    if schema is None:
        return False
    if kind := start.format.WhichOneof("kind"):
        raise refuse("response_format", f"cannot be combined with format.{kind}: drop one")
    try:
        start.format.json_schema = checked("response_format", json.dumps(schema, ensure_ascii=False), str)
    except RecursionError:
        raise refuse("response_format", "is nested too deeply") from None
    return True


def _read_logprobs(body: Fields, start: pb.Start, chat: bool, echo: bool) -> None:
    if chat:
        wanted, top = body.take("logprobs", bool), body.take_count("top_logprobs", 0, MAX_TOP_LOGPROBS)
        if top and not wanted:
            raise refuse("top_logprobs", "needs logprobs: set that to true")
    else:
        body.drop("logprobs", False)
        top = body.take_count("logprobs", 0, MAX_TOP_LOGPROBS)
        wanted = top is not None
    if wanted:
        start.logprobs.SetInParent()
        start.logprobs.top, start.logprobs.prompt = top or 0, echo


def _read_prompts(given: object) -> list[pb.Start]:
    if given is None or given == []:
        raise refuse("prompt", "is missing: give a string, a list of token ids, or a list of either")
    if not (isinstance(given, list) and isinstance(given[0], str | list)):
        return [_read_prompt("prompt", given)]
    if len(given) > MAX_CHOICES:
        raise refuse("prompt", f"has {len(given)} prompts but the limit is {MAX_CHOICES}: send fewer at once")
    return [_read_prompt(f"prompt[{index}]", prompt) for index, prompt in enumerate(given)]


def _read_prompt(name: str, given: object) -> pb.Start:
    if isinstance(given, list):
        return pb.Start(tokens=pb.TokenIds(ids=checked_list(name, given, int)))
    return pb.Start(prompt=checked(name, given, str))


def _read_chat(body: Fields) -> pb.Chat:
    chat, messages = pb.Chat(), body.need("messages", list)
    if len(messages) > MAX_CHAT_MESSAGES:
        raise refuse("messages", f"has {len(messages)} messages but the limit is {MAX_CHAT_MESSAGES}")
    for index, given in enumerate(messages):
        message = Fields(given, f"messages[{index}]")
        role, content, name = message.need("role", str), message.take_any("content"), message.name("content")
        message.refuse_the_rest(_HARMLESS_IN_A_MESSAGE)
        if isinstance(content, list):
            content = "\n".join(_read_part(Fields(part, f"{name}[{at}]")) for at, part in enumerate(content))
        chat.messages.add(role=role, content=checked(name, content, str))
    options = body.take_object("chat_template_kwargs")
    options.take_into("enable_thinking", chat, "enable_thinking")
    options.refuse_the_rest()
    return chat


def _read_part(part: Fields) -> str:
    if (kind := part.need("type", str)) != "text":
        raise refuse(part.name("type"), f"is {shown(kind)} but only text is supported")
    text = part.need("text", str)
    part.refuse_the_rest(dict.fromkeys(("cache_control", "prompt_cache_breakpoint"), ANY))
    return text


def _read_resume_token(body: Fields, chat: bool, alone: bool) -> pb.Start:
    # OpenAI's clients insist on sending the input, if only an empty one.
    if body.take_any(key := "messages" if chat else "prompt"):
        raise refuse(key, "must be empty beside resume_token, which carries its own")
    if not alone or "chat_template_kwargs" in body:
        raise refuse("resume_token", "cannot be combined with n, echo or chat_template_kwargs")
    try:
        return pb.Start(resume_token=base64.b64decode(body.need("resume_token", str), validate=True))
    except ValueError:
        raise refuse("resume_token", "is not base64: send finish.resume_token unchanged") from None

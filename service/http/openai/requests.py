"""From OpenAI's JSON to one `Start` a choice. The validator then checks each, as it does for gRPC."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from service.calls.validation import MAX_MESSAGE_BYTES, MAX_TOP_LOGPROBS
from service.http.errors import Refusal, refuse
from service.http.fields import ANY, Fields, checked, checked_list, shown
from service.http.openai.formats import read_format
from service.http.openai.inputs import read_chat, read_prompts, read_resume_token
from service.http.openai.replies import CompletionWriter, ReplyOptions
from service.http.openai.translation import Translation
from service.http.options import OPTIONS, landing_warnings, option_name, read_landing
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
# Other servers' fields, and ours in the wrong place. Merely leaving one out would change the answer.
_INSTEAD = {
    "no_landing": "format.no_landing",
    "prompt_logprobs": "echo with logprobs",
    "reasoning_effort": "thinking_token_budget",
    "repetition_detection": "repetition",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    # `n` for the first prompt, then `n` for the next.
    starts: tuple[pb.Start, ...]
    reply: ReplyOptions
    translation: Translation
    land: bool | None

    @property
    def stream(self) -> bool:
        return self.reply.stream

    @property
    def labels(self) -> Collection[str]:
        return self.translation.labels

    def name_of(self, choice: int, path: str) -> str:
        field, bracket, rest = path.partition("[")
        if field in ("prompt", "tokens.ids"):
            name = f"prompt[{choice // self.reply.n}]" if len(self.starts) > self.reply.n else "prompt"
        elif not (name := self.translation.names.get(field, "")):
            name = re.sub(r"^chat\.template_kwargs\b", "chat_template_kwargs", option_name(field))
        return name + bracket + rest

    def writer(self, choices: Sequence[AcceptedChoice], loaded: LoadedModel) -> CompletionWriter:
        own = [*self.translation.warnings, *landing_warnings(self.land, choices[0].request.rules)]
        choices = [replace(choice, warnings=[*own, *choice.warnings]) for choice in choices]
        return CompletionWriter(self.reply, self.starts, choices, loaded)


def read_request(
    body: Fields, loaded: LoadedModel, chat: bool, models: Collection[str], most_choices: int, strict: bool
) -> CompletionRequest:
    """Raises `Refusal`."""
    into = Translation(names=dict(_NAMES))
    rules = into.rules
    if (model := body.take("model", str)) and model not in models:
        raise unknown_model(model, models)
    into.names["stopping.max_tokens"] = _read_budget(body, rules)
    for key, path in PATHS.items():
        body.take_into(key, rules, path)
    _read_sampling(body, rules)
    _read_stop(body, rules)
    _read_thinking_budget(body, into, thinks=loaded.markers is not None)
    read_format(body, into)
    land = read_landing(body, rules, by_default=not strict)
    if land is not None:
        into.names["format.no_landing"] = "land"
    echo = not chat and bool(body.take("echo", bool))
    _read_logprobs(body, rules, chat, echo)
    n = body.take_count("n", 1, MAX_CHOICES) or 1
    stream, options = bool(body.take("stream", bool)), body.take_object("stream_options")
    include_usage = bool(options.take("include_usage", bool))
    running_usage = bool(options.take("continuous_usage_stats", bool))
    options.refuse_the_rest({"include_obfuscation": ANY})
    if "resume_token" in body:
        inputs = [read_resume_token(body, chat, alone=n == 1 and not echo)]
    elif chat:
        variables = loaded.template.program.variables if loaded.template else ()
        inputs = [read_chat(body, into, reads_verbosity="verbosity" in variables)]
    else:
        inputs = read_prompts(body.take_any("prompt"))
    body.refuse_the_rest(_HARMLESS | {"best_of": (n,)}, _INSTEAD)
    starts = _multiply(rules, inputs, n, min(most_choices, MAX_CHOICES))
    reply = ReplyOptions(chat, model, n, stream, include_usage, running_usage, echo, strict)
    return CompletionRequest(starts, reply, into, land)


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


def _read_stop(body: Fields, start: pb.Start) -> None:
    if (stop := body.take_any("stop")) is not None:
        if not isinstance(stop, str | list):
            raise refuse("stop", f"is {shown(stop)} but must be a string or a list")
        start.stopping.stop_strings.extend(checked_list("stop", [stop] if isinstance(stop, str) else stop, str))


def _read_thinking_budget(body: Fields, into: Translation, thinks: bool) -> None:
    key, start = "thinking_token_budget", into.rules
    # To vLLM's callers, -1 is no limit.
    if (budget := body.take_count(key, -1, 2**32 - 1)) is None:
        return
    if start.reasoning.HasField("max_tokens") and start.reasoning.max_tokens != budget:
        raise refuse(key, f"is {budget} but reasoning.max_tokens is {start.reasoning.max_tokens}: give one of them")
    if budget < 0:
        return
    if not start.HasField("reasoning"):
        if not thinks:
            # A resume may repeat its first request's fields, and the token has whatever budget that one had.
            resumed = "resume_token carries the first request's rules" if "resume_token" in body else None
            into.warnings.append(f"{key} does nothing, since {resumed or 'this model has no known reasoning markers'}")
            return
        into.names["reasoning"] = key
    start.reasoning.max_tokens, into.names["reasoning.max_tokens"] = budget, key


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

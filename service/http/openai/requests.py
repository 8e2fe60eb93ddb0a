"""Translates an OpenAI completion or chat request into a `Start` for each choice. They are validated later."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from service.calls.validation import MAX_MESSAGE_BYTES, MAX_TOP_LOGPROBS
from service.http.errors import refuse
from service.http.fields import ANY, Fields
from service.http.openai.inputs import read_prompts
from service.http.openai.messages import read_chat
from service.http.openai.replies import CompletionWriter, ReplyOptions
from service.http.openai.tools import read_tools
from service.http.protocol import AcceptedChoice
from service.http.translating.formats import read_format, read_typed_format
from service.http.translating.models import read_model
from service.http.translating.prompts import read_resume_token
from service.http.translating.rules import read_options, read_stop, read_thinking_budget
from service.http.translating.thinking import read_reasoning
from service.http.translating.traits import AnyModel, traits_of
from service.http.translating.translation import Translation
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

MAX_CHOICES = 128

_HARMLESS = {
    **dict.fromkeys(("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"), ANY),
    **dict.fromkeys(("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"), ANY),
    **dict.fromkeys(("store", "echo", "use_beam_search", "continue_final_message"), (False,)),
    **dict.fromkeys(("tools", "functions", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("typical_p", "length_penalty"), (1,)),
    "spaces_between_special_tokens": ANY,
    "modalities": (["text"],),
    "suffix": ("",),
}
# Other servers' fields, and ours in the wrong place, each with the replacement that its error suggests.
_INSTEAD = {
    "no_landing": "format.no_landing",
    "prompt_logprobs": "echo with logprobs",
    "reasoning_effort": "thinking_token_budget",
    "repetition_detection": "repetition",
    "max_new_tokens": "max_tokens",
    "functions": "tools, in a chat",
    "function_call": "tool_choice, in a chat",
}


@dataclass(frozen=True, slots=True)
class CompletionRequest:
    # `n` for the first prompt, then `n` for the next.
    starts: tuple[pb.Start, ...]
    reply: ReplyOptions
    translation: Translation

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
            return name + bracket + rest
        return self.translation.name_of(path)

    def writer(self, choices: Sequence[AcceptedChoice], loaded: LoadedModel) -> CompletionWriter:
        return CompletionWriter(self.reply, self.starts, self.translation.warned(choices), loaded)


def read_request(
    body: Fields, loaded: AnyModel, chat: bool, models: Collection[str], most_choices: int, strict: bool
) -> CompletionRequest:
    """Raises `Refusal`."""
    into = Translation()
    rules = into.rules
    model = read_model(body, models)
    into.names["stopping.max_tokens"] = _read_budget(body, rules)
    read_options(body, into, but=("reasoning",))
    _read_reasoning(body, into)
    read_stop(body, into)
    read_thinking_budget(body, into, thinks=traits_of(loaded).thinks)
    read_format(body, into, read_typed_format(body, "response_format", within="json_schema"), lands=not strict)
    echo = not chat and bool(body.take("echo", bool))
    _read_logprobs(body, rules, chat, echo)
    n = body.take_count("n", 1, MAX_CHOICES) or 1
    stream, options = bool(body.take("stream", bool)), body.take_object("stream_options")
    include_usage = bool(options.take("include_usage", bool))
    running_usage = bool(options.take("continuous_usage_stats", bool))
    options.refuse_the_rest({"include_obfuscation": ANY})
    if chat:
        read_tools(body, into)
    if "resume_token" in body:
        inputs = [read_resume_token(body, "messages" if chat else "prompt", alone=n == 1 and not echo)]
    elif chat:
        inputs = [read_chat(body, into, loaded)]
    else:
        inputs = read_prompts(body.take_any("prompt"))
    body.refuse_the_rest(_HARMLESS | {"best_of": (n,)}, _INSTEAD)
    starts = _multiply(rules, inputs, n, min(most_choices, MAX_CHOICES))
    reply = ReplyOptions(chat, model, n, stream, include_usage, running_usage, echo, strict)
    return CompletionRequest(starts, reply, into)


def _multiply(rules: pb.Start, inputs: list[pb.Start], n: int, most: int) -> tuple[pb.Start, ...]:
    if (count := n * len(inputs)) > most:
        raise refuse("n", f"times the number of prompts is {count} but the limit is {most}: send fewer at once")
    if count * rules.ByteSize() + n * sum(given.ByteSize() for given in inputs) > MAX_MESSAGE_BYTES and count > 1:
        raise refuse("n", f"times the prompts and rules is more than {MAX_MESSAGE_BYTES} bytes: send fewer at once")
    for start in inputs:
        start.MergeFrom(rules)
    return tuple(start for start in inputs for _ in range(n))


def _read_reasoning(body: Fields, into: Translation) -> None:
    """Even an empty `reasoning` switches on the parsing of a trace. One that only asks for a summary does not."""
    if "reasoning" in body:
        given = body.take_object("reasoning")
        if read_reasoning(given, into) is None:
            into.rules.reasoning.SetInParent()
        given.refuse_the_rest()


def _read_budget(body: Fields, start: pb.Start) -> str:
    """Read `max_tokens` or `max_completion_tokens`, and return the name that the caller used."""
    old, new = (body.take_count(key, 0, 2**32 - 1) for key in ("max_tokens", "max_completion_tokens"))
    if None not in (old, new) and old != new:
        raise refuse("max_tokens", f"is {old} but max_completion_tokens is {new}: give one of them")
    if (budget := old if new is None else new) is not None:
        start.stopping.max_tokens = budget
    return "max_tokens" if new is None else "max_completion_tokens"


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

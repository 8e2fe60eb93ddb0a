"""Validates a `Start` from any protocol, and turns it into a frozen `Request`. `read_steer` validates a `Steer`.

This module tokenizes the input, unpacks a resume token, checks sizes and sampling options, and fills in the server's
defaults. The stop rules are only converted here. They are checked later, when `service.processes.compiler` compiles the
patterns, format and tools, and by `stopping.checks` when the dispatcher builds the `Generation`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, cast

from google.protobuf.message import Message

import stopping.request
from engine.interface import Sampling, Scoring
from service.calls.chats import ReadChat
from service.calls.inputs import input_field, read_input, too_long
from service.calls.replay import Replay, TimeAllowed, digest_prompt
from service.calls.resume import read_resume_token
from service.calls.tools import carry_tools, read_tools, seed_ids
from service.model.loaded import LoadedModel
from service.model.sampling import MAX_BIASED_TOKENS, random_seed, read_sampling, write_sampling
from stopline._stops import find_split_stops
from stopline.v1 import generation_pb2 as pb
from stopping import Format, Reason, Reasoning, Rules, Snapshot, Steer, Tools
from stopping.checks import MAX_STOP_STRINGS, MAX_STOP_TOKENS, check_range, check_room, check_tokens
from stopping.errors import Field, Phrase, invalid
from stopping.formats.compiled import compile_format
from stopping.formats.limits import MAX_SOURCE_CHARACTERS
from stopping.regex.limits import MAX_PATTERNS

MAX_MESSAGE_BYTES = 16 << 20
MAX_TOP_LOGPROBS = 20
MAX_SALT_LENGTH = 256
MAX_PRIORITY = 100
MAX_STEERS = 1000
# Room for all the stop strings that a call may have.
MAX_STEER_BYTES = 1 << 20
MAX_STEERS_A_SECOND = 100
LONGEST_LISTS = {
    "stop_strings": (MAX_STOP_STRINGS, "stop strings"),
    "add_stop_strings": (MAX_STOP_STRINGS, "stop strings"),
    "stop_token_ids": (MAX_STOP_TOKENS, "tokens"),
    "stop_patterns": (MAX_PATTERNS, "patterns"),
    "logit_bias": (MAX_BIASED_TOKENS, "tokens"),
}
# The fields of Stopping that need a clock or a transport, and so are not among the library's Rules.
_SERVERS_OWN = ("fail_on_truncation", "max_time_ms")


@dataclass(frozen=True, slots=True)
class Request:
    """One call's validated input and options."""

    prompt: tuple[int, ...]
    # The prompt, then any output from before a resume.
    tokens: tuple[int, ...]
    sampling: Sampling
    scoring: Scoring
    rules: Rules
    resume: Snapshot | None
    replay: Replay | None
    logprobs: bool
    trace_eos: bool
    fail_on_truncation: bool
    max_time: float | None
    cache_salt: str
    # A serialized Start with every default filled in, for a resume token to carry.
    carried: bytes
    prompt_digest: str
    # For `Started`, ahead of the generation's own. `Phrase`s, so that HTTP can rename their fields.
    warnings: tuple[str, ...]
    # The warnings among those that are about the stops, which a request's other prompts reuse.
    split_stops: tuple[str, ...]
    # For a later choice: a serialized Start with its own seeds. Appended to `carried`, it overrides the first's.
    own: bytes = b""


def read_request(start: pb.Start, loaded: LoadedModel, like: Request | None = None) -> Request:
    """Validate `start`, or raise `InvalidRequest`. This may tokenize a long prompt, so call it in a thread.

    `like` is an earlier request whose `Start` differed only in its input. Its rules are reused.
    """
    resume = None
    if start.WhichOneof("input") == "resume_token":
        start, resume = read_resume_token(start, loaded.fingerprint)
    _check_lengths(start.sampling, "sampling")
    _check_lengths(start.stopping, "stopping")
    refuse_unknown_fields(start, "start")
    tools = read_tools(start.tools, loaded) if start.HasField("tools") else None
    read = _read_prompt(start, loaded, tools, resumed=bool(resume))
    prompt = tuple(map(_token_ids(len(loaded.model.vocabulary)).__getitem__, read.tokens))
    prompt_digest = digest_prompt(prompt)
    sampling = read_sampling(start.sampling, loaded.default_sampling, loaded.model)
    reasoning = _read_reasoning(start, loaded, resumed=bool(resume))
    if reasoning and read.continued and read.continued.is_in_trace(reasoning):
        reasoning = replace(reasoning, already_open=True)
    tools = tools and seed_ids(tools, sampling.seed, start.chat)
    rules = replace(like.rules, reasoning=reasoning, tools=tools) if like else _read_rules(start, reasoning, tools)
    limits = start.stopping
    check_range("logprobs.top", start.logprobs.top, 0, MAX_TOP_LOGPROBS)
    check_range(Phrase("the length of ", Field("cache_salt")), len(start.cache_salt), 0, MAX_SALT_LENGTH)
    check_range("priority", start.priority, -MAX_PRIORITY, MAX_PRIORITY)
    logprobs = start.HasField("logprobs")
    watched = tuple(loaded.model.end_tokens) if start.trace_eos else ()
    fails = limits.fail_on_truncation if limits.HasField("fail_on_truncation") else loaded.fail_on_truncation
    split_stops = like.split_stops if like else tuple(Phrase(Field(at), rest) for at, rest in find_split_stops(limits))

    carried = pb.Start()
    carried.CopyFrom(start)
    carried.ClearField("replay")
    carried.ClearField("priority")
    carried.tokens.ids[:] = prompt
    carried.sampling.CopyFrom(write_sampling(sampling))
    carried.stopping.fail_on_truncation = fails
    if rules.reasoning:
        carried.reasoning.open, carried.reasoning.close = rules.reasoning.open, rules.reasoning.close
        carried.reasoning.already_open = rules.reasoning.already_open
    if tools and not resume:
        carry_tools(carried.tools, tools)
    return Request(
        prompt=prompt,
        tokens=prompt + resume.tokens if resume else prompt,
        sampling=sampling,
        scoring=Scoring(logprobs or start.trace_eos, start.logprobs.prompt, start.logprobs.top, watched),
        rules=rules,
        resume=resume,
        replay=_read_replay(start, loaded, prompt_digest) if start.HasField("replay") else None,
        logprobs=logprobs,
        trace_eos=start.trace_eos,
        fail_on_truncation=fails,
        max_time=limits.max_time_ms / 1000 if limits.HasField("max_time_ms") else None,
        cache_salt=start.cache_salt,
        carried=carried.SerializeToString(),
        prompt_digest=prompt_digest,
        warnings=(*read.warnings, *split_stops),
        split_stops=split_stops,
    )


def later_choice(first: Request, start: pb.Start, index: int) -> Request:
    """The same request with the seed of choice `index`. All else is shared with the first."""
    seed = (first.sampling.seed + index) % 2**64 if start.sampling.HasField("seed") else random_seed()
    own, rules = pb.Start(sampling=pb.Sampling(seed=seed)), first.rules
    if rules.tools and not start.tools.id_seed:
        tools = seed_ids(replace(rules.tools, id_seed=""), seed, start.chat)
        own.tools.id_seed, rules = tools.id_seed, replace(rules, tools=tools)
    return replace(first, sampling=first.sampling._replace(seed=seed), rules=rules, own=own.SerializeToString())


def read_steer(steer: pb.Steer) -> Steer:
    _check_lengths(steer, "steer")
    refuse_unknown_fields(steer, "steer")
    if not steer.ListFields():
        raise invalid("steer", " is empty: set max_tokens, add_stop_strings or wrap_up")
    return Steer(**_values(steer))


def refuse_unknown_fields(message: Message, name: str) -> None:
    """Refuse fields that this proto lacks. A newer client's option would otherwise be silently ignored."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise invalid(name, " has a field that this server does not know: upgrade the server, or leave it out")


def length_fault(key: str, count: int) -> str | None:
    """The error text if the proto's list `key` may not have `count` items. Check this before reading the items."""
    most, items = LONGEST_LISTS.get(key, (count, ""))
    return f"has {count} {items} but the limit is {most}: send fewer" if count > most else None


def _check_lengths(message: Message, name: str) -> None:
    for field, value in message.ListFields():
        if field.is_repeated and (fault := length_fault(field.name, len(value))):
            raise invalid(f"{name}.{field.name}", f" {fault}")


@cache
def _token_ids(vocabulary_size: int) -> tuple[int, ...]:
    """One shared int object for each id, with which a prompt takes a fifth of the memory."""
    return tuple(range(vocabulary_size))


def _read_replay(start: pb.Start, loaded: LoadedModel, prompt_digest: str) -> Replay:
    replay = start.replay
    if replay.fingerprint != loaded.fingerprint:
        raise invalid("replay.fingerprint", " is another model's: send the call to a replica of that one")
    if replay.prompt_digest and replay.prompt_digest != prompt_digest:
        raise invalid(
            "replay.prompt_digest",
            " is another prompt's: the input, the chat template or a date that it writes has changed since the first "
            "call, so start the call again",
        )
    if not start.sampling.HasField("seed"):
        raise invalid("replay", " needs sampling.seed: set it to the first call's Started.seed")
    check_range(Phrase("the number of ", Field("replay.token_ids")), len(replay.token_ids), 0, loaded.model.context)
    check_range(
        Phrase("the number of ", Field("replay.interventions")),
        len(replay.interventions),
        0,
        loaded.model.context + MAX_STEERS,
    )
    steers = sum(item.HasField("steer") for item in replay.interventions)
    check_range(Phrase("the number of steers in ", Field("replay.interventions")), steers, 0, MAX_STEERS)
    check_tokens("replay.token_ids", replay.token_ids, loaded.model)
    check_tokens("replay.interventions", [item.refused_token_id for item in replay.interventions], loaded.model)
    interventions = tuple((item.position, _read_intervention(item)) for item in replay.interventions)
    ending = Reason.TIME if start.stopping.HasField("max_time_ms") else Reason.CANCELLED
    return Replay(tuple(replay.token_ids), replay.text_length, replay.reasoning_length, interventions, ending)


def _read_intervention(item: pb.Intervention) -> Steer | TimeAllowed | int:
    if item.HasField("tokens_in_time"):
        return TimeAllowed(item.tokens_in_time)
    return item.refused_token_id if item.HasField("refused_token_id") else read_steer(item.steer)


def _read_prompt(start: pb.Start, loaded: LoadedModel, tools: Tools | None, resumed: bool) -> ReadChat:
    field = input_field(start, resumed)
    if start.HasField("tokens"):
        check_room(field, len(start.tokens.ids), loaded.model)
    read = read_input(start, loaded, tools, partial(_check_length, field, loaded), must_fit=True)
    check_room(field, len(read.tokens), loaded.model)
    check_tokens(field, read.tokens, loaded.model)
    return read


def _check_length(field: str, loaded: LoadedModel, characters: int) -> None:
    """Refuse, before tokenizing it, a text that could not fit even if every token were the longest."""
    least = characters // loaded.model.vocabulary.longest_piece
    if least >= loaded.model.context:
        raise too_long(field, least, loaded)


def _read_rules(start: pb.Start, reasoning: Reasoning | None, tools: Tools | None) -> Rules:
    """A field of `Stopping` goes to the field of `Rules` that has its name."""
    rules = {name: value for name, value in _values(start.stopping).items() if name not in _SERVERS_OWN}
    format = _read_format(start.format) if start.HasField("format") else None
    return Rules(**rules, reasoning=reasoning, format=format, resumable=start.resumable, tools=tools)


def _values(message: Any) -> dict[str, Any]:
    """A message's fields as keyword arguments for the `stopping` class of the same name. Unset ones are left out."""
    values = {}
    for field in message.DESCRIPTOR.fields:
        if not field.has_presence or message.HasField(field.name):
            value = getattr(message, field.name)
            if field.message_type:
                value = getattr(stopping.request, field.message_type.name)(**_values(value))
            values[field.name] = tuple(value) if field.is_repeated else value
    return values


def _read_reasoning(start: pb.Start, loaded: LoadedModel, resumed: bool) -> Reasoning | None:
    # A resume token holds the markers that its generation had. If it had none, it must go on without.
    if not (start.HasField("reasoning") or (loaded.template and loaded.template.markers and not resumed)):
        return None
    given, (known_open, known_close) = start.reasoning, loaded.markers or ("", "")
    if not ((given.open or known_open) and (given.close or known_close)):
        raise invalid("reasoning", ": this model has no known markers: set reasoning.open and reasoning.close")
    return replace(Reasoning(**_values(given)), open=given.open or known_open, close=given.close or known_close)


def _read_format(format: pb.Format) -> Format:
    kind = format.WhichOneof("kind")
    if kind is None:
        raise invalid("format", " is empty: set one of json_schema, regex and grammar")
    source = getattr(format, kind)
    read = Format(cast(Literal["json_schema", "regex", "grammar"], kind), source, no_landing=format.no_landing)
    if len(source) > MAX_SOURCE_CHARACTERS:
        # This raises the error for its length here, which saves sending megabytes to a worker.
        compile_format(read)
    return read

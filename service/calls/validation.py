"""From a caller's `Start` to a `Request`. Past here there are no protobuf types and no unset fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, cast

from google.protobuf.message import Message

from engine.interface import Sampling, Scoring
from service.calls.replay import Replay
from service.calls.resume import read_resume_token
from service.model.loaded import LoadedModel
from service.model.sampling import read_sampling, write_sampling
from stopline.v1 import generation_pb2 as pb
from stopping import EosRamp, Format, InvalidRequest, Reason, Reasoning, Repetition, Rules, Snapshot, Steer
from stopping.checks import check_range, check_room, check_tokens
from stopping.errors import excerpt
from stopping.markers import KNOWN_MARKERS

MAX_MESSAGE_BYTES = 16 << 20
MAX_CHAT_MESSAGES = 10_000
MAX_TOP_LOGPROBS = 20
MAX_SALT_LENGTH = 256
MAX_STEERS = 1000
MAX_STEERS_A_SECOND = 100
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class Request:
    prompt: tuple[int, ...]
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

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.prompt + self.resume.tokens if self.resume else self.prompt


def read_request(start: pb.Start, served: LoadedModel) -> Request:
    """Raises `InvalidRequest`. It may tokenize a long prompt, so call it in a thread."""
    resume = None
    if start.WhichOneof("input") == "resume_token":
        start, resume = read_resume_token(start, served.fingerprint)
    refuse_unknown_fields(start, "start")
    prompt = _read_prompt(start, served, resumed=bool(resume))
    sampling = read_sampling(start.sampling, served.default_sampling, served.model)
    rules, stopping = _read_rules(start, served), start.stopping
    check_range("logprobs.top", start.logprobs.top, 0, MAX_TOP_LOGPROBS)
    check_range("the length of cache_salt", len(start.cache_salt), 0, MAX_SALT_LENGTH)
    logprobs = start.HasField("logprobs")
    watched = tuple(served.model.end_tokens) if start.trace_eos else ()
    fails = stopping.fail_on_truncation if stopping.HasField("fail_on_truncation") else served.fail_on_truncation

    carried = pb.Start()
    carried.CopyFrom(start)
    carried.ClearField("replay")
    carried.tokens.ids[:] = prompt
    carried.sampling.CopyFrom(write_sampling(sampling))
    carried.stopping.fail_on_truncation = fails
    if rules.reasoning:
        carried.reasoning.open, carried.reasoning.close = rules.reasoning.open, rules.reasoning.close
    return Request(
        prompt=prompt,
        sampling=sampling,
        scoring=Scoring(logprobs or start.trace_eos, start.logprobs.prompt, start.logprobs.top, watched),
        rules=rules,
        resume=resume,
        replay=_read_replay(start, served) if start.HasField("replay") else None,
        logprobs=logprobs,
        trace_eos=start.trace_eos,
        fail_on_truncation=fails,
        max_time=stopping.max_time_ms / 1000 if stopping.HasField("max_time_ms") else None,
        cache_salt=start.cache_salt,
        carried=carried.SerializeToString(),
    )


def read_steer(steer: pb.Steer) -> Steer:
    refuse_unknown_fields(steer, "steer")
    if not steer.ListFields():
        raise InvalidRequest("steer is empty: set max_tokens, add_stop_strings or wrap_up")
    return Steer(
        max_tokens=steer.max_tokens if steer.HasField("max_tokens") else None,
        add_stop_strings=tuple(steer.add_stop_strings),
        wrap_up=steer.wrap_up,
    )


def refuse_unknown_fields(message: Message, name: str) -> None:
    """A newer client's option would otherwise be accepted and ignored."""
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidRequest(f"{name} has a field that this server does not know: upgrade the server, or leave it out")


def _read_replay(start: pb.Start, served: LoadedModel) -> Replay:
    replay = start.replay
    if replay.fingerprint != served.fingerprint:
        raise InvalidRequest("replay.fingerprint is another model's: send the call to a replica of that one")
    if not start.sampling.HasField("seed"):
        raise InvalidRequest("replay needs sampling.seed: set it to the first call's Started.seed")
    check_range("the number of replay.token_ids", len(replay.token_ids), 0, served.model.context)
    check_range("the number of replay.interventions", len(replay.interventions), 0, served.model.context + MAX_STEERS)
    steers = sum(item.HasField("steer") for item in replay.interventions)
    check_range("the number of steers in replay.interventions", steers, 0, MAX_STEERS)
    check_tokens("replay.token_ids", replay.token_ids, served.model)
    check_tokens("replay.interventions", [item.refused_token_id for item in replay.interventions], served.model)
    interventions = tuple(
        (item.position, item.refused_token_id if item.HasField("refused_token_id") else read_steer(item.steer))
        for item in replay.interventions
    )
    ending = Reason.TIME if start.stopping.HasField("max_time_ms") else Reason.CANCELLED
    return Replay(tuple(replay.token_ids), replay.text_length, replay.reasoning_length, interventions, ending)


def _read_prompt(start: pb.Start, served: LoadedModel, resumed: bool) -> tuple[int, ...]:
    match start.WhichOneof("input"):
        case "tokens":
            field = "resume_token: its prompt" if resumed else "tokens.ids"
            check_room(field, len(start.tokens.ids), served.model)
            tokens = list(start.tokens.ids)
        case "prompt":
            field = "prompt"
            _check_length(field, len(start.prompt), served)
            tokens = served.tokenizer.encode_batch_fast([start.prompt])[0].ids if start.prompt else []
        case "chat":
            field, tokens = "chat.messages", _read_chat(start.chat, served)
        case _:
            raise InvalidRequest("start has no input: set one of prompt, tokens, chat and resume_token")
    check_room(field, len(tokens), served.model)
    check_tokens(field, tokens, served.model)
    return tuple(tokens)


def _check_length(field: str, characters: int, served: LoadedModel) -> None:
    """Spares tokenizing megabytes that could not fit even as the longest tokens."""
    least = characters // served.model.vocabulary.longest_piece
    if least >= served.model.context:
        raise InvalidRequest(
            f"{field} has at least {least} tokens and the model's context is {served.model.context}: shorten it"
        )


def _read_chat(chat: pb.Chat, served: LoadedModel) -> list[int]:
    if served.chat is None or served.template is None:
        raise InvalidRequest("chat: this model has no chat template: send a prompt or tokens instead")
    check_range("the number of chat.messages", len(chat.messages), 1, MAX_CHAT_MESSAGES)
    turns = [(message.role, message.content) for message in chat.messages]
    for index, (role, _) in enumerate(turns):
        if role not in ROLES:
            raise InvalidRequest(f"chat.messages[{index}].role is {excerpt(role)}: use one of {', '.join(ROLES)}")
    _check_length("chat.messages", sum(len(content) for _, content in turns), served)
    if not chat.HasField("enable_thinking"):
        return served.chat.encode(turns)
    # A model whose template has no markers does not think, so switching that off asks for nothing.
    if not served.template.switches_thinking and (chat.enable_thinking or served.template.markers):
        way_out = "leave it out" + ("" if chat.enable_thinking else ", and set reasoning.max_tokens to 0")
        raise InvalidRequest(f"chat.enable_thinking: this model's chat template has no such switch: {way_out}")
    return served.chat.encode(turns, enable_thinking=chat.enable_thinking)


def _read_rules(start: pb.Start, served: LoadedModel) -> Rules:
    stopping, loop, ramp = start.stopping, start.stopping.repetition, start.stopping.eos_ramp
    return Rules(
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        min_tokens=stopping.min_tokens,
        stop_strings=tuple(stopping.stop_strings),
        stop_token_ids=tuple(stopping.stop_token_ids),
        stop_patterns=tuple(stopping.stop_patterns),
        include_stop=stopping.include_stop,
        ignore_eos=stopping.ignore_eos,
        land_within=stopping.land_within,
        repetition=Repetition(max_period=loop.max_period, repeats=loop.repeats)
        if stopping.HasField("repetition")
        else None,
        eos_bias=stopping.eos_bias,
        eos_ramp=(
            EosRamp(target_tokens=ramp.target_tokens, bias=ramp.bias, start_tokens=ramp.start_tokens)
            if stopping.HasField("eos_ramp")
            else None
        ),
        reasoning=_read_reasoning(start, served),
        format=_read_format(start.format) if start.HasField("format") else None,
        resumable=start.resumable,
    )


def _read_reasoning(start: pb.Start, served: LoadedModel) -> Reasoning | None:
    given, markers = start.reasoning, served.template and served.template.markers
    if not (markers or start.HasField("reasoning")):
        return None
    in_tokenizer = (pair for pair in KNOWN_MARKERS if None not in map(served.tokenizer.token_to_id, pair))
    known_open, known_close = markers or next(in_tokenizer, ("", ""))
    if not ((given.open or known_open) and (given.close or known_close)):
        raise InvalidRequest("reasoning: this model has no known markers: set reasoning.open and reasoning.close")
    return Reasoning(
        open=given.open or known_open,
        close=given.close or known_close,
        max_tokens=given.max_tokens if given.HasField("max_tokens") else None,
        answer_reserve=given.answer_reserve,
    )


def _read_format(format: pb.Format) -> Format:
    kind = format.WhichOneof("kind")
    if kind is None:
        raise InvalidRequest("format is empty: set one of json_schema, regex and grammar")
    return Format(
        cast(Literal["json_schema", "regex", "grammar"], kind), getattr(format, kind), no_landing=format.no_landing
    )

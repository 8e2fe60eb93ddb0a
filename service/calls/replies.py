"""Builds the proto's reply messages from the server's own types."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

import stopline
from engine.interface import Score
from service.calls.counting import Counted
from service.calls.resume import write_resume_token
from service.calls.validation import MAX_MESSAGE_BYTES, MAX_TOP_LOGPROBS, Request
from service.model.loaded import LoadedModel
from service.model.sampling import drop_unused_options, write_sampling
from service.threads import stop_if_abandoned
from stopline.v1 import generation_pb2 as pb
from stopping import Finish, Steer, ToolCall
from stopping.checks import MAX_STOP_LENGTH, MAX_STOP_STRINGS
from stopping.regex.limits import MAX_PATTERNS
from stopping.tools.definitions import MAX_TOOLS

_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 256, 1 << 15
_DELIMITED = 2


def add_logprobs(
    into: RepeatedCompositeFieldContainer[pb.TokenLogprob], tokens: Iterable[int], scores: Iterable[Score]
) -> None:
    for token, score in zip(tokens, scores, strict=True):
        add = into.add(token_id=token, logprob=score.logprob).top.add
        for other, logprob in score.top:
            add(token_id=other, logprob=logprob)


def write_prompt_logprobs(prompt: Sequence[int], rows: Sequence[bytes]) -> list[bytes]:
    """Pieces of a serialized `Delta`.

    One message would take six times the memory, and hold the GIL while it is built.
    """
    pieces = []
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        stop_if_abandoned()
        delta, end = pb.Delta(), at + _ROWS_AT_ONCE
        add_logprobs(delta.prompt_logprobs, prompt[at + 1 : end + 1], map(Score.unpack, rows[at:end]))
        pieces.append(delta.SerializeToString())
    return pieces


def write_field(number: int, pieces: Sequence[bytes]) -> bytes:
    """Serialize a message field (numbered below 16) whose value is the concatenation of `pieces`."""
    head, size = bytearray([number << 3 | _DELIMITED]), sum(map(len, pieces))
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join((head, bytes([size]), *pieces))


def write_steer(steer: Steer) -> pb.Steer:
    return pb.Steer(**asdict(steer))


def write_tool_call(call: ToolCall) -> pb.ToolCall:
    return pb.ToolCall(**asdict(call))


def write_finish(finish: Finish, request: Request, cached: int, fingerprint: str) -> pb.Finish:
    token = write_resume_token(request.carried + request.own, finish.snapshot, fingerprint) if finish.snapshot else b""
    return pb.Finish(
        reason=f"FINISH_REASON_{finish.reason.name}",
        truncated=finish.reason.truncated,
        landed=finish.landed,
        matched_text=finish.matched_text,
        matched_token_id=finish.matched_token_id,
        usage=pb.Usage(
            prompt_tokens=len(request.tokens),
            completion_tokens=finish.completion_tokens,
            reasoning_tokens=finish.reasoning_tokens,
            cached_prompt_tokens=cached,
            overruled_tokens=finish.overruled_tokens,
        ),
        resume_token=token,
        held_text=finish.held_text,
        reasoning_cut=finish.reasoning_cut,
        reasoning_open=finish.reasoning_open,
        cut_pointer=finish.cut_pointer,
        cut_call=pb.CutCall(**asdict(finish.cut_call)) if finish.cut_call else None,
        tool_calls=len(finish.tool_calls),
    )


def write_tokens(loaded: LoadedModel, counted: Counted) -> bytes:
    reply = pb.TokenizeResponse(context_tokens=loaded.model.context, warnings=map(str, counted.warnings))
    # Protobuf holds the GIL for as long as one list takes, and a million tokens would stall every stream.
    for at in range(0, len(counted.tokens), _TOKENS_AT_ONCE):
        reply.token_ids.extend(counted.tokens[at : at + _TOKENS_AT_ONCE])
    return reply.SerializeToString()


def describe(loaded: LoadedModel) -> pb.DescribeResponse:
    model, markers = loaded.model, loaded.template and loaded.template.markers
    default_sampling = write_sampling(loaded.default_sampling)
    default_sampling.ClearField("seed")
    drop_unused_options(default_sampling)
    return pb.DescribeResponse(
        model=loaded.name,
        fingerprint=loaded.fingerprint,
        server_version=stopline.__version__,
        backend=loaded.engine.backend,
        device=loaded.engine.device,
        vocabulary_size=len(model.vocabulary),
        has_chat_template=loaded.template is not None,
        end_tokens=[
            pb.EndToken(token_id=token, text=model.vocabulary.pieces[token].decode(errors="replace"), sources=sources)
            for token, sources in sorted(loaded.end_token_sources.items())
        ],
        default_sampling=default_sampling,
        reasoning=pb.Reasoning(open=markers[0], close=markers[1]) if markers else None,
        limits=pb.Limits(
            context_tokens=model.context,
            max_tokens=model.cap,
            kv_cache_tokens=loaded.engine.cache_tokens,
            max_message_bytes=MAX_MESSAGE_BYTES,
            max_stop_strings=MAX_STOP_STRINGS,
            max_stop_string_length=MAX_STOP_LENGTH,
            max_stop_patterns=MAX_PATTERNS,
            max_top_logprobs=MAX_TOP_LOGPROBS,
            max_tools=MAX_TOOLS,
        ),
        tool_syntax=model.tool_syntax,
        tool_note=loaded.tool_note,
    )

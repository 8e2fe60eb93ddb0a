"""Tokenizes a prompt without generating. The prompt may be longer than the context, so it has its own size limit."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from service.calls.inputs import input_field, read_input
from service.calls.resume import read_resume_token
from service.calls.tools import read_tools
from service.calls.validation import refuse_unknown_fields
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping.checks import check_tokens
from stopping.errors import invalid

# About half a million tokens of prose. A model with a longer context gets this many bytes for each of its tokens.
MAX_COUNTED_BYTES, BYTES_A_TOKEN = 2 << 20, 8


class Counted(NamedTuple):
    tokens: list[int]
    # `Phrase`s, so that HTTP can rename the fields in them: see `stopping.errors`.
    warnings: tuple[str, ...]


def count_tokens(start: pb.Start, loaded: LoadedModel) -> Counted:
    """The tokens that `Started.prompt_tokens` would count. Raises `InvalidRequest`."""
    _check_size(input_field(start, start.HasField("resume_token")), loaded, "bytes", start.ByteSize())
    resume = None
    if start.HasField("resume_token"):
        start, resume = read_resume_token(start, loaded.fingerprint)
    refuse_unknown_fields(start, "start")
    field = input_field(start, resumed=bool(resume))
    tools = read_tools(start.tools, loaded) if start.HasField("tools") else None
    read = read_input(start, loaded, tools, partial(_check_size, field, loaded, "characters"))
    tokens = [*read.tokens, *resume.tokens] if resume else read.tokens
    check_tokens(field, tokens, loaded.model)
    return Counted(tokens, read.warnings)


def _check_size(field: str, loaded: LoadedModel, unit: str, size: int) -> None:
    if size > (most := max(MAX_COUNTED_BYTES, BYTES_A_TOKEN * loaded.model.context)):
        raise invalid(field, f" comes to {size} {unit} but the limit for counting is {most}: count it in parts")

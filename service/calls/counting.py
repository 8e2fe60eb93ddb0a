"""A prompt's tokens without a generation. It may be past the context, so the size and the threads have limits here."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import trio

from service.calls.inputs import input_field, read_input
from service.calls.resume import read_resume_token
from service.calls.tools import read_tools
from service.calls.validation import refuse_unknown_fields
from service.errors import CallError, Status
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest
from stopping.checks import check_tokens
from stopping.errors import invalid

# About half a million tokens of prose. A model with a longer context gets this many bytes for each of its tokens.
MAX_COUNTED_BYTES, BYTES_A_TOKEN = 2 << 20, 8
# A tokenizer needs over a hundred times its text in memory. So large inputs go one at a time, and hold up no others.
LARGE_BYTES = 256 << 10
SMALL_THREADS, MOST_SMALL_WAITING = 2, 1024
LARGE_THREADS, MOST_LARGE_WAITING = 1, 32


class Counted(NamedTuple):
    tokens: list[int]
    # They know their fields: see `stopping.errors`.
    warnings: tuple[str, ...]


class Counter:
    def __init__(self) -> None:
        self._small = trio.CapacityLimiter(SMALL_THREADS), MOST_SMALL_WAITING
        self._large = trio.CapacityLimiter(LARGE_THREADS), MOST_LARGE_WAITING

    async def count(self, start: pb.Start, loaded: LoadedModel) -> Counted:
        """Raises `CallError`. If this is cancelled, its thread runs on, and keeps its place until it is done."""
        size = start.ByteSize()
        threads, most_waiting = self._large if size > LARGE_BYTES else self._small
        try:
            _check_size(input_field(start, start.HasField("resume_token")), loaded, "bytes", size)
            if (waiting := threads.statistics().tasks_waiting) >= most_waiting:
                cause = f"the server is full: {waiting} prompts are waiting to be counted: retry in 1.0 s"
                raise CallError(Status.RESOURCE_EXHAUSTED, cause, 1)
            return await trio.to_thread.run_sync(count_tokens, start, loaded, abandon_on_cancel=True, limiter=threads)
        except InvalidRequest as error:
            raise CallError.from_invalid(error) from None


def count_tokens(start: pb.Start, loaded: LoadedModel) -> Counted:
    """The tokens that `Started.prompt_tokens` would count. Raises `InvalidRequest`."""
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

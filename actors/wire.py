"""Encodes `actors.messages` for the socket. A frame is one msgpack array, and each message is `[kind, *fields]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, get_args

import msgpack
import trio

from actors.messages import Admit, Grant, Message, Ready
from engine.interface import Capabilities, Constraint, Sampled, Sampling, Score, Scoring, Standing

MAX_FRAME_BYTES = 1 << 30
READ_BYTES = 1 << 16

_KINDS: tuple[type[Message], ...] = get_args(Message)
_TAGS = {kind: tag for tag, kind in enumerate(_KINDS)}


class BadFrame(Exception):
    """The bytes that arrived are not a frame of known messages."""


def _admit(
    request: int, tokens: Any, prompt_length: int, sampling: Any, scoring: Any, salt: bytes, standing: Any
) -> Admit:
    return Admit(request, tokens, prompt_length, Sampling(*sampling), Scoring(*scoring), salt, Standing(*standing))


def _grant(request: int, position: int, forced: Any, draft: Any, constraints: Any) -> Grant:
    rebuilt = tuple([item if isinstance(item, int) else Constraint(*item) for item in constraints])
    return Grant(request, position, forced, draft, rebuilt)


def _sampled(request: int, tokens: Any, overruled: Any, scores: Any, prompt_scores: Any, cached: int) -> Sampled:
    if scores:
        scores = tuple(map(Score._make, scores))
    return Sampled(request, tokens, overruled, scores, prompt_scores, cached)


def _ready(*values: Any) -> Ready:
    ready = Ready(*values)
    return replace(ready, capabilities=Capabilities(*ready.capabilities))


_NESTED: dict[type[Message], Callable[..., Message]] = {Admit: _admit, Grant: _grant, Sampled: _sampled, Ready: _ready}
_BUILDERS = {tag: _NESTED.get(kind, kind) for kind, tag in _TAGS.items()}


def _fields(message: Message) -> Sequence[Any]:
    return message if isinstance(message, Sampled) else [getattr(message, name) for name in message.__match_args__]


def encode(frame: Sequence[Message]) -> bytes:
    packed: bytes = msgpack.packb([(_TAGS[type(message)], *_fields(message)) for message in frame])
    return packed


class Decoder:
    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=MAX_FRAME_BYTES, max_array_len=1 << 24)

    def feed(self, data: bytes | bytearray) -> list[Message]:
        """The messages of every frame that `data` completes."""
        try:
            self._unpacker.feed(data)
            return [_BUILDERS[row[0]](*row[1:]) for frame in self._unpacker for row in frame]
        except (msgpack.UnpackException, ValueError, TypeError, LookupError) as error:
            raise BadFrame(type(error).__name__) from error


class Wire(trio.abc.Channel[Sequence[Any]]):
    """A channel of frames over a stream. `receive` can be cancelled without loss, and may join several frames."""

    def __init__(self, stream: trio.abc.Stream) -> None:
        self._stream, self._decoder = stream, Decoder()

    async def send(self, value: Sequence[Message]) -> None:
        await self._stream.send_all(encode(value))

    async def receive(self) -> Sequence[Message]:
        while data := await self._stream.receive_some(READ_BYTES):
            if messages := self._decoder.feed(data):
                return messages
        raise trio.EndOfChannel

    async def aclose(self) -> None:
        await self._stream.aclose()

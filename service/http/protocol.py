"""What an HTTP protocol provides: its routes, and its way of writing replies and errors.

A protocol only translates. The router does authentication, limits and all I/O, and the validator checks each `Start`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from service.calls.group import PromptScores
from service.calls.validation import Request
from service.errors import CallError
from service.http.fields import Fields
from service.http.long_json import encode_in_pieces
from service.model.loaded import LoadedModel
from stopline.v1 import generation_pb2 as pb

Json = dict[str, Any]
JSON = "application/json"
# A comment, which readers of server-sent events skip.
KEEP_ALIVE = b": keep-alive\n\n"


def encode(value: Json) -> bytes:
    return b"".join(encode_in_pieces(value))


def event(value: Json, name: str = "") -> bytes:
    """A server-sent event."""
    heading = f"event: {name}\n" if name else ""
    return b"".join((f"{heading}data: ".encode(), *encode_in_pieces(value), b"\n\n"))


@dataclass(frozen=True, slots=True)
class AcceptedChoice:
    """One `Start` of a request, once it has been accepted."""

    request: Request
    started: pb.Started
    # `started.warnings`, with fields named as the caller wrote them.
    warnings: Sequence[str]
    # If requested, these are filled in before the first token. The choices of one prompt share them.
    prompt_scores: PromptScores = field(default_factory=PromptScores)


class ReplyWriter(Protocol):
    """Writes one request's reply: either `whole`, or `chunk` repeatedly and then `last_chunks`. May run in a thread."""

    def whole(self, deltas: Sequence[pb.Delta], finishes: Sequence[pb.Finish]) -> Json:
        """The body of a reply that is not streamed. The arguments have an item for each choice."""

    def chunk(self, index: int, delta: pb.Delta, finish: pb.Finish | None) -> bytes:
        """The events, if any, for what choice `index` has gained since its last chunk. `delta` may be empty.

        Each choice has its first chunk as soon as the stream begins.
        """

    def last_chunks(self) -> bytes:
        """The events that follow the last choice's `Finish`. A stream that fails has none of them."""

    def keep_alive(self) -> bytes:
        """The event for a stream that has been silent for some seconds, as it is while a tool call is held."""

    def error_event(self, error: CallError) -> bytes:
        """The last event of a stream that has failed."""


class HttpRequest(Protocol):
    """A generation request, as a protocol has parsed it."""

    @property
    def starts(self) -> Sequence[pb.Start]:
        """One for each choice, differing only in their input. The choices of one prompt are the same object."""

    @property
    def stream(self) -> bool: ...

    @property
    def labels(self) -> Collection[str]:
        """The allowed answers, if the format is a list of choices such as `guided_choice`."""

    def name_of(self, choice: int, path: str) -> str:
        """The caller's name for a field of one of the `starts`, for errors and warnings."""

    def writer(self, choices: Sequence[AcceptedChoice], loaded: LoadedModel) -> ReplyWriter: ...


@dataclass(frozen=True, slots=True)
class GenerateRoute:
    """A POST that generates. `read` is given the body and the model, may run in a thread, and raises `Refusal`."""

    path: str
    read: Callable[[Fields, LoadedModel], HttpRequest]
    # Whether the rules of `--strict-http` hold without that flag.
    strict: bool = False
    # Where the protocol's SDKs look for a request's id, if not in `x-request-id`, which is sent in any case.
    id_header: str = "x-request-id"
    method = "POST"


@dataclass(frozen=True, slots=True)
class TokenizeRequest:
    """A request for a prompt's tokens, as a protocol has read it."""

    start: pb.Start
    # The caller's name for a field of `start`.
    name_of: Callable[[str], str]
    # Builds the reply from the tokens and the warnings, whose fields are already renamed for the caller.
    reply: Callable[[Sequence[int], Sequence[str]], Json]


@dataclass(frozen=True, slots=True)
class TokenizeRoute:
    """A POST that needs a prompt's tokens, however many, and generates none. `read` is as in `GenerateRoute`."""

    path: str
    read: Callable[[Fields, LoadedModel], TokenizeRequest]
    method = "POST"


@dataclass(frozen=True, slots=True)
class AnswerRoute:
    """A POST that the protocol answers by itself. `answer` may run in a thread, and raises `Refusal`."""

    path: str
    answer: Callable[[Fields, LoadedModel], Json]
    method = "POST"


@dataclass(frozen=True, slots=True)
class LookupRoute:
    """A GET of `path`, or of `path/NAME`. `describe` is given the name or an empty string, and raises `Refusal`."""

    path: str
    describe: Callable[[str, LoadedModel], Json]
    method = "GET"


Route = GenerateRoute | TokenizeRoute | AnswerRoute | LookupRoute


class HttpProtocol(Protocol):
    """One protocol. It is constructed once, from the server's `Settings`."""

    @property
    def routes(self) -> Sequence[Route]: ...

    def error_body(self, error: CallError) -> Json:
        """The reply to a request that has failed. The error's fields already have the caller's names."""

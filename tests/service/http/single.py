"""A protocol whose requests have one answer, driven as the router drives it, with no server."""

import json

import pytest

from service.errors import CallError
from service.http.errors import Refusal, renamed
from service.http.fields import Fields
from service.http.protocol import AcceptedChoice
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest
from tests.scripted import chain
from tests.service.loading import begin, load

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
USAGE = {"prompt_tokens": 20, "cached_prompt_tokens": 16, "completion_tokens": 7, "reasoning_tokens": 2}
ONE_SYSTEM_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "<{{ m.role }}>{{ m.content }}<eot>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)


def call(name="wx", at=0, arguments='{"city": "Oslo"}'):
    return pb.ToolCall(id=f"id{name}", name=name, arguments=arguments, text_offset=at)


def finish(reason="EOS", **fields):
    truncated = reason in ("MAX_TOKENS", "CONTEXT", "TIME", "REPETITION", "SHUTDOWN")
    return pb.Finish(reason=f"FINISH_REASON_{reason}", truncated=truncated, usage=USAGE, **fields)


def with_template(folder, template):
    chain.build(folder, template=template)
    return load(folder)


def turns(start):
    """Each message as its role and content, and whatever else it has."""
    return [
        (
            message.role,
            message.content,
            *filter(None, (message.reasoning, message.tool_call_id)),
            *((made.id, made.name, made.arguments) for made in message.tool_calls),
        )
        for message in start.chat.messages
    ]


def events(data):
    found = []
    for part in data.decode("ascii").split("\n\n")[:-1]:
        heading, line = part.split("\n")
        found.append(json.loads(line.removeprefix("data: ")))
        assert heading == f"event: {found[-1]['type']}"
    return found


class Caller:
    def __init__(self, protocol, loaded, **body):
        self.protocol, self._loaded, self._body = protocol(Settings(model="model")), loaded, body

    def read(self, route=0, **body):
        return self.protocol.routes[route].read(Fields(self._body | body), self._loaded)

    def start(self, **body):
        return self.read(**body).starts[0]

    def warnings(self, **body):
        return self.read(**body).translation.warnings

    def error(self, **body):
        """Whether the translation or the validator finds it."""
        try:
            request = self.read(**body)
        except Refusal as refusal:
            return refusal
        with pytest.raises(InvalidRequest) as caught:
            begin(self._loaded, request.starts[0])
        return renamed(CallError.from_invalid(caught.value), lambda path: request.name_of(0, path))

    def writer(self, **body):
        request = self.read(**body)
        start = pb.Start(prompt="x", sampling=request.starts[0].sampling)
        choice = AcceptedChoice(begin(self._loaded, start)[0], pb.Started(request_id="r", prompt_tokens=20), [])
        return request.writer([choice], self._loaded)

    def whole(self, delta, ending, **body):
        return json.loads(json.dumps(self.writer(**body).whole([delta], [ending]), allow_nan=False))

    def stream(self, delta, ending, **body):
        """The events of the same output, when it comes a character or a call at a time."""
        deltas = [pb.Delta(), *(pb.Delta(reasoning_text=character) for character in delta.reasoning_text)]
        for at in range(len(delta.text) + 1):
            deltas += [pb.Delta(tool_calls=[made]) for made in delta.tool_calls if made.text_offset == at]
            deltas.append(pb.Delta(text=delta.text[at : at + 1]))
        writer = self.writer(**body)
        chunks = [writer.chunk(0, part, None) for part in deltas]
        return events(b"".join(chunks) + writer.chunk(0, pb.Delta(), ending) + writer.last_chunks())

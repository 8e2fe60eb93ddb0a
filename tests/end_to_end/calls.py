"""Calls as a user of the generated stubs makes them."""

import contextlib
import json
import queue

import grpc

from stopline.v1 import generation_pb2 as pb
from tests.running import PATIENCE

# Prompts for the chain model. Its answer to any chat is COUNT.
ENDLESS, THINKS, WRITES_JSON, SPLITS_A_CHARACTER, ESCAPES, BREAKS = "@?JUEN"
CHAT = {"messages": [{"role": "user", "content": "Count"}]}
COUNT = "One, two, three, four, five, six."
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["name", "tags"],
    "additionalProperties": False,
}
AS_PERSON = {"json_schema": json.dumps(PERSON)}


class Stream:
    """An open `Generate` call, and all that has been read from it."""

    def __init__(self, server, timeout=PATIENCE, **start):
        self.events = []
        self._requests = queue.SimpleQueue()
        if start:
            self.send(start=start)
        self.call = server.stub.Generate(iter(self._requests.get, None), timeout=timeout)
        self.call.add_done_callback(lambda _, requests=self._requests: requests.put(None))

    def send(self, **message):
        self._requests.put(pb.GenerateRequest(**message))
        return self

    def read(self, tokens=0):
        """Up to `Started`, and then until this many tokens have come."""
        while not self.events or len(self.tokens) < tokens:
            self.events.append(next(self.call))
        return self

    def end(self):
        self._requests.put(None)
        with contextlib.suppress(grpc.RpcError):
            for event in self.call:
                self.events.append(event)
        self.status, self.details = self.call.code().name, self.call.details()
        kinds = [event.WhichOneof("kind") for event in self.events]
        if self.status in ("OK", "OUT_OF_RANGE"):
            assert kinds == ["started", *["delta"] * (len(kinds) - 2), "finish"]
            assert self.finish.usage.completion_tokens == len(self.tokens)
        else:
            assert "finish" not in kinds
        return self

    def joined(self, field):
        return [item for event in self.events for item in getattr(event.delta, field)]

    @property
    def started(self):
        return self.events[0].started

    @property
    def finish(self):
        assert self.status in ("OK", "OUT_OF_RANGE"), (self.status, self.details)
        return self.events[-1].finish

    @property
    def reason(self):
        return pb.FinishReason.Name(self.finish.reason).removeprefix("FINISH_REASON_")

    @property
    def text(self):
        return "".join(self.joined("text"))

    @property
    def reasoning(self):
        return "".join(self.joined("reasoning_text"))

    @property
    def tokens(self):
        return self.joined("token_ids")


def generate(server, **start):
    return Stream(server, **start).end()


def complete(server, timeout=PATIENCE, **start):
    return server.stub.Complete(pb.CompleteRequest(start=start), timeout=timeout)


def describe(server):
    return server.stub.Describe(pb.DescribeRequest(), timeout=PATIENCE)


def refusal(server, **start):
    """The details of the INVALID_ARGUMENT that must come before anything else."""
    reply = generate(server, **start)
    assert (reply.status, reply.events) == ("INVALID_ARGUMENT", []), reply.details
    return reply.details

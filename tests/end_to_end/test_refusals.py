"""An invalid request gets INVALID_ARGUMENT before any work, and the message names the field."""

import math

import grpc
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import AS_PERSON, CHAT, COUNT, ENDLESS, Stream, complete, generate, refusal
from tests.running import PATIENCE

INPUTS = [
    ({"resumable": True}, "no input"),
    ({"prompt": ""}, "prompt has 0 tokens"),
    ({"prompt": "a" * 131_072}, "prompt has 131072 tokens and the model's context is 131072"),
    ({"prompt": "a" * 5_000_000}, "prompt has at least"),
    ({"tokens": {"ids": []}}, "tokens.ids has 0"),
    ({"tokens": {"ids": [9, 9999]}}, "tokens.ids[1]"),
    ({"chat": {}}, "chat.messages"),
    ({"chat": {"messages": [{"role": "robot", "content": "hi"}]}}, "chat.messages[0].role"),
    ({"chat": {"messages": [{"role": "終" * 50_000}]}}, "chat.messages[0].role"),
    ({"chat": CHAT | {"enable_thinking": True}}, "chat.enable_thinking"),
    ({"resume_token": b""}, "resume_token"),
]
FIELDS = [
    ("sampling.temperature", -1),
    ("sampling.temperature", math.nan),
    ("sampling.temperature", math.inf),
    ("sampling.top_p", -0.1),
    ("sampling.top_p", 1.5),
    ("sampling.min_p", 2),
    ("sampling.repetition_penalty", 0),
    ("sampling.presence_penalty", math.nan),
    ("sampling.frequency_penalty", math.inf),
    ("sampling.logit_bias", {9999: 1}),
    ("sampling.logit_bias", {9: math.nan}),
    ("sampling.logit_bias", dict.fromkeys(range(2000), 1)),
    ("stopping.stop_strings", ["a", ""]),
    ("stopping.stop_strings", ["a" * 5000]),
    ("stopping.stop_strings", ["a"] * 10_001),
    ("stopping.stop_token_ids", [9999]),
    ("stopping.stop_patterns", ["(a"]),
    ("stopping.stop_patterns", ["a*"]),
    ("stopping.stop_patterns", ["^a"]),
    ("stopping.stop_patterns", ["a"] * 33),
    ("stopping.eos_bias", math.nan),
    ("stopping.eos_ramp", {"target_tokens": 5}),
    ("stopping.eos_ramp", {"target_tokens": 5, "start_tokens": 5, "bias": 1}),
    ("stopping.repetition", {"max_period": 0, "repeats": 3}),
    ("stopping.repetition", {"max_period": 3, "repeats": 1}),
    ("reasoning.open", " "),
    ("reasoning.close", "x" * 300),
    ("format.json_schema", "{"),
    ("format.json_schema", '{"$ref": "other.json"}'),
    ("format.regex", "(a"),
    ("format.grammar", "start: missing"),
    ("logprobs.top", 21),
]
CLASHES = [
    ({"stopping": {"min_tokens": 5, "max_tokens": 2}}, "stopping.min_tokens is 5 but stopping.max_tokens is 2"),
    ({"format": {}}, "format is empty"),
    ({"format": AS_PERSON, "stopping": {"stop_strings": ["x"]}}, "stopping.stop_strings"),
    ({"format": AS_PERSON, "stopping": {"stop_patterns": ["x"]}}, "stopping.stop_patterns"),
    ({"format": AS_PERSON, "stopping": {"land_within": 3}}, "stopping.land_within"),
    ({"format": AS_PERSON, "stopping": {"max_tokens": 1}}, "max_tokens"),
    ({"format": {"json_schema": '{"type": "array", "unevaluatedItems": false}'}}, "unevaluatedItems"),
    ({"cache_salt": "s" * 300}, "cache_salt"),
]


@pytest.mark.parametrize(("start", "named"), INPUTS, ids=[named for _, named in INPUTS])
def test_a_bad_input_is_named(talker, start, named):
    assert named in refusal(talker, **start)


@pytest.mark.parametrize(("field", "value"), FIELDS, ids=[field for field, _ in FIELDS])
def test_a_bad_field_is_named(talker, field, value):
    part, name = field.split(".")
    assert field in refusal(talker, chat=CHAT, **{part: {name: value}})


@pytest.mark.parametrize(("start", "named"), CLASHES, ids=[named for _, named in CLASHES])
def test_rules_that_cannot_be_obeyed_are_named(talker, start, named):
    assert named in refusal(talker, chat=CHAT, **start)


@pytest.mark.parametrize("first", [None, {"cancel": {}}, {"steer": {"wrap_up": True}}])
def test_a_stream_must_open_with_start(talker, first):
    reply = (Stream(talker).send(**first) if first else Stream(talker)).end()
    assert (reply.status, reply.details) == ("INVALID_ARGUMENT", "the first message must be start")


def test_a_newer_clients_field_is_refused_not_ignored(talker):
    newer = pb.Stopping.FromString(b"\xf8\x07\x01")
    assert "does not know" in refusal(talker, chat=CHAT, stopping=newer)


def test_bytes_that_are_no_message_are_refused(talker):
    with pytest.raises(grpc.RpcError, match="not a valid CompleteRequest"):
        talker.channel.unary_unary("/stopline.v1.GenerationService/Complete")(b"\xff\xff", timeout=PATIENCE)


def test_a_refusal_disturbs_nobody_else(talker):
    bystander = Stream(talker, prompt=ENDLESS).read(1)
    with pytest.raises(grpc.RpcError, match=r"sampling\.top_p") as caught:
        complete(talker, chat=CHAT, sampling={"top_p": 2})
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert generate(talker, chat=CHAT).text == COUNT
    assert bystander.send(cancel={}).end().reason == "CANCELLED"

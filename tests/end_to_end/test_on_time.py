"""`land_on_time` through a real server. The chain model never ends these answers, so time always does."""

import contextlib
import json

import grpc
import jsonschema
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import AS_PERSON, CHAT, COUNT, ENDLESS, PERSON, WRITES_JSON, Stream, complete, generate
from tests.end_to_end.web import COMPLETIONS, ask
from tests.running import eventually

ON_TIME = {"max_time_ms": 150, "land_on_time": True}
DOCUMENT = {"prompt": WRITES_JSON, "format": AS_PERSON}


def landed(server, **start):
    """On a busy machine the time can pass before there is a sentence to land on."""

    def attempt():
        reply = generate(server, **start)
        return reply.finish.landed and reply

    return eventually(attempt, "a landing")


@pytest.mark.parametrize("limit", [0, 150])
def test_a_document_is_valid_whenever_its_time_ends(talker, limit):
    reply = generate(talker, **DOCUMENT, stopping=ON_TIME | {"max_time_ms": limit})
    jsonschema.validate(json.loads(reply.text), PERSON)
    assert (reply.reason, reply.finish.truncated, reply.finish.landed) == ("TIME", True, True)
    assert reply.finish.HasField("cut_pointer")
    assert not reply.started.warnings


def test_a_deadline_is_a_time_to_land_by(talker):
    def attempt():
        with contextlib.suppress(grpc.RpcError):
            return complete(talker, timeout=0.3, **DOCUMENT, stopping={"land_on_time": True})

    reply = eventually(attempt, "a Finish")
    jsonschema.validate(json.loads(reply.output.text), PERSON)
    assert (reply.finish.reason, reply.finish.landed) == (pb.FINISH_REASON_TIME, True)


def test_prose_ends_on_a_sentence(talker):
    reply = landed(talker, prompt=ENDLESS, stopping=ON_TIME)
    assert (reply.reason, reply.text[-3:]) == ("TIME", "ck.")


def test_over_http_a_landing_is_a_cut(talker):
    [choice] = ask(talker, COMPLETIONS, DOCUMENT | ON_TIME | {"max_tokens": 10**6}).json["choices"]
    jsonschema.validate(json.loads(choice["text"]), PERSON)
    assert choice["finish_reason"] == "length"


def test_with_no_time_limit_there_is_a_warning_and_the_whole_answer(talker):
    reply = Stream(talker, timeout=None, chat=CHAT, stopping={"land_on_time": True}).end()
    assert (reply.text, reply.reason) == (COUNT, "EOS")
    assert [warning.startswith("stopping.land_on_time has no time") for warning in reply.started.warnings] == [True]


@pytest.mark.parametrize("start", [DOCUMENT, {"prompt": ENDLESS}], ids=["document", "prose"])
def test_a_replay_that_lacks_only_the_finish_gets_the_same_one(talker, start):
    first = landed(talker, **start, stopping=ON_TIME)
    replay = {"fingerprint": first.started.fingerprint, "token_ids": first.tokens, "text_length": len(first.text)}
    replay["interventions"] = first.joined("interventions")
    stopping = ON_TIME | {"max_time_ms": 10**6}
    again = complete(talker, **start, stopping=stopping, sampling={"seed": first.started.seed}, replay=replay)
    assert again.output == pb.Delta()
    for finish in (first.finish, again.finish):
        finish.ClearField("usage")
    assert again.finish == first.finish


def test_the_option_is_each_calls_own_and_no_resume_token_carries_it(talker):
    token = generate(talker, prompt=ENDLESS, stopping=ON_TIME | {"max_tokens": 2}, resumable=True).finish.resume_token
    assert b"out_of_time" not in token
    assert not generate(talker, resume_token=token, stopping={"max_time_ms": 50}).finish.landed
    assert landed(talker, resume_token=token, stopping=ON_TIME).reason == "TIME"

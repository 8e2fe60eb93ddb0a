"""Ends that the conformance cases leave out: time, steering, formats, biases, and the rules in combination."""

import contextlib
import json
import re

import grpc
import jsonschema
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import (
    AS_PERSON,
    CHAT,
    COUNT,
    ENDLESS,
    PERSON,
    SPLITS_A_CHARACTER,
    THINKS,
    WRITES_JSON,
    Stream,
    complete,
    generate,
)
from tests.running import eventually, serving
from tests.scripted import chain

ENDS = {
    "EOS": {"chat": CHAT},
    "STOP_STRING": {"chat": CHAT, "stopping": {"stop_strings": ["four"]}},
    "STOP_TOKEN": {"prompt": THINKS, "stopping": {"stop_token_ids": [5]}},
    "STOP_PATTERN": {"chat": CHAT, "stopping": {"stop_patterns": ["f[a-z]+e"]}},
    "FORMAT_COMPLETE": {"chat": CHAT, "format": {"regex": "One, two"}},
    "MAX_TOKENS": {"prompt": ENDLESS, "stopping": {"max_tokens": 30}},
    "REPETITION": {"prompt": ENDLESS, "stopping": {"repetition": {"max_period": 4, "repeats": 5}}},
}


@pytest.mark.parametrize("reason", ENDS)
def test_a_stop_wastes_no_token_frees_its_blocks_and_is_counted(talker, reason):
    def counts():
        talker.wait_until_idle()
        finished = talker.metric("stopline_finished_total", reason=reason.lower())
        return talker.metric("stopline_wasted_tokens_total"), finished

    wasted, finished = counts()
    assert generate(talker, **ENDS[reason]).reason == reason
    assert counts() == (wasted, finished + 1)


def test_a_finish_comes_ahead_of_a_streams_deadline(talker):
    def attempt():
        reply = Stream(talker, timeout=1, prompt=ENDLESS).end()
        return reply.status == "OK" and reply.tokens and reply

    # A busy machine can miss the margin, so it gets further tries.
    reply = eventually(attempt, "a Finish")
    assert (reply.reason, reply.finish.truncated, reply.text[:4]) == ("TIME", True, "Tick")


def test_a_finish_comes_ahead_of_a_unary_deadline(talker):
    def attempt():
        with contextlib.suppress(grpc.RpcError):
            reply = complete(talker, timeout=1, prompt=ENDLESS)
            return reply.output.token_ids and reply

    reply = eventually(attempt, "a Finish")
    assert (reply.finish.reason, reply.output.text[:4]) == (pb.FINISH_REASON_TIME, "Tick")


@pytest.mark.parametrize("limit", [0, 100])
def test_a_time_limit_keeps_the_text_and_resumes(talker, limit):
    first = generate(talker, prompt=ENDLESS, stopping={"max_time_ms": limit}, resumable=True)
    assert (first.reason, first.finish.truncated) == ("TIME", True)
    second = generate(talker, resume_token=first.finish.resume_token, stopping={"max_tokens": 5})
    whole = generate(talker, prompt=ENDLESS, stopping={"max_tokens": len(first.tokens) + 5})
    assert first.text + second.text == whole.text


def test_wrap_up_ends_on_a_sentence_and_is_no_failure(talker):
    reply = Stream(talker, prompt=ENDLESS, stopping={"fail_on_truncation": True}).read(1)
    reply.send(steer={"wrap_up": True}).end()
    assert (reply.status, reply.reason, reply.finish.landed) == ("OK", "CANCELLED", True)
    assert reply.text.endswith("ck.")


def test_wrap_up_closes_a_format(talker):
    reply = Stream(talker, prompt=WRITES_JSON, format=AS_PERSON).read(5).send(steer={"wrap_up": True}).end()
    assert (reply.reason, reply.finish.landed) == ("CANCELLED", True)
    jsonschema.validate(json.loads(reply.text), PERSON)


def test_a_budget_already_spent_ends_the_generation_now(talker):
    reply = Stream(talker, prompt=ENDLESS).read(3).send(steer={"max_tokens": 1}).end()
    assert reply.reason == "MAX_TOKENS"


def test_a_steered_stop_is_obeyed(talker):
    reply = Stream(talker, prompt=ENDLESS).read(3).send(steer={"add_stop_strings": ["tuck"]}).end()
    assert (reply.reason, reply.finish.matched_text) == ("STOP_STRING", "tuck")
    assert reply.text.endswith("Tack ")


@pytest.mark.parametrize(
    ("start", "message", "named"),
    [
        ({}, {"steer": {}}, "steer is empty"),
        ({}, {"steer": {"add_stop_strings": [""]}}, "steer.add_stop_strings[0]"),
        ({}, {"steer": {"add_stop_strings": ["x" * 5000]}}, "steer.add_stop_strings[0]"),
        ({"format": {"regex": "[A-Za-z .]+!"}}, {"steer": {"add_stop_strings": ["x"]}}, "steer.add_stop_strings"),
        ({}, {"start": {"prompt": "again"}}, "steer or cancel"),
        ({}, {}, "steer or cancel"),
    ],
)
def test_an_invalid_steer_ends_the_call_and_frees_it(talker, start, message, named):
    reply = Stream(talker, prompt=ENDLESS, **start).read(1).send(**message).end()
    assert reply.status == "INVALID_ARGUMENT"
    assert named in reply.details
    talker.wait_until_idle()


@pytest.mark.parametrize(
    ("start", "warning"),
    [
        ({"stopping": {"stop_strings": ["."]}}, "ordinary prose"),
        ({"stopping": {"stop_patterns": [r"\s"]}}, "ordinary prose"),
        ({"stopping": {"max_tokens": 10**6}}, "stopping.max_tokens is 1000000"),
        ({"stopping": {"land_within": 3}, "resumable": True}, "switches off stopping.land_within"),
        ({"format": {"grammar": 'start: "One"'}}, "no closing plan"),
    ],
)
def test_a_doubtful_request_is_obeyed_with_a_warning(talker, start, warning):
    reply = generate(talker, chat=CHAT, **start)
    assert reply.status == "OK"
    assert [warning in line for line in reply.started.warnings] == [True]


def test_the_token_limit_is_the_budget_or_the_room(talker):
    started = generate(talker, chat=CHAT, stopping={"max_tokens": 50, "stop_strings": ["###"]}).started
    assert (started.token_limit, started.warnings) == (50, [])
    started = generate(talker, chat=CHAT).started
    assert started.token_limit == chain.CONTEXT - started.prompt_tokens


def test_held_text_stays_back_only_with_a_resume_token(talker):
    start = {"prompt": SPLITS_A_CHARACTER, "stopping": {"max_tokens": 5, "stop_strings": ["<end>"]}}
    plain, kept = generate(talker, **start), generate(talker, **start, resumable=True)
    assert (plain.text, plain.finish.held_text, plain.finish.resume_token) == ("café <end", "", b"")
    assert (kept.text, kept.finish.held_text) == ("café ", "<end")
    assert not generate(talker, chat=CHAT, resumable=True).finish.resume_token


def test_a_landed_document_says_where_it_was_cut(talker):
    reply = generate(talker, prompt=WRITES_JSON, format=AS_PERSON, stopping={"max_tokens": 20})
    assert (reply.reason, reply.finish.landed, reply.finish.truncated) == ("MAX_TOKENS", True, True)
    assert json.loads(reply.text)["tags"][:3] == ["x", "y", "z"]
    assert reply.finish.cut_pointer.startswith("/tags")


def test_no_landing_leaves_the_document_open(talker):
    reply = generate(talker, prompt=WRITES_JSON, format=AS_PERSON | {"no_landing": True}, stopping={"max_tokens": 4})
    assert (reply.text, reply.finish.landed) == ('{"name":"Ada","tags":["x"', False)
    assert not reply.finish.HasField("cut_pointer")


def test_a_regex_lands(talker):
    reply = generate(talker, prompt=ENDLESS, format={"regex": "[A-Za-z .]+!"}, stopping={"max_tokens": 6})
    assert (reply.reason, reply.finish.landed) == ("MAX_TOKENS", True)
    assert re.fullmatch("Tick tock[A-Za-z .]+!", reply.text)


@pytest.mark.parametrize("grammar", ['start: "One" /, [a-z]+,/', 'root ::= "One, " [a-z]+ "," '])
def test_a_grammar_holds_the_output(talker, grammar):
    reply = generate(talker, chat=CHAT, format={"grammar": grammar}, stopping={"max_tokens": 9})
    assert re.fullmatch("One, two[a-z]*,", reply.text)
    assert reply.reason == "FORMAT_COMPLETE"


def test_overruled_tokens_are_counted(talker):
    assert generate(talker, chat=CHAT, format={"regex": "One, two"}).finish.usage.overruled_tokens == 0
    reply = generate(talker, chat=CHAT, format={"regex": "One[0-9]{3}"})
    assert (reply.reason, reply.finish.usage.overruled_tokens) == ("FORMAT_COMPLETE", 3)


def test_a_format_applies_to_the_answer_and_keeps_its_room(talker):
    start = {"prompt": THINKS, "reasoning": {}, "format": {"regex": "Seven!"}}
    roomy, tight = generate(talker, **start), generate(talker, **start, stopping={"max_tokens": 6})
    assert (roomy.reasoning, roomy.text, roomy.finish.reasoning_cut) == ("Let me see Q:", "Seven!", False)
    assert (tight.text, tight.finish.reasoning_cut) == ("Seven!", True)


def test_a_ramp_ends_an_endless_answer_between_its_start_and_its_target(talker):
    ramp = {"start_tokens": 20, "target_tokens": 30, "bias": 40}
    reply = generate(talker, prompt=ENDLESS, stopping={"eos_ramp": ramp})
    assert reply.reason == "EOS"
    assert 21 < len(reply.tokens) <= 30


def test_the_eos_trace_is_the_models_own_whatever_the_bias(talker):
    reply = generate(talker, chat=CHAT, trace_eos=True, stopping={"eos_bias": -100, "max_tokens": 7})
    assert reply.text == COUNT + "~"
    assert reply.joined("eos_probabilities") == pytest.approx([0] * 6 + [1], abs=1e-3)
    assert not generate(talker, chat=CHAT).joined("eos_probabilities")


@pytest.fixture(scope="module")
def strict(chain_folder):
    with serving(chain_folder, "--threads", 1, "--fail-on-truncation", "--max-tokens", 8) as server:
        yield server


def test_the_server_can_make_truncation_an_error_by_default(strict):
    reply = generate(strict, prompt=ENDLESS)
    assert (reply.status, reply.reason, len(reply.tokens)) == ("OUT_OF_RANGE", "MAX_TOKENS", 8)
    with pytest.raises(grpc.RpcError, match="MAX_TOKENS after 8 tokens") as caught:
        complete(strict, prompt=ENDLESS)
    assert caught.value.code() == grpc.StatusCode.OUT_OF_RANGE
    assert generate(strict, chat=CHAT).status == "OK"
    assert generate(strict, prompt=ENDLESS, stopping={"fail_on_truncation": False}).status == "OK"


def test_a_budget_above_the_servers_cap_is_cut_to_it(strict):
    reply = generate(strict, prompt=ENDLESS, stopping={"max_tokens": 100})
    assert reply.started.token_limit == len(reply.tokens) == 8
    assert "cap is 8" in reply.started.warnings[0]

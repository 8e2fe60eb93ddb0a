"""Under --strict-http, a client that never reads finish_reason cannot take a cut format or a shutdown as whole."""

import json
import signal

import grpc
import openai
import pytest

from tests.end_to_end.calls import ENDLESS, PERSON, THINKS, WRITES_JSON, complete, generate
from tests.end_to_end.web import COMPLETIONS, ask, begin, read, sdk
from tests.running import eventually, serving

CUT_JSON = {"prompt": WRITES_JSON, "guided_json": PERSON, "max_tokens": 12}
# The close marker never comes, so the model's end token falls inside the trace.
NO_ANSWER = {"prompt": THINKS, "reasoning": {"open": "<think>", "close": "never"}}


@pytest.fixture(scope="module")
def strict(chain_folder):
    with serving(chain_folder, "--threads", 1, "--strict-http") as server:
        yield server


def choice(server, body):
    return ask(server, COMPLETIONS, body).json["choices"][0]


def test_json_lands_only_on_request_and_grpc_is_as_it_was(strict, talker):
    cut, landed = (choice(strict, CUT_JSON | {"land": land}) for land in (None, True))
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut["text"])
    assert json.loads(landed["text"])["name"] == "Ada"
    assert (cut["finish_reason"], landed["finish_reason"]) == ("length", "length")
    assert [choice(talker, CUT_JSON | {"land": land})["text"] for land in (False, None)] == [
        cut["text"],
        landed["text"],
    ]
    format = {"json_schema": json.dumps(PERSON)}
    assert complete(strict, prompt=WRITES_JSON, format=format, stopping={"max_tokens": 12}).finish.landed


def test_a_stream_of_cut_json_ends_in_an_error_unless_its_caller_expects_a_cut(strict, chain_folder):
    *_, ending, last = ask(strict, COMPLETIONS, CUT_JSON | {"stream": True}).events
    assert (ending["choices"][0]["finish_reason"], last["error"]["code"]) == ("length", "out_of_range")
    assert last["error"]["choices"][0]["text"] == choice(strict, CUT_JSON)["text"]
    with sdk(strict) as client, pytest.raises(openai.APIError, match="truncated by MAX_TOKENS"):
        list(client.completions.create(model=str(chain_folder), prompt="", stream=True, extra_body=CUT_JSON))
    whole_or_prose = ({"guided_json": {"const": "Ada"}, "max_tokens": 99}, {"guided_json": None})
    for more in ({"land": True}, {"resumable": True}, {"fail_on_truncation": False}, *whole_or_prose):
        assert ask(strict, COMPLETIONS, CUT_JSON | {"stream": True} | more).events[-1] == "[DONE]"


@pytest.mark.parametrize(
    ("format", "text"), [({"guided_json": {"enum": [1, 13]}}, "1"), ({"guided_choice": ["n", "no"]}, "n")]
)
def test_a_cut_number_or_choice_that_is_still_valid_is_an_error(strict, chain_ids, format, text):
    body = {"prompt": ENDLESS, "max_tokens": 1, "logit_bias": {chain_ids[text.encode()]: 100}} | format
    reply = ask(strict, COMPLETIONS, body)
    assert (reply.status, reply.json["error"]["choices"][0]["text"]) == (422, text)


def test_a_trace_with_no_answer_is_length_and_fails_for_one_who_asks(strict, talker):
    assert [choice(server, NO_ANSWER)["finish_reason"] for server in (strict, talker)] == ["length", "stop"]
    reply = ask(talker, COMPLETIONS, NO_ANSWER | {"fail_on_truncation": True})
    assert (reply.status, "no answer" in reply.json["error"]["message"]) == (422, True)
    fails = {"stopping": {"fail_on_truncation": True}}
    stream = generate(talker, **NO_ANSWER, **fails)
    assert (stream.status, stream.finish.reasoning_open) == ("OUT_OF_RANGE", True)
    with pytest.raises(grpc.RpcError, match="no answer"):
        complete(talker, **NO_ANSWER, **fails)
    assert generate(talker, prompt=THINKS, reasoning={}, **fails).status == "OK"


def test_a_shutdown_is_an_error_from_which_every_choice_can_go_on(chain_folder, strict):
    rules = {"guided_regex": "[^#]*#", "stop": "ck"}
    bodies = [
        {"prompt": ENDLESS, "fail_on_truncation": True} | rules,
        {"prompt": [THINKS, ENDLESS, ENDLESS], "stop": "tock. Tack tuck. Tick tock. Never"},
    ]
    with serving(chain_folder, "--threads", 1, "--strict-http") as server:
        opened = [begin(server, COMPLETIONS, body | {"stream": flag}) for body in bodies for flag in (False, True)]
        eventually(
            lambda: server.metric("stopline_finished_total") == 2 < server.metric("stopline_requests_running") == 6
        )
        begun = server.metric("stopline_completion_tokens_total")
        eventually(lambda: server.metric("stopline_completion_tokens_total") > begun + 100)
        server.process.send_signal(signal.SIGINT)
        replies = [read(connection.getresponse()) for connection in opened]
    errors = []
    for joined, streamed in zip(replies[::2], replies[1::2], strict=True):
        assert (joined.status, joined.headers["retry-after"], joined.headers["connection"]) == (503, "1", "close")
        *chunks, last = streamed.events
        parts = [chunk["choices"][0] for chunk in chunks]
        assert "length" not in {part["finish_reason"] for part in parts}
        for held in last["error"]["choices"]:
            assert held["text"] == "".join(part["text"] for part in parts if part["index"] == held["index"])
        errors += [joined.json["error"], last["error"]]
    assert [[held["finish_reason"] for held in error["choices"]] for error in errors[2:]] == [
        ["stop", "length", "length"]
    ] * 2
    for error, repeated in zip(errors, (rules, {}, {}, {}), strict=True):
        cut = [held for held in error["choices"] if held["finish_reason"] == "length"]
        assert (error["code"], error["resume_token"]) == ("unavailable", cut[0]["finish"]["resume_token"])
        for held in cut:
            more = {"resume_token": held["finish"]["resume_token"], "max_tokens": 8, "stream": True} | repeated
            events = ask(strict, COMPLETIONS, more).events[:-1]
            text = held["text"] + "".join(event["choices"][0]["text"] for event in events)
            assert len(text) > len(held["text"])
            assert ("Tick tock. Tack tuck. " * len(text)).startswith(text)


def test_a_resume_goes_on_landing_as_it_began_and_says_so(strict):
    token = choice(strict, CUT_JSON | {"resumable": True})["finish"]["resume_token"]
    rest = choice(strict, {"resume_token": token, "max_tokens": 6, "land": True})
    assert (rest["finish"]["landed"], "resume_token carries" in rest["started"]["warnings"][0]) == (False, True)
    token = choice(strict, CUT_JSON | {"resumable": True, "land": True})["finish"]["resume_token"]
    assert choice(strict, {"resume_token": token, "max_tokens": 6, "guided_json": PERSON})["finish"]["landed"]

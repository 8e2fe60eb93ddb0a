"""From OpenAI's JSON to `Start`s, and from a `Start`'s errors back to the caller's names."""

import base64
from dataclasses import replace
from functools import partial

import pytest

from service.errors import CallError, Status
from service.http.errors import Refusal, error_status, renamed
from service.http.fields import Fields
from service.http.openai import OpenAI
from service.http.openai.requests import read_request
from service.http.protocol import AcceptedChoice
from service.http.translating.rules import PATHS
from service.settings import Settings
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest
from stopping.errors import rename_fields
from tests.end_to_end.calls import CHAT
from tests.scripted import chain
from tests.service.loading import CONTEXT, begin, load


def read(loaded, strict=False, **body):
    return read_request(Fields(body), loaded, "messages" in body, ["model"], 128, strict)


def warnings_of(loaded, **body):
    """As the caller gets them, but for the validator's and the generation's."""
    request = read(loaded, **body)
    writer = request.writer([AcceptedChoice(begin(loaded, request.starts[0])[0], pb.Started(), [])], loaded)
    return writer.whole([pb.Delta()], [pb.Finish()])["choices"][0]["started"]["warnings"]


def error_of(loaded, **body):
    """As the caller gets it, for the request's last choice."""
    request = read(loaded, **body)
    with pytest.raises(InvalidRequest) as caught:
        begin(loaded, request.starts[-1])
    error = renamed(CallError.from_invalid(caught.value), partial(request.name_of, len(request.starts) - 1))
    return OpenAI(Settings()).error_body(error)["error"]


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"temperature": 0, "min_p": 0.5, "top_k": -1}, {"sampling": {"temperature": 0, "min_p": 0.5, "top_k": 0}}),
        ({"seed": -1, "logit_bias": {"7": -2}}, {"sampling": {"seed": 2**64 - 1, "logit_bias": {7: -2}}}),
        ({"max_completion_tokens": 0, "stop": "ab"}, {"stopping": {"max_tokens": 0, "stop_strings": ["ab"]}}),
        ({"include_stop_str_in_output": True}, {"stopping": {"include_stop": True}}),
        ({"eos_ramp": {"target_tokens": 2, "bias": 1}}, {"stopping": {"eos_ramp": {"target_tokens": 2, "bias": 1}}}),
        ({"reasoning": {}, "resumable": True}, {"reasoning": {}, "resumable": True}),
        ({"response_format": {"type": "json_object"}}, {"format": {"json_schema": '{"type": "object"}'}}),
        (
            {"response_format": with_schema({"const": "é"}), "format": {"no_landing": True}},
            {"format": {"json_schema": '{"const": "é"}', "no_landing": True}},
        ),
        ({"thinking_token_budget": 0}, {"reasoning": {"max_tokens": 0}}),
        ({"thinking_token_budget": 2, "reasoning": {"open": "["}}, {"reasoning": {"open": "[", "max_tokens": 2}}),
        ({"thinking_token_budget": -1}, {}),
        ({"logprobs": 0, "echo": True}, {"logprobs": {"prompt": True}}),
        ({"stop": None, "user": "u", "tools": [], "response_format": {"type": "text"}}, {}),
    ],
)
def test_each_field_goes_to_its_place_in_a_start(loaded, body, start):
    assert read(loaded, prompt="a", **body).starts == (pb.Start(prompt="a", **start),)


@pytest.mark.parametrize("key", PATHS)
def test_every_option_of_the_protos_is_read_and_its_type_is_checked(loaded, key):
    with pytest.raises(Refusal, match="must be") as caught:
        read(loaded, prompt="a", **{key: [[]]})
    assert caught.value.field.startswith(key)


def test_each_prompt_gets_n_choices_that_share_one_start(loaded):
    first, second, third, fourth = read(loaded, prompt=["a", [1, 2]], n=2, seed=5).starts
    assert (first is second, third is fourth) == (True, True)
    assert (first, third) == (
        pb.Start(prompt="a", sampling={"seed": 5}),
        pb.Start(tokens={"ids": [1, 2]}, sampling={"seed": 5}),
    )


def test_a_chat_has_its_parts_joined_and_a_resume_has_no_input(loaded):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    [start] = read(
        loaded, messages=[{"role": "user", "content": parts}], chat_template_kwargs={"enable_thinking": False}
    ).starts
    assert start == pb.Start(chat={"messages": [{"role": "user", "content": "a\nb"}], "enable_thinking": False})
    assert read(loaded, messages=[], resume_token=base64.b64encode(b"\xff").decode()).starts == (
        pb.Start(resume_token=b"\xff"),
    )


@pytest.mark.parametrize("key", ["stop_strings", "include_stop", "sampling", "replay"])
def test_the_protos_own_name_for_a_field_that_openai_names_is_refused(loaded, key):
    with pytest.raises(Refusal) as caught:
        read(loaded, prompt="a", **{key: True})
    assert (caught.value.field, caught.value.code, error_status(caught.value)) == (key, "unsupported_parameter", 400)


@pytest.mark.parametrize(
    ("body", "param", "opening"),
    [
        ({"min_tokens": 2, "max_completion_tokens": 1}, "min_tokens", "min_tokens is 2 but max_completion_tokens is 1"),
        ({"min_tokens": 2, "max_tokens": 1}, "min_tokens", "min_tokens is 2 but max_tokens is 1"),
        ({"stop": ["a", ""]}, "stop[1]", "stop[1] is empty"),
        ({"eos_ramp": {"target_tokens": 2}}, "eos_ramp.bias", "eos_ramp.bias is 0"),
        ({"prompt": ["a", [1, 9999]], "n": 2}, "prompt[1][1]", "prompt[1][1] is 9999"),
        ({"cache_salt": "s" * 300}, "cache_salt", "the length of cache_salt is 300"),
        (
            {"response_format": with_schema({"const": "long"}), "max_tokens": 1},
            "response_format",
            "response_format needs",
        ),
        ({"format": {"json_schema": "{"}}, "format.json_schema", "format.json_schema: "),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role", "messages[0].role is 'robot'"),
    ],
)
def test_an_error_has_the_callers_names_for_its_fields(loaded, body, param, opening):
    error = error_of(loaded, **body if "messages" in body else {"prompt": "a"} | body)
    assert (error["param"], error["code"], error["message"][: len(opening)]) == (param, "invalid_argument", opening)
    assert "stopping." not in error["message"]


def test_text_that_looks_like_a_field_or_a_cause_stays_text(tmp_path):
    chain.build(tmp_path, template="{{ raise_exception(messages[0].content) }}")
    text = "sampling.top_p and the model's context is 9: shorten chat.messages"
    error = error_of(load(tmp_path), messages=[{"role": "user", "content": text}])
    assert (error["param"], error["code"], error["message"][-len(text) :]) == ("messages", "invalid_argument", text)


def test_a_long_prompt_and_a_model_with_no_template_are_named(loaded, tmp_path):
    error = error_of(loaded, prompt=["a", "a" * CONTEXT])
    assert (error["param"], error["code"]) == ("prompt[1]", "context_length_exceeded")
    chain.build(tmp_path, template=None)
    assert error_of(load(tmp_path), **CHAT)["param"] == "messages"


def test_a_warning_has_the_callers_names_too(loaded):
    request = read(loaded, prompt="a", max_completion_tokens=999, land_within=2, resumable=True)
    warnings = [
        rename_fields(line, partial(request.name_of, 0))
        for line in begin(loaded, request.starts[0])[1].phrased_warnings
    ]
    assert [line.partition(" but")[0] for line in warnings] == [
        "max_completion_tokens is 999",
        "resumable switches off land_within",
    ]


@pytest.mark.parametrize(
    ("status", "kind", "number"),
    [(Status.RESOURCE_EXHAUSTED, "rate_limit_error", 429), (Status.OUT_OF_RANGE, "invalid_request_error", 422)],
)
def test_an_error_with_no_field_has_its_status_as_its_code(status, kind, number):
    error = CallError(status, "why")
    body = {"error": {"message": "why", "type": kind, "param": None, "code": status.name.lower()}}
    assert error_status(error) == number
    assert OpenAI(Settings()).error_body(error) == body


def test_a_thinking_budget_for_a_model_that_does_not_think_gets_a_warning(loaded):
    [warning] = warnings_of(replace(loaded, markers=None), prompt="a", thinking_token_budget=5)
    assert warning.startswith("thinking_token_budget does nothing")


def test_a_resume_may_repeat_a_thinking_budget_that_did_nothing(loaded):
    request = read(replace(loaded, markers=None), resume_token="AA==", thinking_token_budget=5)
    assert request.starts == (pb.Start(resume_token=b"\0"),)
    assert "resume_token carries" in request.translation.warnings[0]


def test_a_summary_of_the_trace_gets_a_warning_and_turns_nothing_on(loaded):
    request = read(loaded, prompt="a", reasoning={"summary": "auto"})
    assert request.starts == (pb.Start(prompt="a"),)
    assert request.translation.warnings == ["reasoning.summary does nothing, since the reply has the whole trace"]

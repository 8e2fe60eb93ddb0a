"""From a `Start` to a `Request`, or to an error that knows its field."""

import math
from dataclasses import fields

import pytest

from engine.interface import Sampling, Scoring
from service.calls.replies import write_steer
from service.calls.validation import read_request, read_steer
from stopline.v1 import generation_pb2 as pb
from stopping import EosRamp, Format, InvalidRequest, Reasoning, Repetition, Rules, Steer
from tests.end_to_end.calls import CHAT
from tests.end_to_end.test_refusals import FIELDS
from tests.scripted import chain
from tests.service.loading import CONTEXT, begin, load


def refusal(loaded, **start):
    with pytest.raises(InvalidRequest) as caught:
        begin(loaded, **start)
    return caught.value


def test_every_rule_reaches_the_library(loaded):
    stopping = {"max_tokens": 9, "min_tokens": 2, "land_within": 3, "eos_bias": 0.5, "include_stop": True}
    stopping |= {"ignore_eos": True, "stop_strings": ("a", "b"), "stop_token_ids": (7,), "stop_patterns": ("x+y",)}
    loop, ramp = {"max_period": 2, "repeats": 3}, {"start_tokens": 1, "target_tokens": 4, "bias": 2}
    reasoning = {"open": "(", "close": ")", "max_tokens": 5, "answer_reserve": 1}
    given = stopping | {"repetition": loop, "eos_ramp": ramp, "max_time_ms": 1500, "fail_on_truncation": True}
    request, _ = begin(loaded, prompt="a", stopping=given, reasoning=reasoning, resumable=True)
    assert request.rules == Rules(
        **stopping,
        repetition=Repetition(**loop),
        eos_ramp=EosRamp(**ramp),
        reasoning=Reasoning(**reasoning),
        resumable=True,
    )
    assert (request.max_time, request.fail_on_truncation) == (1.5, True)
    request, _ = begin(loaded, prompt="a", format={"regex": "a", "no_landing": True})
    assert request.rules == Rules(format=Format("regex", "a", no_landing=True))


def test_the_proto_and_the_code_list_the_same_options():
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == set(Sampling._fields)
    in_the_proto = {*pb.Stopping.DESCRIPTOR.fields_by_name, "reasoning", "format", "resumable", "tools"}
    assert in_the_proto == {field.name for field in fields(Rules)} | {"fail_on_truncation", "max_time_ms"}


def test_a_budget_of_zero_is_not_an_unset_one(loaded):
    unset, _ = begin(loaded, prompt="a", reasoning={})
    zero, _ = begin(loaded, prompt="a", reasoning={"max_tokens": 0}, stopping={"max_tokens": 0, "max_time_ms": 0})
    assert (unset.rules, unset.max_time) == (Rules(reasoning=Reasoning(open="<think>", close="</think>")), None)
    assert (zero.rules.max_tokens, zero.rules.reasoning.max_tokens, zero.max_time) == (0, 0, 0)


def test_unset_options_take_the_models_and_the_operators_defaults(tmp_path):
    chain.build(tmp_path, do_sample=True, temperature=0.5, top_k=-1, min_p=0.25, repetition_penalty=2)
    loaded = load(tmp_path, fail_on_truncation=True)
    request, _ = begin(loaded, prompt="a", sampling={"min_p": 0, "seed": 3, "logit_bias": {9: 1, 8: -1}})
    assert request.sampling == Sampling(temperature=0.5, repetition_penalty=2, logit_bias=((8, -1), (9, 1)), seed=3)
    assert request.fail_on_truncation
    assert not begin(loaded, prompt="a", stopping={"fail_on_truncation": False})[0].fail_on_truncation


def test_only_the_scores_that_were_asked_for_are_computed(loaded):
    assert begin(loaded, prompt="a")[0].scoring == Scoring()
    assert begin(loaded, prompt="a", logprobs={"top": 2, "prompt": True})[0].scoring == Scoring(True, True, 2)
    assert begin(loaded, prompt="a", trace_eos=True)[0].scoring == Scoring(True, watched=tuple(loaded.model.end_tokens))


def test_a_steer_is_written_back_as_it_was_read():
    for given in ({"max_tokens": 0}, {"add_stop_strings": ("a",), "wrap_up": True}):
        assert read_steer(pb.Steer(**given)) == Steer(**given)
        assert write_steer(Steer(**given)) == pb.Steer(**given)


@pytest.mark.parametrize(("path", "value"), FIELDS, ids=[path for path, _ in FIELDS])
def test_an_error_carries_the_field_at_fault(loaded, path, value):
    part, name = path.split(".")
    error = refusal(loaded, chat=CHAT, **{part: {name: value}})
    assert (error.field[: len(path)], error.code) == (path, "invalid_argument")
    assert error.field in str(error)


@pytest.mark.parametrize(
    ("start", "field", "code"),
    [
        ({"prompt": "a" * CONTEXT}, "prompt", "context_length_exceeded"),
        ({"prompt": "a" * 100_000}, "prompt", "context_length_exceeded"),
        ({"tokens": {"ids": [9] * CONTEXT}}, "tokens.ids", "context_length_exceeded"),
        (
            {"chat": {"messages": [{"role": "user", "content": "a" * CONTEXT}]}},
            "chat.messages",
            "context_length_exceeded",
        ),
        ({"prompt": ""}, "prompt", "invalid_argument"),
        ({"tokens": {"ids": [9, 9999]}}, "tokens.ids[1]", "invalid_argument"),
        ({"chat": {}}, "chat.messages", "invalid_argument"),
        ({"chat": {"messages": [{"role": "robot"}]}}, "chat.messages[0].role", "invalid_argument"),
        ({"prompt": "a", "cache_salt": "s" * 300}, "cache_salt", "invalid_argument"),
        ({"prompt": "a", "sampling": {"logit_bias": {9: math.inf}}}, "sampling.logit_bias[9]", "invalid_argument"),
        ({"prompt": "a", "replay": {"fingerprint": "other"}}, "replay.fingerprint", "invalid_argument"),
        ({"resume_token": b"x"}, "resume_token", "invalid_argument"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_a_prompt_that_is_too_long_has_the_code_for_it(loaded, start, field, code):
    error = refusal(loaded, **start)
    assert (error.field, error.code) == (field, code)


def test_a_replay_of_a_prompt_that_has_changed_is_refused(loaded):
    first, _ = begin(loaded, prompt="ab", sampling={"seed": 1})
    replay = {"fingerprint": loaded.fingerprint, "prompt_digest": first.prompt_digest}
    assert begin(loaded, tokens={"ids": first.prompt}, sampling={"seed": 1}, replay=replay)[0].replay
    assert refusal(loaded, prompt="ba", sampling={"seed": 1}, replay=replay).field == "replay.prompt_digest"
    # Older clients send no digest.
    assert begin(loaded, prompt="ba", sampling={"seed": 1}, replay={"fingerprint": loaded.fingerprint})[0].replay


@pytest.mark.parametrize("field", ["stop_strings", "stop_patterns"])
def test_a_stop_that_protobuf_took_apart_gets_a_warning(loaded, field):
    [warning] = begin(loaded, prompt="a", stopping={field: "END"})[0].warnings
    assert f"stopping.{field}" in warning
    assert "'END'" in warning
    for stop in ("\n\n", "###", ", ", "/>", "\n#", '"\n', "->"):
        assert begin(loaded, prompt="a", stopping={field: stop})[0].warnings, stop
    for stops in (["END"], ["a"], ["!", ",", "\n"], ["。", "？"], ["a", "bc"]):
        assert not begin(loaded, prompt="a", stopping={field: stops})[0].warnings


def test_a_format_that_is_too_long_is_refused_before_it_goes_to_a_worker(loaded):
    with pytest.raises(InvalidRequest, match=r"^format\.regex: 262145 characters is over the limit"):
        read_request(pb.Start(prompt="a", format={"regex": "a" * 262_145}), loaded)

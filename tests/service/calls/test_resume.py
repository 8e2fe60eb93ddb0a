"""What a resume token holds, and that the first release and this one can read each other's."""

import base64
from dataclasses import asdict, dataclass

import pytest

from service.calls.replies import describe
from service.calls.resume import write_resume_token
from service.model import sampling
from stopline.v1 import generation_pb2 as pb
from stopping import InvalidRequest, Snapshot
from tests.end_to_end.test_resuming import STORED, opened, sealed
from tests.scripted import chain
from tests.service.loading import CONTEXT, begin, load


def cut(loaded, text="ab", **start):
    """The token of a generation whose budget ends after `text`."""
    start["stopping"] = start.get("stopping", {}) | {"max_tokens": len(text)}
    request, generation = begin(loaded, prompt="go", resumable=True, **start)
    snapshot = generation.advance(loaded.tokenizer.encode(text).ids).finish.snapshot
    return write_resume_token(request.carried, snapshot, loaded.fingerprint)


@pytest.fixture(scope="module")
def first_release_model(tmp_path_factory):
    chain.build(folder := tmp_path_factory.mktemp("stored"), [bytes.fromhex(script) for script in STORED["chains"]])
    return load(folder)


@pytest.mark.parametrize("stored", STORED["tokens"], ids=lambda stored: stored["name"])
def test_a_call_that_uses_nothing_new_gets_the_first_releases_token_byte_for_byte(first_release_model, stored):
    token = base64.b64decode(stored["token"])
    request, generation = begin(first_release_model, resume_token=token, stopping={"max_tokens": 0}, resumable=True)
    snapshot = generation.advance(()).finish.snapshot
    assert write_resume_token(request.carried, snapshot, first_release_model.fingerprint) == token


def test_a_new_field_of_the_state_is_written_only_when_it_is_in_use(loaded):
    @dataclass(frozen=True, kw_only=True)
    class Later(Snapshot):
        calls_sent: int = 0

    request, _ = begin(loaded, resume_token=(token := cut(loaded)))

    def written(**new):
        return write_resume_token(request.carried, Later(**asdict(request.resume), **new), loaded.fingerprint)

    assert written() == token
    assert opened(written(calls_sent=1))["state"]["calls_sent"] == 1


def test_a_new_sampling_option_is_written_only_when_it_is_in_use(tmp_path, monkeypatch):
    # As if the first release had ended at the seed, so that min_p is new. This model switches it on by default.
    monkeypatch.setattr(sampling, "_LAST_OF_FIRST_RELEASE", pb.Sampling.SEED_FIELD_NUMBER)
    chain.build(tmp_path, min_p=0.5)
    loaded = load(tmp_path)
    # Batch results store what Describe gives.
    described = [field.name for field, _ in describe(loaded).default_sampling.ListFields()]
    assert described == ["temperature", "top_p", "top_k", "min_p"]
    for min_p, is_written in ((0, False), (0.25, True)):
        token = cut(loaded, sampling={"min_p": min_p})
        assert pb.Start.FromString(opened(token)["start"]).sampling.HasField("min_p") == is_written
        assert begin(loaded, resume_token=token)[0].sampling.min_p == min_p
        assert begin(loaded, resume_token=token, sampling={"min_p": min_p})[0].sampling.min_p == min_p


def test_the_rules_and_held_text_are_carried_and_the_limits_are_the_new_calls(loaded):
    rules = {"stop_strings": ["bc"], "min_tokens": 1, "max_time_ms": 5}
    token = cut(loaded, stopping=rules, sampling={"seed": 7, "temperature": 0.5}, logprobs={"prompt": True})
    request, generation = begin(loaded, resume_token=token)
    assert (request.sampling.seed, request.sampling.temperature, request.rules.min_tokens) == (7, 0.5, 1)
    assert (request.rules.max_tokens, request.max_time, request.rules.resumable) == (None, None, False)
    assert (request.logprobs, request.scoring.prompt) == (True, False)
    assert loaded.tokenizer.decode(request.tokens) == "goab"
    assert generation.advance(loaded.tokenizer.encode("d").ids).text == "bd"


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"sampling": {"seed": 8}}, "sampling.seed"),
        ({"stopping": {"stop_strings": ["other"]}}, "stopping.stop_strings"),
        ({"format": {"regex": "a"}}, "format"),
    ],
)
def test_a_changed_rule_is_refused_by_its_field(loaded, change, field):
    with pytest.raises(InvalidRequest) as caught:
        begin(loaded, resume_token=cut(loaded, sampling={"seed": 7}), **change)
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("state", "words", "code"),
    [
        ({"unknown": 1}, "damaged", "invalid_argument"),
        ({"tokens": ["a"]}, "damaged", "invalid_argument"),
        ({"tokens": [9999]}, r"output\[0\] is 9999", "invalid_argument"),
        ({"tokens": [0]}, "already ended", "invalid_argument"),
        ({"answer_sent": 99}, "does not match", "invalid_argument"),
        ({"tokens": [9] * CONTEXT}, "with the output so far", "context_length_exceeded"),
    ],
)
def test_a_state_that_cannot_have_been_is_refused(loaded, state, words, code):
    body = opened(cut(loaded))
    with pytest.raises(InvalidRequest, match=words) as caught:
        begin(loaded, resume_token=sealed(body | {"state": body["state"] | state}))
    assert caught.value.code == code

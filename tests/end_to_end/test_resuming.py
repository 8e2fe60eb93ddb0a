"""Resume tokens: on another replica, across a shutdown, from an earlier release, and damaged."""

import base64
import hashlib
import json
import random
import signal
from pathlib import Path

import msgpack
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import AS_PERSON, CHAT, ENDLESS, WRITES_JSON, Stream, describe, generate, refusal
from tests.running import PATIENCE, serving
from tests.scripted import chain

# Written by the first release. It must never be written again: it stands for the tokens that users have stored.
STORED = json.loads((Path(__file__).parents[1] / "released/resume_tokens_v1.json").read_text())


def token_of(server, budget=3, **start):
    start["stopping"] = start.get("stopping", {}) | {"max_tokens": budget}
    return generate(server, **start, resumable=True).finish.resume_token


def sealed(body):
    data = msgpack.packb(body)
    return msgpack.packb({"version": 1, "body": data, "checksum": hashlib.sha256(data).digest()[:8]})


def opened(token):
    return msgpack.unpackb(msgpack.unpackb(token)["body"])


@pytest.fixture(scope="module")
def replica(tiny_llama):
    with serving(tiny_llama, "--threads", 1, "--step-tokens", 7, "--speculation", "off") as server:
        yield server


@pytest.mark.parametrize(
    "start",
    [
        {"chat": CHAT, "sampling": {"temperature": 0.9, "top_p": 0.95, "frequency_penalty": 0.5, "logit_bias": {9: 1}}},
        {"chat": CHAT, "stopping": {"stop_patterns": [r"[^\n]{70}"], "min_tokens": 4}},
        {"prompt": "<think>", "reasoning": {"max_tokens": 6, "close": "[done]"}},
        {"chat": CHAT, "format": {"regex": "([a-zé終]+ ){50}", "no_landing": True}},
    ],
    ids=["sampling", "pattern", "reasoning", "format"],
)
def test_a_sampled_answer_goes_on_exactly_from_replica_to_replica(llama, replica, start):
    assert describe(llama).fingerprint == describe(replica).fingerprint
    rules = start.get("stopping", {}) | {"ignore_eos": True}
    parts = [generate(llama, **start | {"stopping": rules | {"max_tokens": 4}, "resumable": True})]
    for server in (replica, llama) * 4:
        token = parts[-1].finish.resume_token
        parts.append(generate(server, resume_token=token, stopping={"max_tokens": 4}, resumable=True))
    sampling = start.get("sampling", {}) | {"seed": parts[0].started.seed}
    whole = generate(llama, **start | {"stopping": rules | {"max_tokens": 36}, "sampling": sampling, "resumable": True})
    for field in ("token_ids", "text", "reasoning_text"):
        assert [item for part in parts for item in part.joined(field)] == whole.joined(field)
    assert parts[-1].finish.held_text == whole.finish.held_text


def test_a_steered_stop_is_carried(talker):
    stream = Stream(talker, prompt=ENDLESS, resumable=True).read(1)
    token = stream.send(steer={"add_stop_strings": ["never"]}).send(cancel={}).end().finish.resume_token
    assert opened(token)["state"]["stop_strings"] == ["never"]
    assert generate(talker, resume_token=token, stopping={"max_tokens": 1}).status == "OK"


def test_sigterm_gives_tokens_that_resume_to_the_undisturbed_answer(chain_folder, talker):
    starts = [
        {"prompt": ENDLESS, "stopping": {"stop_patterns": ["T[^#]*#"]}},
        {"prompt": ENDLESS, "stopping": {"land_within": 4}},
        {"prompt": WRITES_JSON, "format": AS_PERSON},
    ]
    with serving(chain_folder, "--threads", 1, "--drain-delay", 0, "--drain-grace", 0) as leaving:
        streams = [Stream(leaving, **start).read(5) for start in starts]
        leaving.process.send_signal(signal.SIGTERM)
        assert [stream.end().reason for stream in streams] == ["SHUTDOWN"] * 3
        assert leaving.process.wait(PATIENCE) == 0
    assert (streams[0].text, streams[0].finish.held_text[:4]) == ("", "Tick")
    for start, first in zip(starts, streams, strict=True):
        rest = generate(talker, resume_token=first.finish.resume_token, stopping={"max_tokens": 10})
        rules = start.get("stopping", {}) | {"max_tokens": len(first.tokens) + 10}
        whole = generate(talker, **start | {"stopping": rules})
        assert (first.text + rest.text, rest.finish.landed) == (whole.text, whole.finish.landed)


@pytest.fixture(scope="module")
def first_release_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    chain.build(folder, [bytes.fromhex(script) for script in STORED["chains"]])
    with serving(folder, "--threads", 1) as server:
        yield server


@pytest.mark.parametrize("stored", STORED["tokens"], ids=lambda stored: stored["name"])
def test_a_stored_version_1_token_goes_on_exactly(first_release_model, stored):
    reply = generate(first_release_model, resume_token=base64.b64decode(stored["token"]), stopping={"max_tokens": 16})
    got = {"reason": reply.reason, "token_ids": reply.tokens, "text": reply.text, "reasoning": reply.reasoning}
    assert got == stored["rest"]


def test_a_bad_token_is_refused_with_its_cause(talker, llama):
    token = token_of(talker, chat=CHAT)
    causes = {
        token[:-1]: "damaged",
        token + b"\n": "damaged",
        token.replace(b"answer_sent", b"answer_sant"): "damaged",
        base64.b64encode(token): "damaged",
        bytes(5 << 20): "the limit is 4194304",
        msgpack.packb({"version": 2}): "format version 2",
        token_of(llama, chat=CHAT, stopping={"ignore_eos": True}): "another model, or with another adapter",
    }
    for bad, cause in causes.items():
        assert cause in refusal(talker, resume_token=bad)


def test_the_first_requests_rules_may_be_repeated(talker):
    rules = {
        "sampling": {"temperature": 0.3, "seed": 4, "logit_bias": {9: 1}},
        "stopping": {"stop_strings": ["five"], "stop_token_ids": [9], "repetition": {"max_period": 2, "repeats": 9}},
        "reasoning": {"max_tokens": 0},
    }
    assert generate(talker, resume_token=token_of(talker, chat=CHAT, **rules), **rules).text == ", four, "


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"sampling": {"temperature": 0.5}}, "sampling.temperature"),
        ({"stopping": {"stop_strings": ["new"]}}, "stopping.stop_strings"),
        ({"reasoning": {"max_tokens": 0}}, "reasoning.max_tokens"),
        ({"format": {"regex": "a"}}, "format"),
    ],
)
def test_the_rules_cannot_be_changed(talker, change, named):
    assert named in refusal(talker, resume_token=token_of(talker, chat=CHAT, reasoning={}), **change)


ODD_VALUES = [None, True, -1, 0, 1, 5, 6, 300, 2**31, 2**63, 0.5, "", "x", b"", b"\xff", {}, {"a": 1}, [], [[]], [""]]
ODD_VALUES += [[-1], [0], [3], [5, 6], [6, 6], [9] * 40, [2**40], ["a", 1], [True], [230], ["x" * 5000]]


def flipped(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
    return bytes(data)


def mutated(token, rng):
    """Altered behind a valid checksum."""
    body = opened(token)
    state = body["state"]
    match rng.randrange(6):
        case 0:
            body["start"] = flipped(body["start"], rng)
        case 1:
            body[rng.choice(sorted(body))] = rng.choice(ODD_VALUES)
        case 2:
            state["tokens"][rng.randrange(len(state["tokens"]))] = rng.randrange(290)
        case 3:
            state["forced"] = [rng.randrange(290) for _ in range(rng.randint(1, 3))]
        case 4:
            del state[rng.choice(sorted(state))]
        case _:
            state[rng.choice([*sorted(state), "extra"])] = rng.choice(ODD_VALUES)
    return sealed(body)


@pytest.mark.parametrize("rounds", [120, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "start",
    [
        {"prompt": "?", "reasoning": {"max_tokens": 9}, "stopping": {"stop_strings": ["Q:!"]}, "logprobs": {"top": 1}},
        {"prompt": WRITES_JSON, "format": AS_PERSON},
    ],
    ids=["reasoning", "format"],
)
def test_a_mangled_token_is_refused_or_is_just_another_request(talker, start, rounds):
    rng, token = random.Random(rounds), token_of(talker, **start)
    for _ in range(rounds):
        if (damaged := flipped(token, rng)) != token:
            assert "resume_token" in refusal(talker, resume_token=damaged)
        forged = mutated(token, rng)
        reply = generate(talker, resume_token=forged, stopping={"max_tokens": 8, "max_time_ms": 1000 * PATIENCE})
        # A mutation may land on the token that breaks this model.
        if "not finite" not in reply.details:
            assert reply.status in ("OK", "OUT_OF_RANGE", "INVALID_ARGUMENT"), (reply.details, opened(forged))
    talker.wait_until_idle()


def test_what_a_token_carries_gets_every_check(talker):
    body = opened(token_of(talker, chat=CHAT))
    start = pb.Start.FromString(body["start"])
    start.sampling.top_p = 7
    assert "sampling.top_p" in refusal(talker, resume_token=sealed(body | {"start": start.SerializeToString()}))

"""Requests that cost much: what their choices share, what is refused, and that all they held is given back."""

import base64
import json

import grpc
import pytest

from stopline.v1 import generation_pb2 as pb
from tests.end_to_end.calls import CHAT, ENDLESS, Stream, complete, refusal
from tests.end_to_end.web import CHATS, COMPLETIONS, ask, raw
from tests.running import PATIENCE, eventually, serving

HELD = "stopline_request_memory_bytes"


@pytest.fixture(scope="module")
def tight(chain_folder):
    """Messages have 8 MB between them."""
    with serving(chain_folder, "--threads", 1, "--request-memory", 32) as server:
        yield server
        server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_is_the_request_that_its_seed_would_give_alone(llama, stream):
    prompts = [[7 + at % 5 for at in range(300)], [8, 9]]
    body = {"max_tokens": 5, "ignore_eos": True, "echo": True, "logprobs": 2, "stop": ["never"], "resumable": True}
    reply = ask(llama, COMPLETIONS, body | {"prompt": prompts, "n": 3, "seed": 5, "stream": stream})
    parts = [event["choices"][0] for event in reply.events[:-1]] if stream else reply.json["choices"]
    for index in range(6):
        own = [part for part in parts if part["index"] == index]
        [alone] = ask(llama, COMPLETIONS, body | {"prompt": prompts[index // 3], "seed": 5 + index % 3}).json["choices"]
        logprobs = {key: [item for part in own for item in part["logprobs"][key]] for key in alone["logprobs"]}
        assert (logprobs, len(logprobs["top_logprobs"])) == (alone["logprobs"], len(prompts[index // 3]) + 5)
        assert own[-1]["finish"]["resume_token"] == alone["finish"]["resume_token"]


def test_a_prompt_is_scored_once_and_its_other_choices_find_it_cached(llama):
    body = {"prompt": [11, 10, 7] * 22, "max_tokens": 1, "echo": True, "logprobs": 1, "n": 4}
    choices = ask(llama, COMPLETIONS, body).json["choices"]
    assert sorted(choice["finish"]["usage"]["cached_prompt_tokens"] for choice in choices) == [0, 64, 64, 64]


def test_choices_without_a_seed_get_one_each_and_resume_with_it(talker):
    tools = [{"type": "function", "function": {"name": "wx"}}]
    choices = ask(talker, CHATS, CHAT | {"n": 3, "max_tokens": 1, "resumable": True, "tools": tools}).json["choices"]
    seeds = [choice["started"]["seed"] for choice in choices]
    tokens = [base64.b64decode(choice["finish"]["resume_token"]) for choice in choices]
    assert (len(set(seeds)), [complete(talker, resume_token=token).started.seed for token in tokens]) == (3, seeds)


@pytest.mark.parametrize(
    ("key", "items", "start"),
    [
        ("stop", [None] * 10_001, {"stopping": {"stop_strings": [""] * 10_001}}),
        ("stop_token_ids", [None] * 4097, {"stopping": {"stop_token_ids": [2**31] * 4097}}),
        ("stop_patterns", [None] * 33, {"stopping": {"stop_patterns": ["("] * 33}}),
        (
            "logit_bias",
            {f"x{at}": 0 for at in range(1025)},
            {"sampling": {"logit_bias": dict.fromkeys(range(1025), 1)}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lists_length_is_checked_before_its_items(talker, key, items, start):
    error = ask(talker, COMPLETIONS, {"prompt": "a", key: items}).json["error"]
    assert (error["param"], f"has {len(items)} " in error["message"]) == (key, True)
    assert f"has {len(items)} " in refusal(talker, prompt="a", **start)


def test_a_body_is_held_only_until_it_is_read(tight):
    body = json.dumps({"prompt": ENDLESS, "stream": True, "user": "u" * 1_500_000}).encode()
    with raw(tight, f"Content-Length: {len(body)}", body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert 0 < tight.metric(HELD) < len(body)
    tight.wait_until_idle()


def test_bodies_on_their_way_in_are_bounded_and_leave_room_for_small_requests(tight):
    senders = []
    for held in (3e6, 4e6):
        senders.append(raw(tight, "Content-Length: 1700000", b" " * (1_500_000 if held == 3e6 else 500_000)))
        eventually(lambda held=held: tight.metric(HELD) == held)
    reply = ask(tight, COMPLETIONS, {"prompt": "a", "user": "u" * 1_500_000})
    assert (reply.status, reply.headers["retry-after"]) == (429, "1")
    with pytest.raises(grpc.RpcError) as caught:
        tight.stub.Tokenize(pb.TokenizeRequest(start={"prompt": "a" * 700_000}))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert ask(tight, CHATS, CHAT).status == 200
    for sender in senders:
        sender.close()
    tight.wait_until_idle()


def test_a_reply_that_would_not_fit_is_refused_before_the_model_works_on_it(tight):
    before = tight.metric("stopline_prompt_tokens_total")
    error = ask(tight, COMPLETIONS, {"prompt": [9] * 8000, "echo": True, "logprobs": 20}).json["error"]
    assert (error["code"], "log probabilities" in error["message"]) == ("request_too_large", True)
    assert tight.metric("stopline_prompt_tokens_total") == before


def test_output_is_counted_while_it_is_kept_and_a_stream_keeps_none(tight):
    start = {"prompt": ENDLESS, "logprobs": {"top": 20}, "stopping": {"max_tokens": 4400}}
    with pytest.raises(grpc.RpcError, match="with the reply the request needs over 14 MB"):
        complete(tight, **start)
    assert len(Stream(tight, **start).end().joined("logprobs")) == 4400


def test_a_message_with_millions_of_fields_is_refused_by_name(talker):
    start = pb.Start()
    start.chat.MergeFromString(b"\n\0" * 1_000_000)
    with pytest.raises(grpc.RpcError, match=r"chat\.messages takes the message past"):
        talker.stub.Complete(pb.CompleteRequest(start=start), timeout=PATIENCE)


def test_a_call_waits_until_the_model_has_read_its_prompt_even_if_its_first_tokens_are_forced(chain_folder):
    shut = {"open": "<think>", "close": "</think>", "already_open": True, "max_tokens": 0}
    with serving(chain_folder, "--threads", 1, "--max-running", 1) as server:
        running = Stream(server, prompt=ENDLESS).read(1)
        waiting = Stream(server, tokens={"ids": [9] * 50}, reasoning=shut).read(1)
        assert server.metric("stopline_waiting_tokens") == 50
        for stream in (running, waiting):
            stream.call.cancel()


def test_one_callers_unstarted_requests_shut_out_no_other_caller(chain_folder):
    with serving(chain_folder, "--threads", 1, "--max-requests", 1) as server:
        idle = [raw(server, "Content-Length: 9\r\nstopline-caller: a", b"{") for _ in range(2)]
        eventually(lambda: server.metric(HELD) == 4)
        statuses = [ask(server, CHATS, CHAT, headers={"stopline-caller": name}).status for name in "ab"]
        assert statuses == [429, 200]
        for connection in idle:
            connection.close()

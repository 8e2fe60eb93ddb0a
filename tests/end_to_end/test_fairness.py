"""Who is served next, and who is refused. The server has one seat, so its request log has the order of service."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from stopline.v1 import generation_pb2 as pb
from tests import random_models
from tests.end_to_end.web import COMPLETIONS, ask
from tests.running import PATIENCE, eventually, serving

MOST_CALLS = 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "requests.jsonl"
    limits = ("--max-running", 1, "--max-requests", MOST_CALLS, "--max-waiting-tokens", 1000)
    with serving(model, "--threads", 1, "--request-log", log, *limits) as server:
        server.request_log = log
        yield server


def by_grpc(server, caller, budget, priority=0, tokens=8):
    start = pb.Start(tokens={"ids": [5] * tokens}, stopping={"max_tokens": budget, "ignore_eos": True})
    start.priority, named = priority, [("stopline-caller", caller)]
    return server.stub.Complete.future(pb.CompleteRequest(start=start), timeout=PATIENCE, metadata=named)


def by_http(server, caller, budget, priority=0, tokens=8, choices=1):
    prompts = [[5 + index] * tokens for index in range(choices)]
    body = {"prompt": prompts, "max_tokens": budget, "ignore_eos": True, "priority": priority}
    threads = ThreadPoolExecutor(1)
    reply = threads.submit(ask, server, COMPLETIONS, body, headers={"stopline-caller": caller})
    threads.shutdown(wait=False)
    return reply


@contextmanager
def seat_taken(server, caller):
    endless = by_grpc(server, caller, None)
    try:
        eventually(lambda: server.metric("stopline_requests_running"))
        yield
    finally:
        endless.cancel()


def queue(server, send, *arguments, **options):
    """Send a request, and wait until the engine has it."""
    expected = server.metric("stopline_requests_waiting") + options.get("choices", 1)
    reply = send(server, *arguments, **options)
    eventually(lambda: server.metric("stopline_requests_waiting") == expected or reply.done())
    return reply


def order_of(server, *requests):
    """Queue each request, a sender and its options, behind a taken seat. Returns their indexes as they were served."""
    server.request_log.write_text("")
    with seat_taken(server, "hog"):
        # Its budget tells each apart in the log.
        replies = [queue(server, send, budget=1 + index, **fields) for index, (send, fields) in enumerate(requests)]
    for reply in replies:
        reply.result()
    server.wait_until_idle()
    return [json.loads(line)["max_tokens"] - 1 for line in server.request_log.read_text().splitlines()]


@pytest.mark.parametrize("send", [by_grpc, by_http])
def test_another_caller_goes_ahead_of_a_backlog_of_any_priority(server, send):
    backlog = [(send, {"caller": "hog", "priority": -100})] * 3
    assert order_of(server, *backlog, (send, {"caller": "other"})) == [3, 0, 1, 2]


@pytest.mark.parametrize("send", [by_grpc, by_http])
def test_a_callers_own_calls_go_by_priority(server, send):
    assert order_of(server, *((send, {"caller": "hog", "priority": p}) for p in (50, 0, -50, 0))) == [2, 1, 3, 0]


def test_many_prompts_in_one_request_neither_shut_out_nor_hold_up_the_same_callers_next(server):
    many = (by_http, {"caller": "hog", "tokens": 600, "choices": 6})
    assert order_of(server, many, (by_grpc, {"caller": "hog"})) == [0, 1, 0, 0, 0, 0, 0]


def test_waiting_tokens_refuse_only_the_caller_who_holds_them(server):
    with seat_taken(server, "hog"):
        served = [queue(server, by_grpc, "hog", 1, tokens=1000), queue(server, by_grpc, "other", 1)]
        assert by_http(server, "hog", 1).result().status == 429
    assert [call.code() for call in served] == [grpc.StatusCode.OK] * 2
    server.wait_until_idle()


def test_at_the_limit_on_calls_the_youngest_of_the_caller_with_most_makes_way(server):
    with seat_taken(server, "hog"):
        *older, youngest = (queue(server, by_grpc, "hog", 1) for _ in range(MOST_CALLS - 1))
        newcomer = by_http(server, "other", 1)
        assert youngest.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert int(dict(youngest.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
    assert (newcomer.result().status, {call.code() for call in older}) == (200, {grpc.StatusCode.OK})
    server.wait_until_idle()


def test_max_wait_refuses_a_call_behind_a_long_answer_and_never_one_on_an_idle_server(model):
    with serving(model, "--threads", 1, "--max-running", 1, "--max-wait", 0.001) as server:
        with seat_taken(server, "hog"):
            eventually(lambda: server.metric("stopline_completion_tokens_total"))
            refused, reply = by_grpc(server, "hog", 1), by_http(server, "hog", 1, choices=2).result()
            assert (refused.code(), reply.status) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 429)
            assert "the limit is 0.001 s" in refused.details()
            assert "retry-after" in reply.headers
        server.wait_until_idle()
        assert by_http(server, "hog", 1, tokens=2000, choices=2).result().status == 200

"""Overload, drain, and processes that die or hang."""

import contextlib
import queue
import signal
import urllib.error

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import stopline
from stopline import Start
from stopline.v1 import generation_pb2 as pb
from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests import random_models
from tests.running import eventually, serving

ENDLESS = Start(prompt="go", sampling={"seed": 1}, stopping={"ignore_eos": True})
SHORT = Start(prompt="go", stopping={"max_tokens": 2, "ignore_eos": True})
SERVING = health_pb2.HealthCheckResponse.SERVING


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)


def opened(stub, start):
    call = stub.Generate(iter([pb.GenerateRequest(start=start)]))
    assert next(call).HasField("started")
    return call


def error_of(action):
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value


def health(server, service="stopline.v1.GenerationService"):
    return health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest(service=service)).status


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_full_server_refuses_with_a_hint_and_stays_healthy(model):
    with serving(model, "--max-requests", 2) as server:
        calls = [opened(server.stub, ENDLESS) for _ in range(2)]
        error = error_of(lambda: server.stub.Complete(pb.CompleteRequest(start=SHORT)))
        assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "2 calls are open" in error.details()
        assert int(dict(error.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
        assert health(server) == SERVING
        assert server.metric("stopline_failed_total", status="resource_exhausted") == 1
        with stopline.Client(server.address, patience=0) as hasty, pytest.raises(stopline.Error) as caught:
            hasty.complete(SHORT)
        assert caught.value.retry_after
        calls[0].cancel()
        with stopline.Client(server.address) as patient:
            assert patient.complete(SHORT).finish.usage.completion_tokens == 2


def test_streams_that_send_nothing_are_bounded_too(model):
    with serving(model, "--max-requests", 1) as server:
        nothing = queue.SimpleQueue()
        calls = [server.stub.Generate(iter(nothing.get, None)) for _ in range(3)]
        refused = eventually(lambda: [call for call in calls if call.done()])
        assert [call.code() for call in refused] == [grpc.StatusCode.RESOURCE_EXHAUSTED]
        assert server.metric("stopline_failed_total", status="resource_exhausted") == 1
        for _ in calls:
            nothing.put(None)


def test_a_long_prompt_is_admitted_whenever_a_short_one_would_be(model):
    with serving(model, "--max-waiting-tokens", 100, "--max-running", 1) as server:
        running = opened(server.stub, ENDLESS)
        next(running)
        waiting = [
            opened(server.stub, Start(tokens={"ids": [70] * size}, stopping=SHORT.stopping)) for size in (99, 900)
        ]
        assert server.metric("stopline_waiting_tokens") == 999
        error = error_of(lambda: opened(server.stub, SHORT))
        assert (error.code(), "999 prompt tokens" in error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)
        running.cancel()
        assert [list(call)[-1].finish.usage.completion_tokens for call in waiting] == [2, 2]
        assert server.metric("stopline_waiting_tokens") == 0


def test_idle_stalled_and_chattering_streams_are_ended_by_name(model):
    with serving(model, "--idle-timeout", 0.3, "--stall-timeout", 0.3) as server:
        nothing = queue.SimpleQueue()
        error = error_of(lambda: next(server.stub.Generate(iter(nothing.get, None))))
        nothing.put(None)
        assert (error.code(), "no start came" in error.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, True)

        steers = [pb.GenerateRequest(steer={"max_tokens": 100_000})] * 1001
        error = error_of(lambda: list(server.stub.Generate(iter([pb.GenerateRequest(start=ENDLESS), *steers]))))
        assert (error.code(), "steers" in error.details()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)

        narrow = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
        with grpc.insecure_channel(server.address, narrow) as channel:
            wordy = Start(prompt="go", stopping=ENDLESS.stopping, logprobs={"top": 20})
            call = opened(GenerationServiceStub(channel), wordy)
            eventually(lambda: server.metric("stopline_failed_total", status="deadline_exceeded"))
            eventually(lambda: not server.metric("stopline_kv_cache_usage_ratio"))
            error = error_of(lambda: list(call))
            server.wait_until_idle()
        assert (error.code(), "not read" in error.details()) == (grpc.StatusCode.DEADLINE_EXCEEDED, True)

        huge = pb.CompleteRequest(start={"prompt": "x" * (17 << 20)})
        assert error_of(lambda: server.stub.Complete(huge)).code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.slow
def test_a_thousand_streams_can_be_open_at_once(model):
    with serving(model, "--max-running", 1) as server, contextlib.ExitStack() as stack:
        blocker = opened(server.stub, ENDLESS)
        next(blocker)
        calls = [server.stub.Complete.future(pb.CompleteRequest(start=SHORT)) for _ in range(1000)]
        stack.callback(blocker.cancel)
        eventually(lambda: server.metric("stopline_requests_waiting") == 1000)
        blocker.cancel()
        assert {call.result().finish.usage.completion_tokens for call in calls} == {2}
        server.wait_until_idle()


def test_a_drain_turns_unready_keeps_serving_and_then_refuses(model):
    with serving(model, "--drain-delay", 600) as server:
        server.process.terminate()
        eventually(lambda: health(server) != SERVING)
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server.get("/health")
        assert (health(server, ""), server.get("/live")) == (SERVING, "ok\n")
        assert server.stub.Complete(pb.CompleteRequest(start=SHORT)).finish.usage.completion_tokens == 2
        call = opened(server.stub, ENDLESS)
        server.process.terminate()
        assert list(call)[-1].finish.reason == pb.FINISH_REASON_SHUTDOWN
        assert server.process.wait() == 0


def test_a_drain_lets_running_calls_finish_and_then_exits(model):
    with serving(model, "--drain-delay", 0, "--drain-grace", 600) as server:
        requests = queue.SimpleQueue()
        requests.put(pb.GenerateRequest(start=ENDLESS))
        call = server.stub.Generate(iter(requests.get, None))
        next(call)
        server.process.terminate()
        eventually(lambda: server.stub.Complete.future(pb.CompleteRequest(start=SHORT)).code().name == "UNAVAILABLE")
        requests.put(pb.GenerateRequest(steer={"add_stop_strings": list("abcdefgh")}))
        assert list(call)[-1].finish.reason == pb.FINISH_REASON_STOP_STRING
        requests.put(None)
        assert server.process.wait() == 0


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "has exited"), (signal.SIGSTOP, "not answered for 3 s")]
)
def test_a_dead_or_hung_batcher_fails_every_call_and_the_server(model, number, cause):
    with serving(model, "--step-timeout", 3, "--max-running", 2) as server:
        calls, processes = [opened(server.stub, ENDLESS) for _ in range(4)], server.processes()
        server.batcher().send_signal(number)
        errors = [error_of(lambda call=call: list(call)) for call in calls]
        assert {(error.code(), cause in error.details()) for error in errors} == {(grpc.StatusCode.UNAVAILABLE, True)}
        assert server.process.wait() == 1
        assert cause in server.log
        assert "Traceback" not in server.log
        assert all(map(is_gone, processes))


def test_a_killed_front_end_leaves_no_orphan(model):
    with serving(model) as server:
        call = opened(server.stub, Start(prompt="go", stopping={"ignore_eos": True, "stop_patterns": ["z{9}"]}))
        processes = server.processes()
        assert len(processes) == 3, "the front end, the batcher and a compiler"
        server.process.kill()
        assert error_of(lambda: list(call)).code() == grpc.StatusCode.UNAVAILABLE
        assert eventually(lambda: all(map(is_gone, processes)))


@pytest.mark.slow
def test_a_call_outlives_its_connections_age(model):
    with serving(model, "--max-connection-age", 0.2) as server:
        states = []
        server.channel.subscribe(states.append)
        start = Start(prompt="go", stopping={"ignore_eos": True, "max_time_ms": 1500})
        assert list(opened(server.stub, start))[-1].finish.reason == pb.FINISH_REASON_TIME
        assert eventually(lambda: grpc.ChannelConnectivity.READY in states and states[-1].name == "IDLE")

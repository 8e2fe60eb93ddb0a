import asyncio
import contextlib
import itertools
import signal
import socket
import threading

import grpc
import pytest

import stopline
from stopline import Start
from stopline._session import Patience, Session
from stopline.v1 import generation_pb2 as pb
from tests import random_models
from tests.running import SMOL, eventually, serving
from tests.scripted import tape
from tests.workloads import essence, free_port, hard_requests, restart_under_load

REQUESTS = hard_requests(90)
ENDLESS = Start(prompt="go", sampling={"seed": 1}, stopping={"ignore_eos": True})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_models.build(tmp_path_factory.mktemp("long"), max_position_embeddings=200_000)


@pytest.fixture(scope="module")
def server(model):
    with serving(model) as running:
        yield running


@pytest.fixture
def client(server):
    with stopline.Client(server.address) as made:
        yield made


@contextlib.contextmanager
def flaky_link(port, every):
    """A way to the server on which each connection is cut after `every` bytes of replies."""
    cuts = []

    def carry(source, target, most):
        with contextlib.suppress(OSError):
            while most > 0 and (data := source.recv(min(most, 4096))):
                target.sendall(data)
                most -= len(data)
        cuts.extend([1] * (most <= 0))
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = stack.enter_context(listener.accept()[0])
                far = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                threading.Thread(target=carry, args=(near, far, 1 << 40), daemon=True).start()
                threading.Thread(target=carry, args=(far, near, every), daemon=True).start()

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", cuts


def replay_of(start, started, deltas):
    again = Start()
    again.CopyFrom(start)
    again.sampling.seed, again.replay.fingerprint = started.seed, started.fingerprint
    for delta in deltas:
        again.replay.token_ids.extend(delta.token_ids)
        again.replay.text_length += len(delta.text)
        again.replay.reasoning_length += len(delta.reasoning_text)
        again.replay.interventions.extend(delta.interventions)
    return again


def test_the_deltas_join_to_the_unary_answer(server, client):
    with client.generate(REQUESTS["held"]) as stream:
        text = "".join(delta.text for delta in stream)
    unary = server.stub.Complete(pb.CompleteRequest(start=REQUESTS["held"]))
    assert text == stream.text == unary.output.text
    assert stream.finish.reason == pb.FINISH_REASON_MAX_TOKENS
    assert client.describe().fingerprint == stream.started.fingerprint


@pytest.mark.parametrize(
    "name", [name if name in ("schema", "held") else pytest.param(name, marks=pytest.mark.slow) for name in REQUESTS]
)
def test_a_replay_from_any_delta_gives_the_rest_of_the_answer(server, client, name):
    with client.generate(REQUESTS[name]) as stream:
        deltas = list(stream)
    whole = essence(client.complete(REQUESTS[name]))
    assert stream.finish.landed == (name == "schema")
    for cut in range(len(deltas) + 1):
        start = replay_of(REQUESTS[name], stream.started, deltas[:cut])
        text, reasoning, tokens, finish = essence(server.stub.Complete(pb.CompleteRequest(start=start)))
        assert "".join(delta.text for delta in deltas[:cut]) + text == whole[0]
        assert "".join(delta.reasoning_text for delta in deltas[:cut]) + reasoning == whole[1]
        assert ([*start.replay.token_ids, *tokens], finish) == whole[2:]


@pytest.mark.parametrize(
    ("spoil", "field"),
    [
        (lambda start: setattr(start.replay, "fingerprint", "another"), "replay.fingerprint"),
        (lambda start: start.sampling.ClearField("seed"), "sampling.seed"),
        (lambda start: start.replay.token_ids.append(10**6), "replay.token_ids"),
        (lambda start: start.replay.token_ids.extend([70] * 200), "replay goes on past"),
        (lambda start: setattr(start.replay, "text_length", 10**6), "replay.text_length"),
        (lambda start: start.replay.interventions.add(position=0, refused_token_id=70), "replay.interventions"),
        (lambda start: start.replay.interventions.add(position=80, steer={"wrap_up": True}), "out of order"),
    ],
)
def test_a_replay_that_cannot_have_happened_is_refused(server, client, spoil, field):
    start = replay_of(REQUESTS["greedy"], client.complete(REQUESTS["greedy"]).started, [])
    spoil(start)
    with pytest.raises(grpc.RpcError) as caught:
        server.stub.Complete(pb.CompleteRequest(start=start))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert field in caught.value.details()


@pytest.mark.parametrize("name", REQUESTS)
def test_an_answer_is_whole_over_a_connection_that_keeps_breaking(server, client, name):
    start = hard_requests(300)[name]
    with flaky_link(server.port, 1500) as (address, cuts), stopline.Client(address) as flaky:
        assert essence(flaky.complete(start)) == essence(client.complete(start))
    assert cuts


def test_the_servers_seed_and_a_steer_survive_lost_connections(server, client):
    start = Start(prompt="go", stopping={"ignore_eos": True})
    with flaky_link(server.port, 1500) as (address, cuts), stopline.Client(address) as flaky:
        stream = flaky.generate(start)
        stream.steer(max_tokens=400)
        tokens = [token for delta in stream for token in delta.token_ids]
    start.sampling.seed, start.stopping.max_tokens = stream.started.seed, 400
    assert cuts
    assert (stream.text, tokens) == essence(client.complete(start))[::2]


def test_the_async_client_resumes_steers_and_cancels(server, client):
    async def main():
        with flaky_link(server.port, 1500) as (address, cuts):
            async with stopline.AsyncClient(address) as flaky:
                answer = await flaky.complete(hard_requests(300)["held"])
                assert cuts
        async with stopline.AsyncClient(server.address) as steady:
            assert (await steady.describe()).backend == "kernels"
            reasons = []
            for act in (lambda stream: stream.cancel(), lambda stream: stream.steer(max_tokens=1)):
                async with steady.generate(ENDLESS) as stream:
                    deltas = aiter(stream)
                    await anext(deltas)
                    act(stream)
                    async for _ in deltas:
                        pass
                reasons.append(stream.finish.reason)
            with pytest.raises(stopline.Error, match="INVALID_ARGUMENT: start has no input"):
                await steady.complete(Start())
        return answer, reasons

    answer, reasons = asyncio.run(main())
    assert essence(answer) == essence(client.complete(hard_requests(300)["held"]))
    assert reasons == [pb.FINISH_REASON_CANCELLED, pb.FINISH_REASON_MAX_TOKENS]


def test_leaving_a_stream_frees_its_request(server, client):
    with client.generate(ENDLESS) as stream:
        next(iter(stream))
    server.wait_until_idle()
    assert stream.finish is None


@pytest.mark.parametrize(("limit", "reason"), [({}, "CANCELLED"), ({"max_time_ms": 60_000}, "TIME")])
def test_a_finish_lost_after_held_text_was_released_is_replayed(talker, chain_ids, limit, reason):
    start = Start(prompt="@", stopping={"stop_strings": [" tock. Tack!"], **limit})
    started = pb.Started(fingerprint=talker.stub.Describe(pb.DescribeRequest()).fingerprint)
    last = pb.Delta(text="Tick tock.", token_ids=[chain_ids[b"Tick"], chain_ids[b" tock."]])
    answer = talker.stub.Complete(pb.CompleteRequest(start=replay_of(start, started, [last])))
    assert answer.output == pb.Delta()
    assert pb.FinishReason.Name(answer.finish.reason) == f"FINISH_REASON_{reason}"


def test_a_dropped_stream_never_ends_like_a_whole_one(server):
    with stopline.Client(server.address) as client:
        with client.generate(ENDLESS) as left:
            next(left)
        orphan, unread = client.generate(ENDLESS), client.generate(ENDLESS)
        next(orphan)
    for stream in (left, orphan, unread, orphan):
        with pytest.raises(stopline.Error, match="CANCELLED"):
            list(stream)

    async def main():
        async with stopline.AsyncClient(server.address) as client:
            impatient, orphan = client.generate(ENDLESS), client.generate(ENDLESS)
            read = asyncio.ensure_future(anext(impatient))
            await asyncio.sleep(0)
            read.cancel()
            await anext(orphan)
        for stream in (impatient, orphan):
            with pytest.raises(stopline.Error, match="CANCELLED"):
                [delta async for delta in stream]

    asyncio.run(main())


def test_a_cancelled_stream_does_not_wait_for_a_replica(monkeypatch):
    monkeypatch.setattr("stopline._session.PATIENCE_AFTER_CANCEL", 0.1)
    with stopline.Client(f"127.0.0.1:{free_port()}", patience=10**6) as client:
        stream = client.generate(ENDLESS)
        stream.cancel()
        with pytest.raises(stopline.Error, match="UNAVAILABLE"):
            list(stream)


@pytest.mark.parametrize("option", ["caller", "token"])
def test_a_name_or_token_that_cannot_be_sent_is_refused(option):
    with pytest.raises(ValueError, match=option):
        stopline.Client("127.0.0.1:50051", **{option: "two words"})


def test_a_timeout_keeps_the_text_so_far(client):
    answer = client.complete(ENDLESS, timeout=2.5)
    assert answer.finish.reason == pb.FINISH_REASON_TIME
    assert answer.output.text


def test_truncation_is_raised_after_the_finish_when_asked_for(client):
    stream = client.generate(Start(prompt="go", stopping={"max_tokens": 0, "fail_on_truncation": True}))
    with pytest.raises(stopline.Error) as caught:
        list(stream)
    assert caught.value.code == grpc.StatusCode.OUT_OF_RANGE
    assert stream.finish.truncated


def test_calls_go_to_each_replica_in_turn_and_pass_over_a_dead_one(server, model):
    with serving(model) as second, stopline.Client([server.address, second.address]) as both:
        for _ in range(6):
            both.complete(REQUESTS["greedy"])
        assert second.metric("stopline_finished_total") == 3
    with stopline.Client([second.address, server.address]) as both:
        assert all(both.complete(REQUESTS["greedy"]).output.text for _ in range(2))


def test_with_no_replica_left_the_client_says_so():
    with stopline.Client(f"127.0.0.1:{free_port()}", patience=0.2) as client, pytest.raises(stopline.Error) as caught:
        client.complete(ENDLESS)
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_a_shutdown_that_nobody_takes_over_is_the_finish(model):
    flags = ("--drain-delay", 0, "--drain-grace", 0)
    with serving(model, *flags) as only, stopline.Client(only.address, patience=0.2) as client:
        stream = client.generate(ENDLESS)
        next(iter(stream))
        only.process.terminate()
        list(stream)
        assert eventually(lambda: only.process.poll() == 0)
    assert (stream.finish.reason, stream.finish.truncated) == (pb.FINISH_REASON_SHUTDOWN, True)
    assert stream.finish.resume_token


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens", "turns"),
    [("tiny", 400, 2), (SMOL, 96, 4)],
    ids=["tiny", "SmolLM2"],
)
def test_answers_do_not_change_while_replicas_are_restarted_and_killed(model, name, tokens, turns):
    signals = [signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGTERM][:turns]
    result = restart_under_load(model if name == "tiny" else name, tokens, signals, streams=10)
    print(f"{len(result['answers'])} answers, {result['interrupted']} calls interrupted")
    assert result["undisturbed"]["schema"][3].landed
    assert result["interrupted"] >= len(signals)
    assert {name for name, _ in result["answers"]} == set(REQUESTS)
    assert [name for name, same in result["answers"] if not same] == []


def test_a_stop_that_protobuf_took_apart_is_warned_of_at_the_callers_line(client):
    with pytest.warns(UserWarning, match="stopping.stop_strings is 3 stops .* 'END'") as caught:
        answer = client.complete(Start(prompt="go", stopping={"stop_strings": "END", "max_tokens": 1}))
    assert (caught[0].filename, answer.started.warnings) == (__file__, [str(caught[0].message)])


def test_a_chat_does_not_go_on_from_another_prompt(model, server):
    chat = {"messages": [{"role": "user", "content": "go"}]}
    start = Start(chat=chat, stopping={"ignore_eos": True, "max_tokens": 5000})
    # It gives as many tokens as the model's own.
    template = tape.CHAT_TEMPLATE.replace("m.content", "m.content | upper")

    def in_order(client):
        client._turns = itertools.count()
        return client

    async def read_async(addresses):
        async with in_order(stopline.AsyncClient(addresses)) as both:
            await both.complete(start)

    with serving(model, "--chat-template", template) as other, flaky_link(server.port, 1500) as (link, _):
        with in_order(stopline.Client([link, other.address])) as both, pytest.raises(stopline.Error) as caught:
            both.complete(start)
        assert str(caught.value).startswith("INVALID_ARGUMENT: replay.prompt_digest")
        with pytest.raises(stopline.Error, match="prompt_digest"):
            asyncio.run(read_async([link, other.address]))


@pytest.mark.parametrize(
    ("again", "same"),
    [({"prompt_tokens": 3}, True), ({"prompt_tokens": 4}, False), ({"prompt_tokens": 3, "prompt_digest": "b"}, False)],
)
def test_a_replica_that_knows_no_digest_gets_none_and_the_client_compares_what_it_can(again, same):
    session = Session(ENDLESS, Patience(None, 30, 2, threading.Event()))
    session._receive(pb.GenerateResponse(started={"prompt_tokens": 3, "prompt_digest": "a"}))
    assert session._next_start().replay.prompt_digest == "a"
    unknown = "start has a field that this server does not know: upgrade the server, or leave it out"
    refusal = stopline.Error(grpc.StatusCode.INVALID_ARGUMENT, unknown)
    assert session._delay_after(refusal) == 0
    assert not session._next_start().replay.prompt_digest
    with contextlib.nullcontext() if same else pytest.raises(stopline.Error, match="another prompt"):
        session._receive(pb.GenerateResponse(started=again))
    with pytest.raises(stopline.Error, match="does not know"):
        session._delay_after(refusal)


def test_an_output_that_ends_in_its_trace_fails_when_asked_to_even_if_the_status_is_lost():
    session = Session(
        Start(prompt="go", stopping={"fail_on_truncation": True}), Patience(None, 0, 1, threading.Event())
    )
    session._receive(pb.GenerateResponse(finish={"reason": pb.FINISH_REASON_EOS, "reasoning_open": True}))
    with pytest.raises(stopline.Error, match="OUT_OF_RANGE"):
        session._delay_after(stopline.Error(grpc.StatusCode.UNAVAILABLE, "lost"))

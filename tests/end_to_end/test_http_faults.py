"""Over HTTP: callers that leave or stall, overload, and a server that fails or shuts down."""

import contextlib
import json
import signal

import openai
import pytest

from tests.end_to_end.calls import BREAKS, CHAT, COUNT, ENDLESS, Stream
from tests.end_to_end.web import CHATS, COMPLETIONS, Reply, ask, begin, raw, read, sdk
from tests.running import eventually, serving
from tests.service.http.connections import calling
from tests.workloads import free_port

SHORT = {"prompt": ENDLESS, "max_tokens": 2}


@pytest.fixture(scope="module")
def strict(chain_folder):
    """Runs one request at a time, under tight limits."""
    limits = ("--max-running", 1, "--max-requests", 4, "--max-waiting-tokens", 10, "--max-connection-age", 0.5)
    flags = ("--threads", 1, "--idle-timeout", 2, "--stall-timeout", 0.5, "--model-aliases", "small")
    with serving(chain_folder, *flags, *limits, "--probe-port", probe := free_port()) as server:
        server.probe_port = probe
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_frees_running_and_waiting_choices(strict, stream):
    before = strict.metric("stopline_failed_total", status="dropped")
    with contextlib.closing(begin(strict, COMPLETIONS, {"prompt": ENDLESS, "n": 2, "stream": stream})):
        eventually(lambda: strict.metric("stopline_requests_waiting") == strict.metric("stopline_requests_running") > 0)
    strict.wait_until_idle()
    assert strict.metric("stopline_failed_total", status="dropped") - before == 2


def test_overload_is_429_with_a_hint_and_both_transports_share_the_limits(strict):
    streams = [Stream(strict, prompt=ENDLESS).read() for _ in range(3)]
    assert ask(strict, COMPLETIONS, SHORT | {"n": 2}).status == 429
    streams.append(Stream(strict, prompt=ENDLESS).read())
    with sdk(strict) as client, pytest.raises(openai.RateLimitError) as caught:
        client.completions.create(model="small", stream=True, **SHORT)
    assert int(caught.value.response.headers["retry-after"]) >= 1
    assert strict.get("/health") == "ok\n"
    for stream in streams:
        stream.call.cancel()
    strict.wait_until_idle()


def test_no_request_is_too_large_to_retry_on_an_idle_server(strict):
    assert len(ask(strict, COMPLETIONS, SHORT | {"prompt": ["a" * 50] * 4}).json["choices"]) == 4
    assert ask(strict, COMPLETIONS, SHORT | {"n": 5}).status == 400


def test_an_alias_names_the_model_too(strict, chain_folder):
    listed = ask(strict, "/v1/models", method="GET").json["data"]
    assert [model["id"] for model in listed] == [str(chain_folder), "small"]
    assert ask(strict, COMPLETIONS, SHORT | {"model": "small"}).json["model"] == "small"


def test_the_probe_port_does_not_generate(strict):
    assert ask(strict, COMPLETIONS, SHORT, port=strict.probe_port).status == 404
    assert ask(strict, "/v1/models", method="GET", port=strict.probe_port).status == 404


def test_a_stream_that_is_not_read_loses_its_place_and_its_connection(strict):
    body = json.dumps({"prompt": ENDLESS, "logprobs": 20, "stream": True}).encode()
    before, received = strict.metric("stopline_failed_total"), b""
    timed_out = strict.metric("stopline_failed_total", status="deadline_exceeded")
    with raw(strict, f"Content-Length: {len(body)}", body) as connection:
        eventually(lambda: strict.metric("stopline_failed_total") > before)
        strict.wait_until_idle()
        while data := connection.recv(1 << 20):
            received = received[-100:] + data
    assert b"[DONE]" not in received
    assert strict.metric("stopline_failed_total", status="deadline_exceeded") == timed_out + 1


async def test_an_http2_stream_that_gets_no_window_runs_into_the_stall_timeout(strict):
    before = strict.metric("stopline_failed_total", status="deadline_exceeded")
    async with calling(strict.http_port) as caller:
        stream = await caller.ask(COMPLETIONS, json.dumps({"prompt": ENDLESS, "logprobs": 20, "stream": True}).encode())
        await caller.wait(lambda: stream in caller.ends)
    assert caller.ends[stream] == "INTERNAL_ERROR"
    strict.wait_until_idle()
    assert strict.metric("stopline_failed_total", status="deadline_exceeded") == before + 1


def test_a_body_that_never_comes_times_out(strict):
    with raw(strict, "Content-Length: 10", b"{") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_an_old_connection_is_asked_to_close(strict):
    with contextlib.closing(begin(strict, COMPLETIONS, SHORT)) as connection:

        def is_told():
            told = read(connection.getresponse()).headers.get("connection") == "close"
            connection.request("POST", COMPLETIONS, json.dumps(SHORT))
            return told

        assert eventually(is_told)


def test_a_body_past_the_limit_is_refused_before_it_is_sent(talker):
    with raw(talker, f"Content-Length: {17 << 20}") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_caller_that_sends_such_a_body_whole_still_reads_why(talker, chunked):
    pieces = [b" " * (1 << 20)] * 20
    reply = ask(talker, COMPLETIONS, iter(pieces) if chunked else b"".join(pieces))
    assert (reply.status, reply.json["error"]["code"]) == (413, "request_too_large")


def test_a_failure_mid_stream_is_an_error_and_never_a_clean_end(talker, chain_folder):
    *chunks, last = ask(talker, COMPLETIONS, {"prompt": BREAKS, "stream": True}).events
    assert (last["error"]["type"], "finite" in last["error"]["message"]) == ("server_error", True)
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    with sdk(talker) as client, pytest.raises(openai.APIError, match="finite"):
        list(client.completions.create(model=str(chain_folder), prompt=[ENDLESS, BREAKS], stream=True))
    assert ask(talker, COMPLETIONS, {"prompt": BREAKS}).status == 500
    talker.wait_until_idle()


@pytest.mark.parametrize("budget", [0, 2])
def test_truncation_can_be_made_an_error(talker, budget):
    body = SHORT | {"fail_on_truncation": True, "max_tokens": budget}
    assert ask(talker, COMPLETIONS, body).status == 422
    *_, ending, error = ask(talker, COMPLETIONS, body | {"stream": True}).events
    assert (ending["choices"][0]["finish_reason"], error["error"]["code"]) == ("length", "out_of_range")


def test_a_shutdown_gives_http_callers_their_text_and_a_resume_token(chain_folder, talker):
    with serving(chain_folder, "--threads", 1, "--drain-delay", 600) as server:
        joined, streamed = (begin(server, COMPLETIONS, {"prompt": ENDLESS, "stream": flag}) for flag in (False, True))
        eventually(lambda: server.metric("stopline_requests_running") == 2)
        server.process.terminate()
        eventually(lambda: ask(server, CHATS, CHAT).headers.get("connection") == "close")
        assert ask(server, CHATS, CHAT).json["choices"][0]["message"]["content"] == COUNT
        server.process.terminate()
        [first], events = read(joined.getresponse()).json["choices"], read(streamed.getresponse()).events
        assert server.process.wait() == 0
    for ending in (first, events[-2]["choices"][0]):
        assert (ending["finish_reason"], ending["finish"]["reason"]) == ("length", "FINISH_REASON_SHUTDOWN")
    rest = ask(talker, COMPLETIONS, {"resume_token": first["finish"]["resume_token"], "max_tokens": 8}).json
    text = first["text"] + rest["choices"][0]["text"]
    assert ("Tick tock. Tack tuck. " * len(text)).startswith(text)


async def test_a_drain_sends_http2_callers_elsewhere_and_their_answers_still_end_whole(chain_folder):
    with serving(chain_folder, "--threads", 1, "--drain-delay", 600) as server:
        async with calling(server.http_port) as caller:
            stream = await caller.ask(COMPLETIONS, json.dumps({"prompt": ENDLESS, "stream": True}).encode())
            await caller.wait(lambda: caller.bodies[stream])
            server.process.terminate()
            await caller.wait(lambda: (stream, 0) in caller.goaways)
            server.process.terminate()
            *_, ending, done = Reply(200, {}, await caller.read(stream)).events
    assert (ending["choices"][0]["finish"]["reason"], done) == ("FINISH_REASON_SHUTDOWN", "[DONE]")


def test_a_dead_batcher_is_an_error_on_every_open_request(chain_folder):
    with serving(chain_folder, "--threads", 1) as server:
        joined, streamed = (begin(server, COMPLETIONS, {"prompt": ENDLESS, "stream": flag}) for flag in (False, True))
        response = streamed.getresponse()
        eventually(lambda: server.metric("stopline_requests_running") == 2)
        server.batcher().send_signal(signal.SIGKILL)
        assert read(joined.getresponse()).status == 503
        assert read(response).events[-1]["error"]["code"] == "unavailable"

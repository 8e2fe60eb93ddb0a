"""Callers that leave or stall, and a model that breaks: each is that request's affair alone."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import grpc
import pytest

from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests.end_to_end.calls import BREAKS, CHAT, COUNT, ENDLESS, Stream, generate
from tests.running import eventually, serving

# Large replies, which soon fill the transport's buffers if nobody reads them.
BULKY = {"prompt": ENDLESS, "logprobs": {"top": 20}}


@pytest.fixture(scope="module")
def narrow(chain_folder):
    """Runs one request at a time, and takes minutes over a long prompt."""
    flags = ("--threads", 1, "--max-running", 1, "--step-tokens", 2, "--no-prefix-caching")
    with serving(chain_folder, *flags) as server:
        yield server


@contextlib.contextmanager
def cable_to(server):
    """A connection with a small window, and a way to cut it without a word of gRPC."""
    ends = []

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)

    def connect():
        ends.extend([listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))])
        threading.Thread(target=carry, args=ends[::-1], daemon=True).start()
        carry(*ends)

    def cut():
        for end in ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
            try:
                yield SimpleNamespace(stub=GenerationServiceStub(channel), cut=cut)
            finally:
                cut()


def wait_until_stalled(server):
    def only_others_advance():
        before = server.metric("stopline_completion_tokens_total")
        other = generate(server, prompt=ENDLESS, stopping={"max_tokens": 50})
        return server.metric("stopline_completion_tokens_total") - before == len(other.tokens)

    eventually(only_others_advance, "the stall")


def leave(stream, cable, how):
    match how:
        case "cancel message":
            assert stream.send(cancel={}).end().reason == "CANCELLED"
        case "dropped call":
            stream.call.cancel()
        case "cut connection":
            cable.cut()


WAYS = ["cancel message", "dropped call", "cut connection", "deadline"]


@pytest.mark.parametrize("how", WAYS)
def test_leaving_the_queue_frees_the_place(narrow, how):
    running = Stream(narrow, prompt=ENDLESS).read(1)
    with cable_to(narrow) as cable:
        if how == "deadline":
            assert Stream(cable, timeout=1, chat=CHAT).end().tokens == []
        else:
            queued = Stream(cable, chat=CHAT).read()
            eventually(lambda: narrow.metric("stopline_requests_waiting") == 1)
            leave(queued, cable, how)
        eventually(lambda: narrow.metric("stopline_requests_waiting") == 0)
    assert running.send(cancel={}).end().reason == "CANCELLED"
    narrow.wait_until_idle()


@pytest.mark.parametrize("how", WAYS)
@pytest.mark.parametrize(("prompt", "tokens"), [("a" * 130_000, 0), (ENDLESS, 1)], ids=["prefill", "decoding"])
def test_leaving_while_running_frees_the_blocks(narrow, prompt, tokens, how):
    with cable_to(narrow) as cable:
        if how == "deadline":
            assert Stream(cable, timeout=1, prompt=prompt).end().status in ("OK", "DEADLINE_EXCEEDED")
        else:
            stream = Stream(cable, prompt=prompt).read(tokens)
            eventually(lambda: narrow.metric("stopline_kv_cache_usage_ratio") > 0)
            leave(stream, cable, how)
        narrow.wait_until_idle()
    assert generate(narrow, chat=CHAT).text == COUNT


@pytest.mark.parametrize("how", [*WAYS[:3], pytest.param("deadline", marks=pytest.mark.slow)])
def test_a_stalled_reader_holds_up_only_itself_and_can_leave(talker, how):
    with cable_to(talker) as cable:
        stream = Stream(cable, **BULKY, **({"timeout": 15} if how == "deadline" else {})).read(1)
        wait_until_stalled(talker)
        assert generate(talker, chat=CHAT).text == COUNT
        leave(stream, cable, how)
        talker.wait_until_idle()


def test_a_stalled_reader_goes_on_where_it_was(talker):
    with cable_to(talker) as cable:
        stream = Stream(cable, **BULKY).read(1)
        wait_until_stalled(talker)
        stream.send(steer={"add_stop_strings": ["tuck"]}).end()
    assert stream.reason == "STOP_STRING"
    assert stream.text == "Tick tock. Tack tuck. " * stream.text.count("tuck") + "Tick tock. Tack "
    assert [score.token_id for score in stream.joined("logprobs")] == stream.tokens


def test_logits_that_are_not_finite_fail_that_request_alone(talker):
    bystander = Stream(talker, prompt=ENDLESS).read(1)
    broken = generate(talker, prompt=BREAKS)
    assert broken.status == "INTERNAL"
    assert "finite" in broken.details
    assert bystander.send(cancel={}).end().reason == "CANCELLED"
    talker.wait_until_idle()
    assert generate(talker, chat=CHAT).text == COUNT

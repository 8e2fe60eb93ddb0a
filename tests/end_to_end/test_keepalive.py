"""gRPC's pings find a peer that has gone silent, and spare one that is only slow."""

import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import grpc
import pytest

from stopline.v1.generation_pb2_grpc import GenerationServiceStub
from tests.end_to_end.calls import ENDLESS, Stream
from tests.running import eventually, serving

BULKY = {"prompt": ENDLESS, "logprobs": {"top": 20}}


@contextlib.contextmanager
def proxy_to(server, *options):
    """Once `silent`, it takes every byte and passes none on. With a `pause`, it passes on 1 KiB after each."""
    proxy, ends = SimpleNamespace(silent=False, pause=0), []

    def carry(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1024):
                time.sleep(proxy.pause)
                if not proxy.silent:
                    sink.sendall(data)

    def connect():
        ends.extend([listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))])
        threading.Thread(target=carry, args=ends[::-1], daemon=True).start()
        carry(*ends)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        with grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}", options) as channel:
            proxy.stub = GenerationServiceStub(channel)
            try:
                yield proxy
            finally:
                for end in ends:
                    end.close()


@pytest.mark.slow
def test_a_silent_peer_is_dropped_before_its_stream_stalls_and_slow_readers_are_not(chain_folder):
    # Between the 50 s that the pings take, and the 90 s that they would take with gRPC's own timeout.
    flags = ("--threads", 1, "--stall-timeout", 70)
    small_window = ("grpc.http2.bdp_probe", 0)
    with (
        serving(chain_folder, *flags) as server,
        proxy_to(server) as narrow,
        proxy_to(server, small_window) as vanishing,
    ):
        slow = [Stream(way, **BULKY).read(1) for way in (server, narrow)]
        narrow.pause = 0.02
        slow[1].read(500)
        lost = Stream(vanishing, **BULKY).read(1)
        vanishing.silent = True
        while not server.metric("stopline_failed_total"):
            slow[1].read(len(slow[1].tokens) + 50)
        narrow.pause = 0
        assert [stream.send(cancel={}).end().reason for stream in slow] == ["CANCELLED"] * 2
        assert server.metric("stopline_failed_total") == server.metric("stopline_failed_total", status="dropped") == 1
        assert eventually(lambda: f'{lost.started.request_id}" caller="anonymous" status="DROPPED"' in server.log)

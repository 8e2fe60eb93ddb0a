"""Measure the front end's CPU time a token, and its throughput, with a fake engine as fast as a large GPU.

The fake engine is `bench.stand_in`.
"""

import argparse
import os
import socket
import struct
import tempfile
import time
from pathlib import Path

from h2.connection import H2Connection
from h2.settings import SettingCodes

from bench.stand_in import PROGRAM, STEP
from stopline.v1 import generation_pb2 as pb
from tests.running import PATIENCE, serving
from tests.scripted import tape

WINDOW = 1 << 30
# HTTP/2's frame header (its first four bytes are the length and the type), two frame types, and a flag.
HEAD, DATA, HEADERS, END_STREAM = struct.Struct(">IBI"), 0, 1, 1
SETTINGS_ACK = HEAD.pack(4, 1, 0)


def opening(method, message, streams):
    """The raw HTTP/2 bytes that a client sends to open `streams` calls."""
    client, body = H2Connection(), message.SerializeToString()
    client.initiate_connection()
    client.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW})
    client.increment_flow_control_window(WINDOW)
    headers = {":method": "POST", ":scheme": "http", ":authority": "localhost"}
    headers |= {":path": f"/stopline.v1.GenerationService/{method}", "content-type": "application/grpc"}
    for stream in range(1, 2 * streams, 2):
        client.send_headers(stream, [*headers.items(), ("te", "trailers")])
        client.send_data(stream, struct.pack(">BI", 0, len(body)) + body, end_stream=True)
    return client.data_to_send()


def count_messages(port, sent, streams):
    """Count messages from the frame headers alone, because grpcio's client would use more CPU than the server."""
    messages, data = 0, b""
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
        connection.sendall(sent + SETTINGS_ACK)
        while streams:
            time.sleep(STEP / 3)
            more, at = connection.recv(1 << 20), 0
            assert more, "the server closed the connection"
            data += more
            while len(data) - at >= HEAD.size:
                word, flags, _ = HEAD.unpack_from(data, at)
                if (end := at + HEAD.size + (word >> 8)) > len(data):
                    break
                at, kind = end, word & 0xFF
                messages += kind == DATA
                streams -= kind == HEADERS and flags & END_STREAM
            data = data[at:]
    return messages


def measure(server, streamed, streams, tokens):
    stopping = {"max_tokens": tokens, "ignore_eos": True, "stop_strings": ["END"]}
    start = pb.Start(prompt="Say it again. ", sampling={"temperature": 0}, stopping=stopping)
    method, kind = ("Generate", pb.GenerateRequest) if streamed else ("Complete", pb.CompleteRequest)
    sent, processes = opening(method, kind(start=start), streams), server.processes()[:2]
    counted = server.metric("stopline_completion_tokens_total")
    before, began = [sum(process.cpu_times()[:2]) for process in processes], time.monotonic()
    messages = count_messages(server.port, sent, streams)
    seconds, total = time.monotonic() - began, streams * tokens
    front, batcher = ((sum(p.cpu_times()[:2]) - was) / total * 1e6 for p, was in zip(processes, before, strict=True))
    assert server.metric("stopline_completion_tokens_total") - counted == total, server.log
    # A stream also has a Started and a Finish.
    joined = total / (messages - 2 * streams) if streamed else tokens
    return (
        f"{streams} x {method}: {front:.1f} µs a token in the front end and {batcher:.1f} in the batcher, "
        f"{joined:.2f} tokens a message, {tokens * STEP / seconds:.1%} of the engine's rate"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, nargs="+", default=[16, 256])
    parser.add_argument("--tokens", type=int, default=512)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tape.build(Path(folder), [], "byte-level")
        # The batcher's Python does not search the current folder, so it needs this path to import `bench.stand_in`.
        path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
        with serving(folder, env={"PYTHONPATH": path}, program=PROGRAM) as server:
            measure(server, True, max(options.streams), 8)
            for streams in options.streams:
                for streamed in (True, False):
                    print(measure(server, streamed, streams, options.tokens), flush=True)


if __name__ == "__main__":
    main()

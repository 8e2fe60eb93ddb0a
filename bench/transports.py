"""Compare the throughput of HTTP and gRPC, with the same streams in alternating rounds on one server."""

import argparse
import http.client
import json
import statistics
import time
from contextlib import closing
from functools import partial

from bench.options import add_server_options, serving_as_asked
from bench.timing import Timed, fixed_length, fresh_prompt, timed, together

LENGTH = 128


def over_http(port, start):
    body = {"prompt": list(start.tokens.ids), "max_tokens": start.stopping.max_tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True}
    began, arrivals = time.perf_counter(), []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                arrivals.append(time.perf_counter())
                last = json.loads(line[6:])
    return Timed(began, arrivals, last["choices"][0]["finish"]["usage"]["completion_tokens"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_options(parser)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    with serving_as_asked(flags, "--speculation", "off") as server:
        askers = {"HTTP": partial(over_http, server.http_port), "gRPC": partial(timed, server.stub)}
        rates = {name: [] for name in askers}
        # The first round is a warm-up, and the order alternates.
        for turn in range(flags.rounds + 1):
            for name in sorted(askers, reverse=turn % 2 == 1):
                requests = [fixed_length(fresh_prompt(LENGTH), LENGTH) for _ in range(flags.streams)]
                rate, streams = together(askers[name], requests)
                assert {stream.tokens for stream in streams} == {LENGTH}
                rates[name] += [rate] if turn else []
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values):.1f} tokens/s at {flags.streams} streams")
    ratios = [ours / other for ours, other in zip(rates["HTTP"], rates["gRPC"], strict=True)]
    print(f"HTTP is {statistics.median(ratios):.2f}x gRPC; the rounds gave {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()

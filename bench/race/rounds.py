"""Times stopline and a peer in alternating rounds.

A *racer* has a `name`, and `run(requests)`, which returns its tokens a second and each stream's times.
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.timing import fixed_length, fresh_prompt, milliseconds, timed, together


class Stopline:
    name = "stopline"

    def __init__(self, server):
        self.timed = partial(timed, server.stub)

    def run(self, requests):
        return together(self.timed, requests)


def fresh_requests(streams, prompt, output, **sampling):
    return [fixed_length(fresh_prompt(prompt), output, **sampling) for _ in range(streams)]


def race(ours, peers, make_requests, rounds):
    """`peers` are one peer under each of its settings. All run the first round, and the fastest runs the rest."""
    requests = make_requests()
    for racer in (ours, *peers):
        racer.run(fresh_requests(len(requests), 8, 4))
    our_runs, trials = [_run(ours, requests)], {peer: _run(peer, requests) for peer in peers}
    peer = max(trials, key=lambda peer: trials[peer][0])
    their_runs = [trials[peer]]
    for _ in range(rounds - 1):
        requests = make_requests()
        our_runs.append(_run(ours, requests))
        their_runs.append(_run(peer, requests))
    ratios = [our[0] / their[0] for our, their in zip(our_runs, their_runs, strict=True)]
    return {
        "peer": peer.name,
        "setting": peer.setting,
        "trials": {tried.setting: rate for tried, (rate, _) in trials.items()},
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "ours": _summary(our_runs),
        "theirs": _summary(their_runs),
    }


def _run(racer, requests):
    rate, streams = racer.run(requests)
    given, asked = [stream.tokens for stream in streams], [start.stopping.max_tokens for start in requests]
    if given != asked:
        sys.exit(f"{racer.name} gave {given} tokens where {asked} were asked for")
    return rate, streams


def _summary(runs):
    streams = [stream for _, run in runs for stream in run]
    first, gaps = [stream.first_token for stream in streams], [gap for stream in streams for gap in stream.gaps]
    return {
        "rate": statistics.median(rate for rate, _ in runs),
        "first_token_ms": [milliseconds(first, 50), milliseconds(first, 99)],
        "gap_ms": [milliseconds(gaps, 50), milliseconds(gaps, 99)],
    }


def interrupt(racer, prompt):
    """The p99 and longest gaps of four streams, in milliseconds, when a long prompt arrives as they decode."""
    # After the time that eight tokens take, each stream is decoding, however fast the racer is.
    rate, _ = racer.run(fresh_requests(4, 8, 8))
    with ThreadPoolExecutor(4) as pool:
        streams = [pool.submit(racer.timed, start) for start in fresh_requests(4, 8, 64)]
        time.sleep(4 * 8 / rate)
        racer.timed(fixed_length(fresh_prompt(prompt), 1))
    gaps = [gap for stream in streams for gap in stream.result().gaps]
    return [milliseconds(gaps, 99), milliseconds(gaps, 100)]

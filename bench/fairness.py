"""Measure how one caller's backlog delays another caller, and what priorities do. Fails if a bound is missed."""

import argparse
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from bench.load.ghz import percentile
from bench.options import add_server_options, serving_as_asked
from bench.timing import fixed_length, fresh_prompt
from stopline.v1 import generation_pb2 as pb
from tests.running import eventually

STEP_TOKENS = 256
BACKLOG, BACKLOG_PROMPT = 1000, 48
PROBES, PROBE_PROMPT = 10, 128
# Each caller's prompt and answer lengths, and how many tokens are served in all before their shares are compared.
SIZES, COMPARED_AFTER = {"large": (512, 4), "small": (32, 4)}, 24_000
LEAST_SHARE = 0.45
# How many seconds of waiting one level of priority equals.
LEVEL_SECONDS = 10


def send(server, caller, prompt, answer=1, priority=0):
    start = fixed_length(fresh_prompt(prompt), answer)
    start.priority = priority
    return server.stub.Complete.future(pb.CompleteRequest(start=start), metadata=[("stopline-caller", caller)])


def first_token(server, caller, priority=0):
    """The time to first token, measured as the time to a whole answer of one token."""
    began = time.perf_counter()
    send(server, caller, PROBE_PROMPT, priority=priority).result()
    return time.perf_counter() - began


def probes(server, caller):
    waits = []
    for _ in range(PROBES):
        # Without this pause, every probe would arrive just as a step begins.
        time.sleep(random.uniform(0, 0.3))
        waits.append(first_token(server, caller))
    return waits


def behind_a_backlog(server):
    alone = statistics.median(probes(server, "other"))
    backlog = [send(server, "hog", BACKLOG_PROMPT) for _ in range(BACKLOG)]
    accepted = "stopline_prompt_tokens_total"
    eventually(lambda: server.metric(accepted) >= PROBES * PROBE_PROMPT + BACKLOG * BACKLOG_PROMPT, "the backlog")
    began, left = time.perf_counter(), sum(not call.done() for call in backlog)
    with ThreadPoolExecutor(1) as threads:
        same_name = threads.submit(first_token, server, "hog")
        waits = probes(server, "other")
        outlasted = not backlog[-1].done()
    for call in backlog:
        call.result()
    step = (time.perf_counter() - began) * STEP_TOKENS / (left * BACKLOG_PROMPT + (PROBES + 1) * PROBE_PROMPT)
    # The bound allows two steps: the one that is already running, and one step's worth of the backlog.
    tail, bound = percentile(waits, 0.9), alone + 2 * step
    print(f"first token of {PROBE_PROMPT} tokens, where a step of {STEP_TOKENS} takes {step:.3f} s:")
    print(f"  alone: {alone:.3f} s")
    print(f"  behind another caller's {left} requests: median {statistics.median(waits):.3f} s, p90 {tail:.3f} s")
    print(f"  behind the same requests, under their name: {same_name.result():.1f} s")
    yield f"p90 behind another caller is within {bound:.3f} s", tail <= bound
    yield "the backlog outlasted the probes", outlasted


def shares(server):
    # Each backlog is large enough to fill the whole comparison, as the first would in a first-come queue.
    calls = [
        (caller, send(server, caller, *sizes))
        for caller, sizes in SIZES.items()
        for _ in range(COMPARED_AFTER // sum(sizes))
    ]

    def served():
        tokens = Counter()
        for caller, call in calls:
            tokens[caller] += sum(SIZES[caller]) * call.done()
        return tokens

    while (tokens := served()).total() < COMPARED_AFTER:
        time.sleep(0.1)
    for _, call in calls:
        if not call.cancel():
            call.result()
    print("two backlogs:")
    for caller, (prompt, answer) in SIZES.items():
        print(f"  {prompt} tokens in and {answer} out: {tokens[caller] / tokens.total():.1%} of the tokens")
    yield f"each caller got at least {LEAST_SHARE:.0%}", min(tokens.values()) >= LEAST_SHARE * tokens.total()


@contextmanager
def steady_queue(server, caller, streams):
    over = threading.Event()

    def keep_asking():
        while not over.is_set():
            first_token(server, caller)

    with ThreadPoolExecutor(streams) as threads:
        asking = [threads.submit(keep_asking) for _ in range(streams)]
        try:
            eventually(lambda: server.metric("stopline_requests_waiting") >= streams / 2, "the queue")
            yield
        finally:
            over.set()
    for stream in asking:
        stream.result()


def priorities(server):
    with steady_queue(server, "mixed", 24), ThreadPoolExecutor(3) as threads:
        urgent, plain, patient = threads.map(lambda priority: first_token(server, "mixed", priority), (-1, 0, 1))
    print("first token beside the same caller's endless queue at priority 0:")
    print(f"  priority -1: {urgent:.2f} s\n  priority 0: {plain:.2f} s\n  priority 1: {patient:.2f} s")
    yield "a lower priority went first", urgent < plain < patient
    yield (
        f"priority 1 aged into its turn after {LEVEL_SECONDS} s",
        LEVEL_SECONDS <= patient <= LEVEL_SECONDS + 2 * plain,
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.fairness", description=__doc__)
    add_server_options(parser)
    flags = ["--host", "127.0.0.1", "--speculation", "off", "--step-tokens", STEP_TOKENS]
    missed = False
    with serving_as_asked(parser.parse_args(), *flags, "--max-waiting-tokens", 1_000_000) as server:
        for part in (behind_a_backlog, shares, priorities):
            for bound, met in part(server):
                print(f"{bound}: {'met' if met else 'MISSED'}", flush=True)
                missed |= not met
            server.wait_until_idle()
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

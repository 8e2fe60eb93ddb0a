"""Measure how much of its speed each CPU back end keeps while another process keeps a core busy."""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

from bench.options import add_server_options, serving_as_asked
from bench.timing import fixed_length, fresh_prompt, timed, together
from engine.machine import usable_cores

# A back end fails if it keeps less than this fraction of the speed that the remaining cores should give.
LEAST_OF_SHARE = 0.7


@contextmanager
def busy_processes(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def rate(server, busy, tokens):
    with busy_processes(busy):
        return together(partial(timed, server.stub), [fixed_length(fresh_prompt(16), tokens)])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_options(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48)
    options, cores, missed = parser.parse_args(), usable_cores(), False
    kinds = {"kernels": (), "torch": (), "torch, one thread": ("--threads", 1)}
    with ExitStack() as stack:
        for name, flags in kinds.items():
            backend = ("--backend", name.partition(",")[0], "--device", "cpu", "--speculation", "off")
            server = stack.enter_context(serving_as_asked(options, *backend, *flags))
            rate(server, 0, 16)
            rounds = [[rate(server, busy, options.tokens) for busy in (0, 1)] for _ in range(options.rounds)]
            alone, beside = map(statistics.median, zip(*rounds, strict=True))
            kept = statistics.median(beside / alone for alone, beside in rounds)
            print(f"{name}: {alone:.1f} tokens/s alone, {beside:.1f} beside a busy process: {kept:.0%}", flush=True)
            missed |= kept < LEAST_OF_SHARE * (cores - 1) / cores
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

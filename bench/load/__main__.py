"""Start a server on loopback, load it with ghz, and fail on any unexpected status."""

import argparse
import math
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from bench.load import ghz
from bench.load.ghz import OK, REFUSED, percentile
from bench.options import add_server_options, serving_as_asked
from service.settings import whole_number

# Each config, and the reasons for which its answers may end.
PLAIN_RUNS = {
    "streaming": {"eos", "max_tokens"},
    "unary": {"eos", "max_tokens"},
    "stops": {"eos", "max_tokens", "stop_string", "stop_pattern", "repetition"},
    "json": {"eos", "max_tokens", "format_complete"},
}
RUNS = [*PLAIN_RUNS, "overload"]
# The finish reason of an overload answer with all 128 tokens. One cut by its deadline is also OK, but ends with `time`.
WHOLE = "max_tokens"
OVERLOAD_FACTOR = 10
REFUSAL_TARGET, GOODPUT_TARGET = 0.050, 0.9
# The first token's p99, as a multiple of --max-wait.
WAIT_TARGET = 1.5


def main():
    options = read_options()
    if not ghz.GHZ.exists():
        raise SystemExit("ghz is not installed: run `make load`, which installs it with Go")
    faults = []
    with tempfile.NamedTemporaryFile() as log:
        options.request_log = options.request_log or Path(log.name)
        with start_server(options) as server:
            for name in options.only or RUNS:
                found = overload(server, options) if name == "overload" else plain(server, name, options)
                faults += [f"{name}: {fault}" for fault in found]
                server.wait_until_idle()
    for fault in faults:
        print(f"FAILED {fault}", file=sys.stderr)
    return 1 if faults else 0


def start_server(options, *overrides):
    # Speculation is off because greedy answers to random prompts loop, which would make it look unfairly fast.
    flags = ["--host", "127.0.0.1", "--speculation", "off", *(["--max-requests", 8] if options.short else [])]
    asked = argparse.Namespace(model=options.model, server_flags=[*options.server_flags, *overrides])
    return serving_as_asked(asked, *flags, "--request-log", options.request_log)


def read_options():
    parser = argparse.ArgumentParser(prog="python -m bench.load", description=__doc__)
    add = parser.add_argument
    add_server_options(parser)
    add("--only", action="append", choices=RUNS, help="make just this run; may be repeated")
    add("--short", action="store_true", help="a few calls of each kind: checks the statuses, measures nothing")
    add("--seconds", type=whole_number(1, 600), help="the length of the open loop (default: 60)")
    add("--timeout", type=whole_number(1, 600), default=300, help="an overload call's deadline (default: 300 s)")
    add("--strict", action="store_true", help="also fail if the overload run misses a target")
    add("--keep", type=Path, metavar="FOLDER", help="keep ghz's reports here")
    options = parser.parse_args()
    # The runner also needs to know these two of the server's flags.
    theirs = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    theirs.add_argument("--max-wait", type=float)
    theirs.add_argument("--request-log", type=Path)
    return theirs.parse_known_args(options.server_flags, options)[0]


def plain(server, name, options):
    size = ["--total", 4, "--concurrency", 4] if options.short else []
    run = ghz.run(server, name, *size, keep=options.keep)
    show(run)
    return run.faults({OK}, PLAIN_RUNS[name])


def overload(server, options):
    # A --max-wait would refuse part of a closed loop's first burst, so the peak comes from a server without one.
    with start_server(options, "--max-wait", 3600) if options.max_wait else nullcontext(server) as peak_server:
        yield from overload_against_peak(server, peak_server, options)


def overload_against_peak(server, peak_server, options):
    def load(server, name, *flags):
        flags = ("--timeout", f"{options.timeout}s", *flags)
        run = ghz.run(server, "overload", *flags, name=name, keep=options.keep, request_log=options.request_log)
        show(run)
        return run

    peak, best = 0, ()
    for streams, calls in [(4, 4)] if options.short else [(16, 48), (32, 96), (64, 128)]:
        closed_loop = ("--concurrency", streams, "--total", calls)
        run = load(peak_server, f"peak-{streams}", *closed_loop)
        # In a closed loop, instant refusals use up the calls, so the run measures nothing.
        if run.count(REFUSED) and peak:
            print(f"  the server does not admit {streams} streams, so the peak is taken from fewer")
            yield from run.faults({OK, REFUSED}, {WHOLE, "time"})
            break
        yield from run.faults({OK}, {WHOLE, "time"})
        peak, best = max((peak, best), (goodput(run), closed_loop))
    if not peak:
        yield "no whole answer came, so there is no peak to multiply"
        return

    rate, seconds = math.ceil(OVERLOAD_FACTOR * peak), options.seconds or (3 if options.short else 60)
    run = load(server, "overload", "--async", "--rps", rate, "--duration", f"{seconds}s")
    yield from run.faults({OK, REFUSED}, {WHOLE, "time"})
    if not run.count(REFUSED):
        yield "no call was refused: lengthen --seconds, or lower the server's --max-waiting-tokens"
    elif not options.short:
        # A shared machine's speed drifts over these minutes, so the peak is measured on both sides of them.
        again = load(peak_server, "peak-again", *best)
        yield from again.faults({OK}, {WHOLE, "time"})
        missed = list(judge(run, (peak + goodput(again)) / 2, seconds, options.max_wait))
        yield from missed if options.strict else ()


def judge(run, peak, seconds, max_wait=None):
    """Print the overload run against its targets, and yield those that it missed."""
    offered = sum(map(len, run.latencies.values())) / seconds
    refusal, share = percentile(run.latencies[REFUSED], 0.99), goodput(run) / peak
    print(f"peak {peak:.2f} answers/s; offered {offered:.1f} calls/s for {seconds} s, {offered / peak:.1f} times that")
    targets = [
        (f"refusals: p99 {refusal * 1e3:.1f} ms, target {REFUSAL_TARGET * 1e3:.0f} ms", refusal <= REFUSAL_TARGET),
        (
            f"goodput: {goodput(run):.2f}/s, {share:.1%} of the peak, target {GOODPUT_TARGET:.0%}",
            share >= GOODPUT_TARGET,
        ),
    ]
    if max_wait:
        wait, most = percentile(run.first_tokens, 0.99), WAIT_TARGET * max_wait
        targets.append((f"first token: p99 {wait:.1f} s, target {most:g} s", wait <= most))
    for figure, met in targets:
        print(f"{figure}: {'met' if met else 'MISSED'}")
        if not met:
            yield figure


def goodput(run):
    """Whole answers a second, over the whole run: the time that the queue takes to empty counts too."""
    return run.finishes[WHOLE] / run.seconds


def show(run):
    print(f"{run.name}: {run.seconds:.1f} s, {run.count(OK) / run.seconds:.2f} OK/s")
    for status, latencies in sorted(run.latencies.items()):
        median, tail = (percentile(latencies, share) * 1e3 for share in (0.5, 0.99))
        print(f"  {status}: {len(latencies)} calls, p50 {median:.1f} ms, p99 {tail:.1f} ms")
    if run.first_tokens:
        median, tail = (percentile(run.first_tokens, share) for share in (0.5, 0.99))
        print(f"  first token: p50 {median:.2f} s, p99 {tail:.2f} s")
    print("  finishes:", ", ".join(f"{count} {reason}" for reason, count in run.finishes.most_common()) or "none")
    answered = [latency for latency in run.health if latency < math.inf]
    slowest = max(answered, default=math.nan) * 1e3
    print(f"  health: {len(answered)} of {len(run.health)} answered, slowest {slowest:.1f} ms", flush=True)


if __name__ == "__main__":
    sys.exit(main())

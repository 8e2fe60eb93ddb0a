"""Send every field of every route at a tenth of its limit, at the limit, with a large `n`, and just past the limit.

Then send floods of concurrent requests. Each line gives a case's worst cost to the front end: growth in memory, CPU
time, and the longest stall of a /live probe. Needs Linux.
"""

import argparse
import logging
import re
import signal
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from bench.sweep import floods, judging
from bench.sweep.cases import make_cases
from bench.sweep.fields import find_fields
from bench.sweep.limits import limits
from bench.sweep.specimens import specimens
from bench.sweep.watching import Subject
from stopline.v1 import generation_pb2 as pb
from tests.scripted import chain
from tests.service.loading import load


def figures(*costs):
    megabytes, seconds, stall = (max(getattr(cost, key) for cost in costs) for key in ("megabytes", "seconds", "stall"))
    return f"{megabytes:4.0f} MB {seconds:5.2f} s {stall * 1000:4.0f} ms"


def report(name, costs, faults, notes):
    print(f"{'FAIL' if faults else 'ok  '} {figures(*costs)}  {name}{notes}", flush=True)
    for fault in faults:
        print(f"       {fault}", flush=True)
    return bool(faults)


def sweep(subject, cases, flags):
    failed, runs = 0, []
    for case in sorted(cases, key=lambda case: case.limit.model):
        # Retry a failure, because being preempted by another process can look like a stall.
        for _ in range(flags.tries):
            latest = judging.run_case(subject, case)
            if not (faults := list(judging.faults_of(case, latest))):
                break
        notes = [
            f"\n       {figures(run.cost)}  {run.label}: {' '.join(run.cost.result or ())[:200]!r}" for run in latest
        ]
        failed += report(case.name, [run.cost for run in latest], faults, "".join(notes) * flags.verbose)
        runs += [(f"{case.name}, {run.label}", run) for run in latest]
    for unit, figure in (
        ("MB", lambda run: run.cost.megabytes),
        ("s of CPU beyond its allowance for tokens", lambda run: run.own_seconds),
        ("s of stall", lambda run: run.cost.stall),
    ):
        for name, run in sorted(runs, key=lambda named: figure(named[1]))[-1:]:
            print(f"the most in {len(runs)} requests: {figure(run):.3g} {unit}, for {name}")
    return failed


def flood(subject, chosen):
    failed, most = 0, 0
    for each in chosen:
        cost = floods.run_flood(subject, each)
        failed += report(
            f"flood of {each.name}", [cost], list(floods.faults_of(each, cost)), f": {floods.summary(cost)}"
        )
        most = max(most, cost.megabytes)
    if chosen:
        print(f"the most in {len(chosen)} floods: {most:.0f} MB, with --request-memory {floods.REQUEST_MB}")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="NAME", help="a pattern to search the names of the cases for")
    parser.add_argument("--list", action="store_true", help="print the names, and send nothing")
    parser.add_argument("--verbose", action="store_true", help="print each request's cost and outcome")
    parser.add_argument("--tries", type=int, default=2, help="how often a case may run before it has failed")
    parser.add_argument("--cap", type=int, default=2048, metavar="MB", help="the front end is killed past this size")
    # So that the server is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    flags, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as name, closing(Subject(folder := Path(name), flags.cap)) as subject:
        fingerprint = "" if flags.list else subject.server("text").stub.Describe(pb.DescribeRequest()).fingerprint
        # The chain model disagrees with itself about its end tokens, on purpose.
        logging.disable(logging.WARNING)
        chain.build(folder / "reader")
        fields, gaps = find_fields(specimens(fingerprint), load(folder / "reader"))
        cases, unused = make_cases(fields, limits(fingerprint))
        cases = [case for case in cases if re.search(flags.only, case.name)]
        chosen = [each for each in floods.floods() if re.search(flags.only, f"flood of {each.name}")]
        if problems := [*gaps, *unused] or ([] if cases or chosen else [f"no case's name has {flags.only}"]):
            return "\n".join(problems)
        if flags.list:
            return print(*(case.name for case in cases), *(f"flood of {each.name}" for each in chosen), sep="\n")
        failed = sweep(subject, cases, flags) + flood(subject, chosen)
    print(f"{len(cases) + len(chosen) - failed} passed and {failed} failed, in {time.monotonic() - began:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

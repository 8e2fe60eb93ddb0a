"""Runs one case at each of its sizes, and judges the costs against the bounds."""

from typing import NamedTuple

from bench.sweep.fields import keys_of
from bench.sweep.sending import encode
from bench.sweep.watching import Cost

MOST_MEGABYTES, MOST_SECONDS, MOST_STALL = 300, 3.0, 0.25
# The CPU allowance for each output token, on top of MOST_SECONDS.
SECONDS_A_TOKEN = 0.001
# Ten times the size may cost this many times as much, since caches and the collector do worse with more.
MOST_RATIO = 25
# The least cost that a tenth-size run counts as: the CPU clock ticks every 10 ms, and free memory hides small growth.
NOISE_SECONDS, NOISE_MEGABYTES = 0.06, 8


class Run(NamedTuple):
    # "tenth", "limit", "past", or how it was multiplied.
    label: str
    cost: Cost
    allowance: float = 0

    @property
    def own_seconds(self):
        return max(0, self.cost.seconds - SECONDS_A_TOKEN * self.cost.tokens - self.allowance)


def run_case(subject, case):
    runs = []

    def run(label, body, size):
        request = encode(case.field.route, body)
        cost = subject.measure(case.limit.model, lambda send: send(request))
        runs.append(Run(label, cost, size * case.limit.allowance))
        return (body, size, len(request.data)) if cost.result and cost.result.kind == "served" else None

    served = None
    for label, size in (("tenth", max(1, case.limit.most // 10)), ("limit", case.limit.most)):
        served = run(label, case.body(size), size) or served
    if served:
        body, size, length = served
        for label, multiplied in case.multiplied(body, length):
            run(label, multiplied, size)
    if not case.fills:
        run("past", case.body(case.size_past), 0)
    return runs


def faults_of(case, runs):
    for run in runs:
        yield from (f"{run.label}: {fault}" for fault in (*run.cost.faults, *_too_costly(run), *_unexpected(case, run)))
    tenth, limit = runs[:2]
    if limit.own_seconds > MOST_RATIO * max(tenth.cost.seconds, NOISE_SECONDS):
        yield f"CPU time is more than linear: {tenth.own_seconds:.2f} s, then {limit.own_seconds:.2f} s"
    if limit.cost.megabytes > MOST_RATIO * max(tenth.cost.megabytes, NOISE_MEGABYTES):
        yield f"memory is more than linear: {tenth.cost.megabytes:.0f} MB, then {limit.cost.megabytes:.0f} MB"


def _too_costly(run):
    if run.cost.megabytes > MOST_MEGABYTES:
        yield f"grew by {run.cost.megabytes:.0f} MB"
    if run.own_seconds > MOST_SECONDS:
        yield f"took {run.own_seconds:.1f} s of CPU"
    if run.cost.stall > MOST_STALL:
        yield f"stalled for {run.cost.stall:.2f} s"


def _unexpected(case, run):
    if not (outcome := run.cost.result):
        return
    if run.label == "past":
        allowed = ["refused"]
    else:
        may_be_refused = case.limit.may_be_refused or run.label not in ("tenth", "limit")
        allowed = ["served", *["refused"] * may_be_refused]
    names = [case.limit.blames] if case.limit.blames else [str(key) for key in keys_of(case.field.path) if key]
    if outcome.kind not in allowed:
        yield f"{outcome.kind}, with {outcome.status} {outcome.words[:300]}"
    elif run.label == "past" and not any(name in " ".join(outcome) for name in names):
        yield f"the refusal does not name {names[-1]}: {outcome.words[:300]}"

"""ghz exits with 0 however its calls end, so these judgements are all that can fail a load test."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from bench.load.__main__ import goodput, judge
from bench.load.ghz import OK, REFUSED, Run

GOOD = Run("overload", 10, {OK: [5.0] * 20, REFUSED: [0.001] * 100}, {}, Counter(max_tokens=20), [0.01])


def faults(run):
    return list(run.faults({OK, REFUSED}, {"max_tokens", "time"}))


def test_a_good_run_has_no_faults_and_meets_its_targets():
    assert faults(GOOD) == list(judge(GOOD, peak=2, seconds=6)) == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"latencies": GOOD.latencies | {"Unavailable": [0.1]}}, "1 calls ended with Unavailable"),
        ({"finishes": Counter(max_tokens=19, shutdown=1)}, "for the reason shutdown"),
        ({"finishes": Counter(max_tokens=21)}, "ghz saw 20 answers but the server finished 21"),
        ({"latencies": {REFUSED: [0.001]}, "finishes": Counter()}, "no call ended with OK"),
        ({"health": [0.01, math.inf]}, "1 of 2 health checks failed"),
    ],
)
def test_anything_unexpected_is_a_fault(change, fault):
    [found] = faults(replace(GOOD, **change))
    assert fault in found


def test_an_answer_cut_by_its_deadline_is_not_goodput():
    run = replace(GOOD, finishes=Counter(max_tokens=15, time=5))
    assert goodput(run) == 1.5
    [missed] = judge(run, peak=2, seconds=6)
    assert missed.startswith("goodput")


def test_slow_refusals_miss_their_target():
    [missed] = judge(replace(GOOD, latencies=GOOD.latencies | {REFUSED: [0.001] * 98 + [0.06] * 2}), peak=2, seconds=6)
    assert missed.startswith("refusals")


def test_the_first_token_is_judged_only_against_a_max_wait():
    run = replace(GOOD, first_tokens=(1.0,) * 98 + (7.6,) * 2)
    assert list(judge(run, peak=2, seconds=6)) == list(judge(run, peak=2, seconds=6, max_wait=6)) == []
    assert list(judge(run, peak=2, seconds=6, max_wait=5)) == ["first token: p99 7.6 s, target 7.5 s"]

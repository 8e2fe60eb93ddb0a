from collections import Counter

import pytest

from tests.actors.simulation import simulate


def test_every_promise_holds_under_injected_faults():
    seen = sum(map(simulate, range(250)), Counter())
    # A simulation in which none of these happened would prove nothing.
    for kind in ("preemptions", "cached", "accepted_drafts", "rejected_drafts", "lost", "fault", "dropped", "TIME"):
        assert seen[kind], kind


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(15)] == [simulate(seed) for seed in range(15)]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 10_000, 500))
def test_every_promise_holds_for_ten_thousand_seeds(first):
    for seed in range(first, first + 500):
        simulate(seed)

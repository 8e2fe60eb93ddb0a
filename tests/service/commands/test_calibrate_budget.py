"""The budget's interval, on lengths whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from service.commands.calibrate.budget import answers_needed, find_budget

LENGTHS = stats.lognorm(0.8, scale=200)


def coverage(count, target, confidence, caps, trials):
    """Of the trials, the shares whose interval holds the truth, whose budget meets the target, and that have one."""
    generator, truth = np.random.default_rng(0), np.ceil(LENGTHS.isf(target))
    covered = met = answered = 0
    for lengths in np.ceil(LENGTHS.rvs((trials, count), generator)).astype(int):
        cap = generator.integers(*caps, count, endpoint=True)
        budget = find_budget(np.minimum(lengths, cap), lengths > cap, target, confidence)
        # With no lower end, the claim is that the budget lies beyond all that was seen.
        low, high = budget.low or np.minimum(lengths, cap).max(), budget.max_tokens or np.inf
        covered += low <= truth <= high
        met += truth <= high
        answered += budget.max_tokens is not None
    return covered / trials, met / trials, answered / trials


@pytest.mark.parametrize("trials", [300, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("count", "target", "confidence", "caps"),
    [
        (200, 0.05, 0.95, (2000, 2000)),
        (1000, 0.01, 0.95, (4000, 4000)),
        (60, 0.2, 0.95, (800, 800)),
        (300, 0.1, 0.95, (100, 1500)),
        (300, 0.1, 0.8, (100, 1500)),
    ],
)
def test_the_interval_covers_the_truth_as_often_as_it_claims(count, target, confidence, caps, trials):
    covered, met, answered = coverage(count, target, confidence, caps, trials)
    print(f"covered {covered:.3f}, met {met:.3f}, answered {answered:.3f}")
    noise = 2 * np.sqrt(confidence * (1 - confidence) / trials)
    # An interval that is too wide, or that is never given, would cover too.
    assert confidence - noise <= covered <= 1 - (1 - confidence) / 5
    assert met >= (1 + confidence) / 2 - noise
    assert answered > 0.9


def test_with_every_cut_at_the_cap_the_interval_is_the_exact_binomial_one():
    lengths = [min(length, 190) for length in range(1, 201)]
    budget = find_budget(lengths, [length > 190 for length in range(1, 201)], 0.2, 0.95)
    exact = {t: stats.binomtest(200 - t, 200).proportion_ci(0.95) for t in range(140, 190)}
    assert budget.estimate == 160
    assert budget.low == min(t for t, band in exact.items() if band.low <= 0.2)
    assert budget.max_tokens == min(t for t, band in exact.items() if band.high <= 0.2)
    assert (budget.truncation.low, budget.truncation.high) == pytest.approx(exact[budget.max_tokens])


@pytest.mark.parametrize("target", [0.01, 0.05, 0.5])
def test_the_number_of_prompts_that_is_asked_for_is_just_enough(target):
    needed = answers_needed(target, 0.95)
    assert find_budget(range(1, needed + 1), [False] * needed, target, 0.95).max_tokens == needed
    assert find_budget([7] * needed, [False] * needed, target, 0.95).max_tokens == 7
    short = find_budget(range(1, needed), [False] * (needed - 1), target, 0.95)
    assert short.max_tokens is None
    assert f"needs at least {needed}" in short.unsupported


def test_a_handful_of_answers_put_no_floor_under_the_budget():
    assert find_budget([50, 60], [False, False], 0.5, 0.95).low == 0


@pytest.mark.parametrize(("cut", "estimate"), [(100, None), (30, None), (4, 10)])
def test_cut_answers_are_never_taken_for_whole_ones(cut, estimate):
    budget = find_budget([64] * cut + [10] * (100 - cut), [True] * cut + [False] * (100 - cut), 0.05, 0.95)
    assert (budget.max_tokens, budget.estimate) == (None, estimate)
    assert budget.unsupported.startswith("the cap is too low")

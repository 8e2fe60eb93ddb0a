"""When a call's time is up."""

import math

import pytest

from service.calls.dispatcher import time_limits


@pytest.mark.parametrize(
    ("max_time", "time_left", "end_at"),
    [(1, None, 0.9), (None, 1, 0.9), (10, 1, 0.9), (1, 10, 0.9), (10, None, 9.75), (0.2, None, 0.17), (0.04, 9, 0.02)],
)
def test_a_landing_is_due_ahead_of_the_earlier_limit_and_no_step_is_given_up_before(max_time, time_left, end_at):
    assert time_limits(max_time, time_left, lands=True) == (math.inf, pytest.approx(end_at))


@pytest.mark.parametrize(("max_time", "time_left", "limits"), [(1, None, (1, 1.1)), (None, 1, (0.8, 0.9))])
def test_without_landing_the_step_in_flight_is_waited_for(max_time, time_left, limits):
    assert time_limits(max_time, time_left, lands=False) == pytest.approx(limits)


@pytest.mark.parametrize("lands", [False, True])
def test_with_no_limit_time_is_never_up(lands):
    assert time_limits(None, None, lands) == (math.inf, math.inf)

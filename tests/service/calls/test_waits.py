"""`--max-wait` under simulated traffic. The simulated server's peak is about 3.6 answers a second."""

from unittest import mock

import pytest

from service.calls import waits
from service.calls.history import AnswerLengths, StepTimes
from tests.service.calls.traffic import Traffic, accepted, wait_at

PEAK = 3.6


def mixed(rng):
    return min(1 + int(rng.expovariate(1 / 128)), 400)


def short_or_long(rng):
    return rng.choice([10, 10, 10, 450])


@pytest.mark.parametrize(("limit", "answer"), [(5, 128), (10, 128), (30, 128), (5, mixed), (5, short_or_long)])
def test_at_ten_times_the_peak_the_wait_is_kept_and_so_is_the_goodput(limit, answer):
    traffic = Traffic(limit)
    visits = traffic.send(round(60 * 10 * PEAK), 10 * PEAK, answer=answer, budget=128 if answer == 128 else None)
    traffic.run(60)
    served = traffic.tokens_served()
    traffic.run()
    assert 0.5 * limit < wait_at(0.99, visits) <= 1.5 * limit
    assert served / 60 > 0.9 * PEAK * 256
    assert all(0.1 <= visit.error.retry_after <= 5 for visit in visits if visit.error)


def test_below_the_peak_nobody_is_refused():
    traffic = Traffic(5)
    visits = traffic.send(150, 0.7 * PEAK, answer=mixed)
    traffic.run()
    assert accepted(visits) == visits


@pytest.mark.parametrize("server", [{}, {"slowness": 6}, {"slowness": 0.3, "seats": 4}, {"cache_tokens": 1024}])
def test_a_cold_server_takes_as_much_of_a_burst_as_it_can_start_in_time(server):
    traffic = Traffic(5, **server)
    visits = traffic.send(200, budget=128)
    traffic.run()
    assert 0.5 * 5 < wait_at(1, visits) <= 1.5 * 5


def test_a_backlog_refuses_its_own_caller_but_not_another_nor_a_more_urgent_call():
    traffic = Traffic(5)
    traffic.send(200, prompt=256, answer=1, budget=1)
    [same], [other], [urgent] = (traffic.send(1, prompt=256, **who) for who in ({}, {"caller": "b"}, {"priority": -1}))
    traffic.run()
    assert "the limit is 5 s" in str(same.error)
    assert max(other.wait, urgent.wait) < 1.5


@pytest.mark.parametrize("full", [{"seats": 16}, {"cache_tokens": 4096}])
def test_long_answers_in_every_seat_or_block_refuse_their_own_caller_but_not_another(full):
    traffic = Traffic(5, **full)
    traffic.send(50, answer=2000, budget=2000)
    [same], [other] = (traffic.send(1, caller=caller, after=5) for caller in "ab")
    traffic.run(10)
    assert same.error
    assert other.wait < 2


@pytest.mark.parametrize("rate", [0.4 * PEAK, 10 * PEAK])
def test_the_wait_is_kept_beside_a_second_caller_who_gets_its_share(rate):
    traffic = Traffic(5)
    first, second = (traffic.send(round(30 * r), r, name, budget=128) for name, r in [("a", 10 * PEAK), ("b", rate)])
    traffic.run()
    assert wait_at(0.99, first + second) <= 1.5 * 5
    assert len(accepted(second)) >= 0.85 * min(len(second), len(accepted(first)))


def test_a_call_that_more_urgent_ones_would_keep_passing_is_refused():
    traffic = Traffic(5)
    traffic.send(300, 20, prompt=256, answer=1, budget=1)
    patient = traffic.send(100, 20, priority=50, after=8, prompt=256, answer=1, budget=1)
    traffic.run()
    assert accepted(patient) == []


def test_a_prompt_that_takes_longer_than_the_limit_is_served_when_little_is_ahead_of_it():
    traffic = Traffic(1)
    visits = traffic.send(1, prompt=8000, answer=300) + traffic.send(1, prompt=7000, answer=1, after=8)
    traffic.run()
    assert all(visit.wait > 4 for visit in visits)


def test_a_long_prompt_counts_for_what_is_left_of_it():
    traffic = Traffic(3)
    traffic.send(1, prompt=8000, answer=1)
    [early], [late] = (traffic.send(1, answer=1, after=after) for after in (1, 5))
    traffic.run()
    assert (bool(early.error), bool(late.error)) == (True, False)


def test_a_prefix_that_a_callers_prompts_share_is_not_counted_for_each():
    traffic = Traffic(5, max_waiting_tokens=100_000)
    calls = {"prompt": 2048, "prefix": 2016, "answer": 50, "budget": 50}
    traffic.send(30, 4, **calls)
    burst = traffic.send(30, after=7.5, **calls)
    traffic.run()
    assert wait_at(1, burst) < 5
    assert accepted(burst) == burst


def test_calls_are_taken_again_as_soon_as_the_load_has_gone():
    traffic = Traffic(5)
    visits = traffic.send(200, answer=1000)
    traffic.run(3)
    for visit in accepted(visits):
        traffic.end(visit)
    burst = traffic.send(30, answer=1)
    traffic.run()
    assert accepted(burst) == burst


def test_stalled_readers_are_no_reason_to_refuse():
    traffic = Traffic(1, seats=4)
    visits = traffic.send(4, answer=5000, budget=5000)
    traffic.run(2)
    for visit in visits:
        visit.tell = lambda visit: traffic._link.lease_of(visit).pause()
    [newcomer] = traffic.send(1, after=1)
    traffic.run()
    assert newcomer.wait < 1


def test_a_flood_of_refusals_costs_one_forecast():
    traffic = Traffic(5)
    traffic.send(100)
    traffic.run(0.1)
    traffic.send(500, prompt=2000)
    with mock.patch.object(waits, "Forecast", wraps=waits.Forecast) as made:
        traffic.run(0.1)
    assert made.call_count == 1


def test_a_flood_at_every_priority_costs_few_forecasts():
    traffic = Traffic(5)
    traffic.send(1000, prompt=4, answer=5000)
    traffic.run(0.1)
    for priority in range(100):
        traffic.send(1, priority=priority, prompt=2000)
    with mock.patch.object(waits, "Forecast", wraps=waits.Forecast) as made:
        traffic.run(0.1)
    assert made.call_count < 20


def test_one_stalled_step_is_soon_forgotten():
    times = StepTimes()
    for seconds in (0.2, 60):
        times.add(256, seconds)
    assert times.seconds(256) < 0.3


def test_answers_that_still_run_outweigh_the_short_ones_that_ended_first():
    assert AnswerLengths([10] * 5, []).guess(0, None, 0.5) == 10
    assert AnswerLengths([10] * 5, [50] * 50).guess(0, 200, 0.5) == 200

"""Callers, priorities and groups in the scheduler."""

import itertools
import random
import sys
from collections import Counter

import pytest

from engine.backend import BLOCK
from engine.interface import Standing
from engine.scheduler import Scheduler
from engine.sequence import Sequence
from tests.engine.test_scheduler import step

STEP = 256


class Bench:
    """A scheduler, on a clock that only the test moves, whose sequences end at set lengths."""

    def __init__(self, blocks=1024, seats=256, **options):
        self.now, self.served, self.started, self.ends = 0.0, Counter(), [], {}
        self.scheduler = Scheduler(blocks, STEP, seats, clock=lambda: self.now, **options)
        self._firsts = itertools.count()

    def add(self, caller, prompt=128, answer=128, priority=0, group=0, first=None):
        tokens = [next(self._firsts) if first is None else first] * prompt
        sequence = Sequence(tokens, standing=Standing(caller, priority, group), settled=prompt, credit=1)
        self.scheduler.add(sequence)
        self.ends[sequence] = (prompt, prompt + answer)
        return sequence

    def backlog(self, count, caller, *sizes, **options):
        return [self.add(caller, *sizes, **options) for _ in range(count)]

    def step(self, times=1):
        for _ in range(times):
            plan = step(self.scheduler)
            assert plan or not self.ends
            for sequence, count in plan.items():
                self.served[sequence.standing.caller] += count
                prompt, end = self.ends[sequence]
                if len(sequence.tokens) == prompt + 1 and sequence.computed == prompt:
                    self.started.append(sequence)
                if len(sequence.tokens) == end:
                    self.remove(sequence)
        return plan

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.ends[sequence]

    def steps_to_first_token(self, sequence):
        return next(steps for steps in range(1, 20_000) if self.step() and sequence in self.started)

    def drain(self):
        next(steps for steps in range(50_000) if not self.step())


@pytest.mark.parametrize(("count", "prompt", "answer"), [(1000, 128, 1), (1000, 20, 8), (2, 6000, 1)])
def test_another_callers_first_token_comes_in_the_next_step_despite_a_backlog_or_a_long_prompt(count, prompt, answer):
    bench = Bench()
    bench.backlog(count, "hog", prompt, answer, priority=-100)
    bench.step(5)
    assert bench.steps_to_first_token(bench.add("other", 32, priority=100)) == 1


def test_a_freed_seat_goes_to_the_caller_whose_turn_it_is():
    bench = Bench(seats=2)
    hogs = bench.backlog(50, "hog", 16, 100)
    bench.step(3)
    other = bench.add("other", 16)
    bench.step()
    bench.remove(hogs[0])
    assert list(bench.step()) == [hogs[1], other]


@pytest.mark.parametrize("limits", [{"seats": 16}, {"blocks": 256}])
def test_a_caller_with_every_seat_or_block_gives_way_without_waiting_for_its_answers_to_end(limits):
    bench = Bench(**limits)
    bench.backlog(100, "hog", 128, 2000)
    bench.step(60)
    assert bench.steps_to_first_token(bench.add("other")) <= STEP // 15 + 2


def test_a_callers_only_sequence_keeps_its_seat():
    bench = Bench(seats=2)
    for caller in "abc":
        bench.add(caller, 16, 1000)
    bench.drain()
    assert bench.scheduler.preemptions == 0


@pytest.mark.parametrize("sizes", [(1000, 16), (16, 300), (400, 400)])
def test_two_backlogs_get_equal_tokens_whatever_their_sizes_and_little_is_computed_twice(sizes):
    bench = Bench(blocks=256)
    bench.backlog(60_000 // 128, "small", 64, 64)
    bench.backlog(large := 60_000 // sum(sizes), "large", *sizes)
    while bench.served.total() < 80_000:
        bench.step()
    assert bench.served["small"] == pytest.approx(bench.served["large"], rel=0.1)
    bench.drain()
    assert bench.served.total() < 1.15 * (60_000 + large * sum(sizes))


@pytest.mark.parametrize("stays", [False, True])
def test_a_caller_saves_up_no_credit_while_it_asks_for_little_or_nothing(stays):
    bench = Bench()
    bench.add("quiet", 16, 500 if stays else 1)
    bench.backlog(400, "busy", 128, 1)
    bench.step(100)
    bench.served.clear()
    bench.backlog(100, "quiet", 128, 1)
    bench.step(20)
    assert abs(bench.served["quiet"] - bench.served["busy"]) <= STEP


def test_what_was_served_while_nobody_else_asked_is_no_debt():
    bench = Bench()
    bench.backlog(20, "early", 16, 400)
    bench.add("late", 16, 400)
    bench.step(200)
    bench.backlog(100, "late", 128, 1)
    bench.step(2)
    assert bench.steps_to_first_token(bench.add("early", 16)) <= 2


def test_a_prompt_that_needs_most_of_the_cache_is_not_starved_by_ever_new_callers():
    bench = Bench(blocks=64)
    for index in range(400):
        bench.add(f"caller {index}", 32, 10)
        if index == 20:
            long = bench.add("long", 60 * BLOCK, 1)
        bench.step()
    assert bench.started.index(long) < 30


def test_a_long_prompt_gets_on_though_a_new_caller_could_fill_every_step():
    bench = Bench()
    long = bench.add("long", 10 * STEP, 1)
    for index in range(30):
        bench.step()
        bench.add(f"caller {index}", STEP, 1)
        if len(bench.ends) > 2:
            bench.remove(list(bench.ends)[1])
    assert long in bench.started


def test_when_blocks_run_out_the_caller_with_most_gives_way():
    bench = Bench(blocks=16)
    bench.scheduler._usual_length = 0
    hogs = bench.backlog(3, "hog", 2 * BLOCK, priority=-100)
    bench.step()
    other = bench.add("other", 2)
    while not bench.scheduler.preemptions:
        bench.step()
    assert [bool(sequence.blocks) for sequence in (*hogs, other)] == [True, True, False, True]


def test_a_level_of_priority_is_worth_ten_seconds_of_waiting():
    bench, added = Bench(seats=1), {}
    for name, bench.now, priority in [("low", 0, 1), ("plain", 9, 0), ("late", 11, 0), ("urgent", 12, -1)]:
        added[bench.add("a", 16, 1, priority)] = name
    bench.drain()
    assert [added[sequence] for sequence in bench.started] == ["urgent", "plain", "low", "late"]


def test_an_urgent_prompt_interrupts_its_callers_long_one_unless_it_has_no_room():
    bench = Bench(blocks=256)
    long = bench.add("a", 3000, 1)
    bench.step()
    assert bench.steps_to_first_token(bench.add("a", 16, 1, priority=-1)) == 1
    bench.add("a", 3000, 1, priority=-1)
    assert list(bench.step()) == [long]


def test_a_request_waits_for_one_choice_of_a_group_and_not_for_all():
    bench = Bench()
    choices = bench.backlog(128, "a", 1000, 1, group=7)
    bench.step()
    other = bench.add("a", 16)
    bench.steps_to_first_token(other)
    assert bench.started == [*choices[:2], other]


def test_a_groups_choices_start_together_when_there_is_room():
    bench = Bench()
    choices = bench.backlog(8, "a", 20, group=7)
    assert list(bench.step()) == choices


def test_a_groups_first_choice_starts_first_even_if_its_credit_comes_last():
    bench = Bench()
    choices = bench.backlog(3, "a", 20, group=7)
    choices[0].credit = 0
    assert bench.scheduler.plan() == []
    choices[0].credit = 1
    assert list(bench.step()) == choices


@pytest.mark.parametrize("leaving", [0, 1])
def test_a_group_goes_on_when_a_choice_leaves_unstarted(leaving):
    bench = Bench()
    choices = bench.backlog(3, "a", 20, group=7)
    bench.remove(choices.pop(leaving))
    assert list(bench.step()) == choices


@pytest.mark.parametrize("prompt", [100, 3000])
def test_a_prompt_that_a_group_shares_is_computed_once(prompt):
    bench = Bench()
    bench.backlog(16, "a", prompt, 1, group=7, first=5)
    bench.drain()
    assert bench.served["a"] == prompt + 15 * (prompt % BLOCK)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_is_served_to_the_end_and_leaves_nothing_behind(seed):
    rng = random.Random(seed)
    bench = Bench(blocks=rng.choice([32, 100]), seats=rng.choice([1, 3, 50]), prefix_caching=rng.random() < 0.7)
    for _ in range(40):
        sizes = rng.choice([1, 16, 100, 300]), rng.choice([1, 20, 200])
        bench.add(rng.choice("aabc"), *sizes, rng.choice([0, 0, -1, 5]), rng.choice([0, 0, 1, 2]), rng.randrange(9))
        bench.now += rng.random()
        if rng.random() < 0.1:
            bench.remove(rng.choice(list(bench.ends)))
        assert len(bench.step(rng.randint(1, 9))) <= bench.scheduler.max_running
    bench.drain()
    assert (bench.scheduler.used_blocks, bench.scheduler._turns._accounts) == (0, {})


def test_planning_costs_no_more_with_a_long_queue():
    def lines_run(waiting):
        bench, lines = Bench(seats=8), itertools.count()
        bench.backlog(waiting, "a", 16)
        bench.step(2)
        tracer = sys.gettrace()
        sys.settrace(count := lambda *_: (next(lines), count)[1])
        bench.scheduler.plan()
        sys.settrace(tracer)
        return next(lines)

    assert lines_run(2000) == lines_run(20)

"""Rules that take too long for token after token are refused."""

import pytest

from actors import toil
from actors.planner import StepPlanner
from service.calls.replay import Replay, catch_up
from stopping import Format, Generation, InvalidRequest, Reason, Rules
from tests.stopping.playing import ids, model_with


def steps(monkeypatch, seconds, tokens=1):
    now = [0.0]
    monkeypatch.setattr(toil.time, "thread_time", lambda: now[0])
    counted = toil.Toil()
    for each in seconds:
        now[0] += each
        counted.took(tokens)
        counted.stop(tokens)


def test_only_slow_tokens_in_a_row_are_refused(monkeypatch):
    steps(monkeypatch, ([1] * 7 + [0.1]) * 3)
    steps(monkeypatch, [0.5] * 20, tokens=4)
    with pytest.raises(InvalidRequest, match="8 times in a row"):
        steps(monkeypatch, [0.3] * 8)


def test_an_output_has_a_fixed_time_and_some_more_for_each_token(monkeypatch):
    steps(monkeypatch, [0.1] * 299 + [0.0005] * 10_000)
    with pytest.raises(InvalidRequest, match="over 30 s of CPU"):
        steps(monkeypatch, [0.1] * 305)


@pytest.mark.parametrize("limit", ["MOST_SECONDS_A_TOKEN", "MOST_SECONDS"])
def test_a_live_generation_is_held_to_the_limits(monkeypatch, limit):
    monkeypatch.setattr(toil, limit, -1)
    planner = StepPlanner(Generation(model_with(), Rules(), [9]), None, False, True, toil.Toil())
    with pytest.raises(InvalidRequest, match="simplify"):
        [planner.plan(None, 0, False) for _ in range(8)]


def test_a_replay_is_held_to_the_limit(monkeypatch):
    monkeypatch.setattr(toil, "MOST_SECONDS_A_TOKEN", -1)
    monkeypatch.setattr("service.calls.replay.CHECK_EVERY", 0)
    model = model_with()
    generation = Generation(model, Rules(format=Format("grammar", 'start: s\ns: s s | "a"')), [9])
    with pytest.raises(InvalidRequest, match="only one way to read"):
        catch_up(generation, Replay(ids(model, [b"a"] * 20), 0, 0, (), Reason.CANCELLED))

"""Rules that take too long for token after token are refused."""

import pytest

from actors import toil
from service.calls.replay import Replay, catch_up
from stopping import Format, Generation, InvalidRequest, Reason, Rules
from tests.stopping.playing import ids, model_with


def steps(monkeypatch, seconds, tokens=1):
    now = [0.0]
    monkeypatch.setattr(toil.time, "thread_time", lambda: now[0])
    counted = toil.Toil()
    for each in seconds:
        now[0] += each
        counted.stop(tokens)


def test_only_slow_tokens_in_a_row_are_refused(monkeypatch):
    steps(monkeypatch, ([5] * 7 + [0.1]) * 3)
    steps(monkeypatch, [0.5] * 20, tokens=4)
    with pytest.raises(InvalidRequest, match="8 times in a row"):
        steps(monkeypatch, [0.3] * 8)


def test_a_replay_is_held_to_the_limit(monkeypatch):
    monkeypatch.setattr(toil, "MOST_SECONDS_A_TOKEN", -1)
    model = model_with()
    generation = Generation(model, Rules(format=Format("grammar", 'start: s\ns: s s | "a"')), [9])
    with pytest.raises(InvalidRequest, match="only one way to read"):
        catch_up(generation, Replay(ids(model, [b"a"] * 20), 0, 0, (), Reason.CANCELLED))

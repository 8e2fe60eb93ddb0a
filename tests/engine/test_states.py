"""What a hybrid model is spared. That its answers are right is shown by the simulation and by the families' tests."""

import random

import numpy as np
import pytest

from engine.backend import BLOCK
from engine.choosing import NOT_FINITE
from engine.core import Engine
from engine.interface import Failed
from engine.scheduler import Scheduler
from engine.states import States
from tests.actors.toy import PIECES, POISON, ToyHybrid
from tests.engine.driving import FREE, GREEDY, UNSCORED, generate, tokens_of

CONTEXT = 400


def hybrid(slots=16, idle_snapshots=16, blocks=128, prefix_caching=True):
    backend = ToyHybrid()
    backend.allocate(blocks, slots)
    return Engine(backend, Scheduler(blocks, 64, 8, prefix_caching, states=States(slots, idle_snapshots)), CONTEXT)


def text(count, seed=0):
    return random.Random(seed).choices(range(POISON + 1, len(PIECES)), k=count)


def rows_for(engine, prompt, count=1):
    """How many rows the answer took, which it says were cached, and the answer."""
    before = engine.backend.rows
    (outputs,) = generate(engine, [prompt], count)
    return engine.backend.rows - before, outputs[0].cached, tokens_of(outputs)


def test_a_next_turn_that_repeats_the_answer_starts_at_its_last_block():
    engine, prompt = hybrid(), text(70)
    *_, answer = rows_for(engine, prompt, 60)
    assert rows_for(engine, prompt + answer + text(9, 1))[:2] == (11, 128)


@pytest.mark.parametrize("length", range(96, 112))
def test_a_next_turn_that_drops_the_trace_starts_near_the_end_of_the_prompt(length):
    engine, prompt = hybrid(), text(length)
    rows_for(engine, [*prompt, 2, 2, 2, 2], 80)
    _, cached, _ = rows_for(engine, [*prompt, 3, *text(20, 1)])
    assert length - 20 <= cached <= length


def test_a_shared_system_prompt_is_reused_from_the_third_request():
    engine, system = hybrid(), text(100)
    assert [rows_for(engine, system + text(80, seed))[1] for seed in (1, 2, 3)][2] == 96


def step_with(engine, position, **grant):
    before = engine.backend.rows
    engine.grant(0, position, (FREE,) * (1 + len(grant.get("draft", ()))), **grant)
    (output,) = engine.step()
    return engine.backend.rows - before, list(output.tokens)


@pytest.mark.parametrize("right", range(4))
def test_a_draft_costs_a_second_pass_only_over_what_was_accepted_of_a_wrong_one(right):
    prompt, engine = text(20), hybrid()
    *_, answer = rows_for(hybrid(), prompt, 8)
    engine.admit(0, prompt, 20, GREEDY, UNSCORED)
    step_with(engine, 20)
    draft = answer[1 : 1 + right] + [2 if answer[1 + right] != 2 else 3] * (3 - right)
    assert step_with(engine, 21, draft=tuple(draft)) == (4, answer[1 : 2 + right])
    assert step_with(engine, 22 + right) == (1 + right % 3, [answer[2 + right]])


def test_a_token_that_is_taken_back_costs_no_more_than_two_blocks():
    engine, prompt = hybrid(), text(20)
    engine.admit(0, prompt, 20, GREEDY, UNSCORED)
    for position in range(20, 120):
        _, tokens = step_with(engine, position)
        rows, again = step_with(engine, position)
        assert again == tokens
        assert rows <= 2 * BLOCK


def test_old_snapshots_make_way_before_fresh_slots_are_touched():
    engine = hybrid(slots=100, idle_snapshots=6)
    for seed in range(30):
        rows_for(engine, text(60, seed), 40)
    assert sum(state is not None for state in engine.backend.states) <= 12


def test_without_prefix_caching_no_snapshot_outlasts_its_request():
    engine = hybrid(slots=100, idle_snapshots=100, prefix_caching=False)
    for seed in range(10):
        rows_for(engine, text(60, seed), 40)
    assert sum(state is not None for state in engine.backend.states) <= 5


def test_no_later_request_starts_from_a_state_that_was_not_finite(monkeypatch):
    engine, prompt = hybrid(), text(100)
    engine.admit(0, prompt, 100, GREEDY, UNSCORED)
    engine.grant(0, 100, (FREE,))
    engine.step()
    engine.backend.states = ["spoiled" if state else None for state in engine.backend.states]
    with monkeypatch.context() as patch:
        patch.setattr(engine.backend, "forward", lambda chunks: np.full((1, len(PIECES)), np.nan))
        assert engine.step() == [Failed(0, NOT_FINITE)]
    assert [rows_for(engine, prompt[:length])[1] for length in (100, 70, 70)] == [0, 64, 64]


def test_two_slots_are_enough_for_a_crowd():
    prompts = [text(40, seed) for seed in range(5)]
    want = [tokens_of(outputs) for outputs in generate(hybrid(slots=64), prompts, 30)]
    assert [tokens_of(outputs) for outputs in generate(hybrid(slots=2), prompts, 30)] == want

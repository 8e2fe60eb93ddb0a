"""Steers, ends from outside, loops, and the bias on end tokens."""

import json
import random

import pytest

from stopping import EosRamp, Format, Generation, InvalidRequest, Reason, Repetition, Rules, Steer
from tests.stopping.playing import ids, model_with, play

MODEL = model_with()
NUMBERS = Format("json_schema", '{"type": "array", "items": {"type": "integer"}}')


@pytest.mark.parametrize(("budget", "text"), [(0, "ab"), (2, "ab"), (3, "abc"), (5, "abcde")])
def test_a_steered_budget_replaces_the_first(budget, text):
    played = play("a|b|c|d|e|f", max_tokens=4, events={2: Steer(max_tokens=budget)})
    assert (played.text, played.finish.reason) == (text, Reason.MAX_TOKENS)


@pytest.mark.parametrize(("stop", "text"), [("d", "abc"), ("bc", "ab"), ("ab", "abcd")])
def test_an_added_stop_holds_from_the_next_token_and_takes_nothing_back(stop, text):
    assert play("a|b|c|d", events={2: Steer(add_stop_strings=(stop,))}).text == text


def test_adding_a_stop_keeps_the_partial_matches_of_the_others():
    events = {3: Steer(add_stop_strings=("zzz",))}
    assert play("x|a|<user>|b", stop_strings=("a<user>b",), events=dict(events)).text == "x"
    assert play("x|a|b|;", stop_patterns=("a[^;]*;",), events=dict(events)).text == "x"


def test_an_invalid_steer_is_refused_by_name():
    with pytest.raises(InvalidRequest, match=r"steer\.add_stop_strings\[0\]"):
        play("a|b", events={1: Steer(add_stop_strings=("",))})


def test_wrap_up_closes_a_format():
    played = play("[|1|,|2|,|3|]", format=NUMBERS, events={4: Steer(wrap_up=True)})
    assert (json.loads(played.text), played.finish.reason, played.finish.landed) == ([1, 2], Reason.CANCELLED, True)


def test_a_budget_lowered_past_saving_leaves_the_format_open_and_says_so():
    played = play("[|1|,|2|]", format=NUMBERS, events={3: Steer(max_tokens=4)})
    assert (played.text, played.finish.landed) == ("[1,2", False)


@pytest.mark.parametrize("reason", [Reason.TIME, Reason.CANCELLED])
def test_an_end_from_outside_releases_held_text_but_not_half_a_character(reason):
    played = play(b"a|#\xe7|b", stop_strings=("##",), events={2: reason})
    assert (played.text, played.finish.reason, played.finish.snapshot) == ("a#", reason, None)


def test_shutdown_keeps_held_text_back():
    played = play("a|#|b", stop_strings=("##",), events={2: Reason.SHUTDOWN})
    assert (played.text, played.finish.held_text, len(played.finish.snapshot.tokens)) == ("a", "#", 2)


def test_a_loop_ends_at_the_first_token_that_completes_it():
    rng = random.Random(0)
    for _ in range(300):
        tokens, most, times = rng.choices([70, 71, 72], k=25), rng.randint(1, 4), rng.randint(2, 4)
        loops = (
            end
            for end in range(1, 26)
            for period in range(1, most + 1)
            if period * times <= end and tokens[:end][-period * times :] == tokens[:end][-period:] * times
        )
        generation = Generation(MODEL, Rules(repetition=Repetition(max_period=most, repeats=times)), tokens)
        progress, end = generation.advance(tokens), next(loops, None)
        assert (len(progress.text), progress.finish and progress.finish.reason) == (
            end or 25,
            end and Reason.REPETITION,
        )


def test_the_ramp_adds_to_the_bias_and_keeps_rising_past_its_target():
    rules = Rules(eos_bias=-1, eos_ramp=EosRamp(start_tokens=2, target_tokens=4, bias=6))
    generation, biases = Generation(MODEL, rules, [9]), []
    for _ in range(6):
        biases.append(dict(generation.constraint().bias))
        generation.advance([70])
    assert biases == [dict.fromkeys(MODEL.end_tokens, bias) for bias in (-1, -1, -1, 2, 5, 8)]


def test_min_tokens_masks_end_and_stop_tokens_and_then_lets_go():
    generation = Generation(MODEL, Rules(min_tokens=2, stop_token_ids=(70,), max_tokens=9), [9])
    generation.advance([71])
    assert (generation.constraint().banned, generation.free_run()) == ((0, 1, 2, 70), 1)
    generation.advance([71])
    assert (generation.constraint().banned, generation.free_run()) == ((), 7)


def test_a_completed_format_overrides_min_tokens():
    assert play("[|]", format=NUMBERS, min_tokens=9).finish.reason is Reason.FORMAT_COMPLETE


def test_a_draft_carries_the_very_constraints_that_its_tokens_would_meet():
    rules = Rules(format=Format("regex", "abcdefg"), min_tokens=2, eos_ramp=EosRamp(target_tokens=3, bias=3))
    generation = Generation(MODEL, rules, [9])
    draft, constraints = generation.look_ahead((), 4)
    assert draft == ids(MODEL, [b"a", b"b", b"c", b"d"])
    for token, constraint in zip(draft, constraints[1:], strict=True):
        generation.advance([token])
        assert generation.constraint() == constraint

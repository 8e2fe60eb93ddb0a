"""`land_on_time` with no clock: the test says what the time allows."""

import json
import random
import re
from dataclasses import replace
from typing import NamedTuple

import jsonschema
import pytest

from stopping import Format, Generation, InvalidRequest, Reason, Reasoning, Repetition, Rules, Steer
from tests.stopping.playing import drive, ids, model_with, scripted, split
from tests.stopping.test_combinations import cases, compiled

PROSE = "One| two.| Three| four.| Fi|ve| si|x| seven."
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
AS_PERSON = Format("json_schema", json.dumps(PERSON | {"required": ["name", "age"]}))
ADA = '{"|name|":"|A|da|","|age|":|3|6|}'
THINKING = Reasoning(open="<think>", close="</think>")


class Time(NamedTuple):
    tokens: int


UP, NEAR, FAR = Time(0), Time(5), Time(1000)


class Timed(Generation):
    """Takes a `Time` among `drive`'s events."""

    def end(self, event):
        return self.time_allows(event.tokens) if isinstance(event, Time) else super().end(event)


def begin(script, resume=None, **rules):
    model = model_with(split(script))
    generation = Timed(model, Rules(**{"land_on_time": True} | rules), ids(model, [b"_"]), resume=resume)
    return generation, scripted(model, split(script))


def play(script, events, **rules):
    return drive(*begin(script, **rules), dict(events))


def ending(played):
    return played.text, played.finish.reason, played.finish.landed


@pytest.mark.parametrize(
    ("at", "text", "landed"),
    [
        (0, "", False),
        (1, "One", False),
        (3, "One two.", True),
        (4, "One two.", True),
        (8, "One two. Three four.", True),
    ],
)
def test_prose_goes_back_to_its_last_sentence_end(at, text, landed):
    assert ending(play(PROSE, {at: UP})) == (text, Reason.TIME, landed)


def test_prose_that_ends_in_time_is_whole_however_near_the_end_seemed():
    played = play(PROSE, {0: Time(1)})
    assert ending(played) == (PROSE.replace("|", ""), Reason.EOS, False)


def test_far_from_the_end_only_a_word_is_held_and_near_it_a_sentence():
    played = play(PROSE, {0: FAR, 5: NEAR, 6: FAR})
    assert played.shown[1:5] == ["One", "One two.", "One two.", "One two. Three four."]
    assert set(played.shown[4:9]) == {"One two. Three four."}
    assert play(PROSE, {0: FAR}).shown[7] == "One two. Three four. Five"


def test_with_no_sentence_end_left_to_go_back_to_prose_ends_on_a_word_and_has_not_landed():
    assert ending(play(PROSE, {0: FAR, 7: UP})) == ("One two. Three four. Five", Reason.TIME, False)
    assert ending(play("Ask| Dr.| Smi|th", {3: UP})) == ("Ask Dr.", Reason.TIME, False)


def test_land_within_is_how_far_prose_may_go_back():
    assert ending(play(PROSE, {7: UP}, land_within=3)) == ("One two. Three four.", Reason.TIME, True)
    assert ending(play(PROSE, {7: UP}, land_within=2)) == ("One two. Three four. Five", Reason.TIME, False)


def test_text_without_spaces_is_not_taken_for_one_word():
    assert play("a| |" + "好|" * 50, {45: UP}).text == "a " + "好" * 43
    assert ending(play("好|。|很|好", {3: UP})) == ("好。", Reason.TIME, True)


def test_no_sentence_within_min_tokens_is_landed_on():
    assert ending(play("One.| Two| thr|ee", {3: UP}, min_tokens=2)) == ("One. Two", Reason.TIME, False)


@pytest.mark.parametrize(
    ("rules", "events"),
    [
        ({"max_tokens": 7}, {}),
        ({"stop_strings": ["ix"]}, {}),
        ({}, {7: Reason.CANCELLED}),
        ({}, {3: Steer(wrap_up=True)}),
    ],
)
def test_any_other_end_gives_what_it_would_without_the_option(rules, events):
    assert play(PROSE, events, **rules) == play(PROSE, events, **rules, land_on_time=False)


def test_a_shutdown_keeps_the_sentence_back_so_that_the_next_call_can_still_land():
    played = play(PROSE, {7: Reason.SHUTDOWN})
    assert (played.text, played.finish.held_text) == ("One two. Three four.", " Five si")
    drive(*begin(PROSE, played.finish.snapshot), {8: UP}, played)
    assert ending(played) == ("One two. Three four.", Reason.TIME, True)


@pytest.mark.parametrize(
    ("at", "document", "pointer"),
    [(0, {"name": "", "age": 0}, ""), (4, {"name": "A", "age": 0}, "/name"), (9, {"name": "Ada", "age": 3}, "/age")],
)
def test_a_document_is_closed_with_no_choice_of_the_models(at, document, pointer):
    played = play(ADA, {at: UP}, format=AS_PERSON)
    finish = played.finish
    assert (json.loads(played.text), finish.cut_pointer) == (document, pointer)
    assert (finish.reason, finish.truncated, finish.landed) == (Reason.TIME, True, True)


def test_a_document_that_ends_in_time_is_untouched():
    assert play(ADA, {0: Time(1)}, format=AS_PERSON) == play(ADA, {}, format=AS_PERSON, land_on_time=False)


def test_a_closing_plan_is_no_loop():
    zeros = Format("regex", "a0{9}")
    played = play("a", {1: UP}, format=zeros, repetition=Repetition(max_period=1, repeats=3))
    assert ending(played) == ("a000000000", Reason.TIME, True)


def test_a_closing_that_a_shutdown_interrupts_still_ends_for_time():
    played = play(ADA, {4: UP, 6: Reason.SHUTDOWN}, format=AS_PERSON)
    drive(*begin(ADA, played.finish.snapshot, format=AS_PERSON, land_on_time=False), {}, played)
    assert (json.loads(played.text), *ending(played)[1:]) == ({"name": "A", "age": 0}, Reason.TIME, True)


def test_a_trace_closes_while_there_is_time_for_the_reserve():
    script, reasoning = "<think>|a|b|c|</think>|Yes.", replace(THINKING, answer_reserve=4)
    assert play(script, {2: Time(5)}, reasoning=reasoning).reasoning_text == "abc"
    played = play("<think>|a|b|c|Yes.", {2: Time(5), 3: Time(4)}, reasoning=reasoning)
    assert (played.reasoning_text, played.finish.reasoning_cut, played.finish.reasoning_open) == ("ab", True, False)


def test_with_no_reserve_time_may_end_in_the_trace_and_says_so():
    played = play("<think>|a|b|c", {2: Time(1), 3: UP}, reasoning=THINKING)
    assert (*ending(played), played.finish.reasoning_open) == ("", Reason.TIME, False, True)


@pytest.mark.parametrize(
    ("rules", "obstacle"),
    [
        ({"resumable": True}, "resumable"),
        ({"format": replace(AS_PERSON, no_landing=True)}, "format.no_landing"),
        ({"format": Format("grammar", "start: /.+/")}, "format.grammar"),
    ],
)
def test_what_rules_out_landing_is_warned_of_and_time_cuts_as_ever(rules, obstacle):
    assert f"{obstacle} switches off stopping.land_on_time" in begin(ADA, **rules)[0].warnings
    assert play(ADA, {4: UP}, **rules) == play(ADA, {4: Reason.TIME}, **rules, land_on_time=False)


@pytest.mark.parametrize("wrong", [-1, 2.5, None])
def test_time_is_given_in_whole_tokens(wrong):
    with pytest.raises(InvalidRequest, match="time_allows"):
        begin(PROSE)[0].time_allows(wrong)


def test_whenever_time_runs_out_the_output_ends_cleanly_with_no_further_choice():
    landed = {True: 0, False: 0}
    for case in cases(range(400)):
        rng, rules = random.Random(case.seed), replace(case.rules, land_on_time=True)
        up, format = rng.randrange(12), rules.format
        generation = Timed(case.model, rules, case.prompt, compiled=compiled(rules.stop_patterns, format))

        def choose(position, constraint, case=case, up=up):
            assert position < up, case
            return case.choose(position, constraint)

        steers = {at: steer for at, steer in case.steers.items() if at != up}
        played = drive(generation, choose, steers | {up: UP})
        finish, whole = played.finish, drive(case.begin(), case.choose, steers)
        landed[bool(format)] += finish.landed and finish.reason is Reason.TIME
        if len(whole.tokens) < up:
            assert played == whole, case
        elif not format:
            assert played.tokens == whole.tokens[:up], case
        elif format.kind == "regex":
            assert re.fullmatch(format.source, played.text), (case, played)
        else:
            jsonschema.validate(json.loads(played.text), json.loads(format.source))
        assert not format or finish.landed == finish.truncated, case
    assert min(landed.values()) > 3

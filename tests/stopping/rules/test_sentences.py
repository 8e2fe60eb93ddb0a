import random

import pytest

from stopping import Reason, Steer
from tests.stopping.playing import play, split_anywhere

# The output lands at the ¶.
TEXTS = [
    "It works.¶ Next one. More",
    "Really?¶ Yes",
    "Stop!¶\nNow",
    "Pi is 3.14 or so.¶ Next",
    "It is 42.¶ Next",
    "The answer is: 42.¶ Next",
    "What is it, you ask: 7.¶ Next",
    "It was in 1999.¶ Next",
    "It costs $3.50.¶ Next",
    "See example.com.¶ Next",
    "So did I.¶ Next",
    "It is 20 °C.¶ Next",
    "The answer is no.¶ Next",
    "Dr. Smith met Mrs. Jones, e.g. at 5 p.m. in the U.S. today.¶ Next",
    "J. R. Tolkien wrote it.¶ Next",
    "Plan B. Then a doubtful full stop waits.¶ Next",
    "1. Mix\n2. Bake\n  10. Eat\niv. Rest\nb. Sleep.¶ Next",
    "Steps: 1. Mix 2. Bake 3. Eat until 9.¶ Next",
    "Steps: 1. Mix; 2. Bake.¶ Next",
    'He said "go."¶ Next',
    "(It is “done.”)¶ Next",
    "終わりです。¶次",
    "本当？¶はい",
]


@pytest.mark.parametrize("marked", TEXTS)
def test_the_output_lands_on_the_first_real_sentence_end_however_it_is_split(marked):
    rng = random.Random(0)
    for _ in range(5):
        played = play(split_anywhere(marked.replace("¶", "").encode(), rng), max_tokens=200, land_within=200)
        assert played.text == marked.partition("¶")[0]
        assert (played.finish.reason, played.finish.landed) == (Reason.MAX_TOKENS, True)


def test_a_sentence_end_before_the_last_tokens_ends_nothing():
    played = play("A|a.| B|b.| C|c.| D|d", max_tokens=7, land_within=3)
    assert (played.text, played.finish.completion_tokens) == ("Aa. Bb.", 5)


def test_with_no_sentence_end_the_output_is_cut_as_usual():
    played = play("aa| bb| cc.| dd", max_tokens=3, land_within=3)
    assert (played.text, played.finish.landed) == ("aa bb cc.", False)


def test_landing_near_the_context_has_that_as_its_reason():
    finish = play("aa.| bb| cc| dd", context=4, land_within=3).finish
    assert (finish.reason, finish.landed) == (Reason.CONTEXT, True)


def test_a_stop_comes_before_a_landing():
    assert play("aa.| #", max_tokens=3, land_within=3, stop_strings=("#",)).finish.reason is Reason.STOP_STRING


def test_landing_waits_for_min_tokens():
    assert play("aa.| bb.| cc.| dd", max_tokens=9, land_within=9, min_tokens=2).text == "aa. bb."


def test_wrap_up_ends_at_the_next_sentence_end():
    played = play("aa.| bb| cc.| dd", events={2: Steer(wrap_up=True)})
    assert (played.text, played.finish.reason, played.finish.landed) == ("aa. bb cc.", Reason.CANCELLED, True)

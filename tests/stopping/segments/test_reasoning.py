import random
from dataclasses import replace

import pytest

from stopping import Format, Generation, Reason, Reasoning, Rules, Steer
from tests.stopping.playing import drive, ids, model_with, play, scripted, split, split_anywhere

MARKERS = (b"<think>", b"</think>")


def think(script, budget=None, reserve=0, close="</think>", **rules):
    reasoning = Reasoning(open="<think>", close=close, max_tokens=budget, answer_reserve=reserve)
    return play(script, reasoning=reasoning, **rules)


@pytest.mark.parametrize(
    ("said", "trace", "answer"),
    [
        ("<think>é # </thin</think>yes # no", "é # </thin", "yes "),
        (" \n<think>a</think>b<think>c</think>", "a", "b<think>c</think>"),
        ("a<think>b</think>c", "", "a<think>b</think>c"),
        (" <thin air", "", " <thin air"),
        (" <thin", "", " <thin"),
        ("<think></think>", "", ""),
        ("<think>never closed </th", "never closed </th", ""),
    ],
)
def test_trace_and_answer_part_the_same_way_under_any_split(said, trace, answer):
    rng = random.Random(0)
    for _ in range(25):
        played = think(split_anywhere(said.encode(), rng), stop_strings=("#",))
        assert (played.reasoning_text, played.text) == (trace, answer)
        assert played.finish.reasoning_open == ("never" in said)


@pytest.mark.parametrize("special", [(), MARKERS])
@pytest.mark.parametrize(
    ("prompt", "script", "trace", "answer"),
    [
        pytest.param("<assistant>|\n", "<think>|a|b|</think>|c", "ab", "c", id="Qwen3"),
        pytest.param("<think>|\n\n|</think>|\n\n", "a|b", "", "ab", id="Qwen3, thinking off"),
        pytest.param("<assistant>|<think>|\n", "a|b|</think>|c", "ab", "c", id="DeepSeek-R1"),
        pytest.param("<think>|x|</think>|y|<assistant>", "<think>|a|</think>|c", "a", "c", id="a later turn"),
    ],
)
def test_the_prompts_tail_says_where_the_output_starts(special, prompt, script, trace, answer):
    played = think(script, prompt=prompt, special=special)
    assert (played.reasoning_text, played.text, played.finish.reasoning_tokens) == (trace, answer, len(trace))


@pytest.mark.parametrize("special", [(), MARKERS])
def test_the_close_marker_is_fed_when_the_thinking_budget_is_spent(special):
    played = think("<think>|a|b|c|d|<eos>|</think>", budget=2, special=special)
    assert (played.reasoning_text, played.text) == ("ab", "d")
    assert (played.finish.reasoning_cut, played.finish.reasoning_tokens, played.finish.completion_tokens) == (
        True,
        2,
        6,
    )


def test_the_answer_gets_exactly_its_reserve():
    played = think("<think>|a|b|c|d|e|f|g|</think>", reserve=3, max_tokens=7)
    assert (played.reasoning_text, played.text) == ("ab", "def")


def test_a_marker_that_the_model_has_begun_is_finished_and_not_repeated():
    played = think("a|<|/|?|?|x", prompt="<think>", close="</t>", budget=3)
    assert (played.reasoning_text, played.text) == ("a", "x")


def test_half_of_a_fed_marker_is_neither_shown_nor_counted_as_reasoning():
    played = think("a|b|c|d", prompt="<think>", budget=1, max_tokens=4)
    assert (played.reasoning_text, played.finish.reasoning_tokens, played.finish.reasoning_open) == ("a", 1, True)


def test_a_marker_that_overlaps_itself_leaves_nothing_in_the_answer():
    played = think("a#|?|x|<eos>|##", prompt="<think>", close="##", budget=1)
    assert (played.reasoning_text, played.text) == ("a", "x")


@pytest.mark.parametrize("special", [(), MARKERS])
def test_half_a_character_at_the_cut_stays_in_the_trace(special):
    played = think(b"a|\xe7|?|b|<eos>|</think>", prompt="<think>", budget=2, special=special)
    assert (played.reasoning_text, played.text) == ("a\ufffd", "b")


def test_a_stop_in_leading_white_space_counts_once_no_marker_follows():
    assert think("\n|<think>|a|</think>|b", stop_strings=("\n",)).text == "b"
    assert think("\n|b", stop_strings=("\n",)).finish.reason is Reason.STOP_STRING
    assert think("\n|<eos>", stop_strings=("\n",)).finish.reason is Reason.STOP_STRING


def test_a_stop_within_min_tokens_stays_text_though_it_waited_for_a_marker():
    assert think("\n|a|\n|b", stop_strings=("\n",), min_tokens=1).text == "\na"


def test_wrap_up_closes_the_reasoning_and_then_lands_the_answer():
    played = think("aa.| bb|?|cc.| dd|</think>", prompt="<think>", events={2: Steer(wrap_up=True)})
    assert (played.reasoning_text, played.text, played.finish.landed) == ("aa. bb", "cc.", True)


@pytest.mark.parametrize(
    ("close", "script", "special"),
    [
        ("</think>", b"a|</think|>junk", ()),
        ("t▷", b"a|t\xe2|\x96\xb7junk", ()),
        ("</think>j", b"a|</think>|junk", MARKERS),
    ],
)
def test_a_token_that_runs_past_the_marker_cannot_break_the_format(close, script, special):
    played = think(script, prompt="<think>", close=close, special=special, format=Format("regex", "[0-9]"))
    assert played.text.isdigit()


def test_a_format_is_not_met_by_half_an_open_marker():
    played = think("<|t", format=Format("regex", "[0-9]*"), events={1: Steer(wrap_up=True)})
    assert (played.text, played.finish.landed) == ("", True)


def test_a_marker_for_which_the_format_left_no_room_is_still_plain_text_after_a_resume():
    model = model_with(MARKERS)
    rules = Rules(
        max_tokens=2, format=Format("regex", "<think>a"), reasoning=Reasoning(open="<think>", close="</think>")
    )
    choose = scripted(model, [b"<think>", b"a"])
    played = drive(Generation(model, rules, [9]), choose, {1: Reason.SHUTDOWN})
    resumed = Generation(model, replace(rules, max_tokens=1), [9], resume=played.finish.snapshot)
    assert drive(resumed, choose, played=played).text == "<think>a"


def test_a_prompt_that_ends_inside_a_trace_can_say_so():
    played = play(
        "me|</think>|4", prompt="Let ", reasoning=Reasoning(open="<think>", close="</think>", already_open=True)
    )
    assert (played.reasoning_text, played.text) == ("me", "4")


@pytest.mark.parametrize(
    "rules", [{}, {"resumable": True}, {"format": Format("regex", "[0-9]")}, {"stop_token_ids": (0,)}], ids=str
)
def test_an_end_token_closes_a_trace_that_has_an_answer_reserved(rules):
    played = think("<think>|one|<eos>|7|<eos>|</think>", reserve=5, **rules)
    assert (played.reasoning_text, played.text, played.finish.reasoning_cut) == ("one", "7", True)
    assert not played.finish.truncated


@pytest.mark.parametrize(
    ("script", "rules", "reason"),
    [
        ("<think>|one|<eos>", {"budget": 5}, Reason.EOS),
        ("<think>|one|<user>", {"reserve": 5, "stop_token_ids": (3,)}, Reason.STOP_TOKEN),
    ],
)
def test_a_trace_with_only_a_budget_or_that_meets_a_stop_token_ends_unanswered(script, rules, reason):
    finish = think(script, **rules).finish
    assert (finish.reason, finish.reasoning_open, finish.reasoning_cut) == (reason, True, False)


@pytest.mark.parametrize(
    ("said", "limits", "rules", "run"),
    [
        ("", {}, {}, 1),
        ("a", {}, {}, 19),
        ("<think>|a|</think>", {"max_tokens": 2, "answer_reserve": 3}, {}, 17),
        ("<think>|a", {}, {}, 18),
        ("<think>|a", {"max_tokens": 5}, {}, 4),
        ("<think>|a", {"answer_reserve": 5}, {}, 12),
        ("<think>|a", {}, {"format": Format("regex", "12")}, 15),
        ("<think>|a|</think>", {}, {"format": Format("regex", "12")}, 1),
        ("<think>|a", {}, {"min_tokens": 5}, 1),
    ],
)
def test_a_free_run_lasts_until_the_segment_must_end(said, limits, rules, run):
    model, reasoning = model_with(MARKERS), Reasoning(open="<think>", close="</think>", **limits)
    generation = Generation(model, Rules(max_tokens=20, reasoning=reasoning, **rules), [70])
    generation.advance(ids(model, split(said)))
    assert generation.free_run() == run

"""The white space that opens an answer after a trace: no stop matches it, and a format passes over it."""

import json
import random
from dataclasses import replace

import pytest

from stopping import Format, Generation, InvalidRequest, Reason, Reasoning, Rules, Snapshot, Steer
from stopping.segments.gap import LONGEST_GAP
from tests.stopping.playing import Played, drive, ids, model_with, play, scripted, split, split_anywhere

THINKS = Reasoning(open="<think>", close="</think>")
YES_NO = Format("regex", "yes|no")
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}


def after_trace(script, **rules):
    return play(script, prompt="<think>", reasoning=THINKS, **rules)


@pytest.mark.parametrize(
    ("answer", "rules", "text"),
    [
        ("\n\nParis\nMore", {"stop_strings": ("\n",)}, "\n\nParis"),
        ("\n\nParis\nMore", {"stop_strings": ("\n",), "include_stop": True}, "\n\nParis\n"),
        (" \u3000a b", {"stop_patterns": (r"[\s\x{3000}]",)}, " \u3000a"),
        ("\n\n# a\n# b", {"stop_strings": ("\n#",)}, "\n\n# a"),
        ("\n\n# a\n# b", {"stop_patterns": (r"\n+#",)}, "\n\n# a"),
        ("\n\nUser: a", {"stop_strings": ("User:",)}, "\n\n"),
    ],
)
def test_stops_begin_at_the_answers_first_text_under_any_split(answer, rules, text):
    rng = random.Random(0)
    for _ in range(20):
        played = after_trace(split_anywhere(f"hm</think>{answer}".encode(), rng), **rules)
        assert (played.text, played.finish.reason.name[:4]) == (text, "STOP")


def test_a_steered_stop_does_not_reach_back_into_the_white_space():
    for position in (1, 2, 3):
        played = after_trace("</think>|\n|\n|a|\n|a", events={position: Steer(add_stop_strings=("\na",))})
        assert played.text == "\n\na"


def test_a_special_token_does_not_end_the_white_space_and_can_be_a_stop_in_it():
    assert after_trace("</think>|\n|<user>|\n|a|\n", stop_strings=("\n",)).text == "\n\na"
    assert after_trace("</think>|\n|<user>|a", stop_strings=("<user>",)).text == "\n"


def test_the_white_space_is_not_held_back():
    assert after_trace("</think>|\n|a", stop_strings=("\nUser:",)).shown[2] == "\n"


@pytest.mark.parametrize(("rules", "text"), [({"stop_strings": ("\n",)}, "\nyes"), ({"format": YES_NO}, "yes")])
def test_a_prompt_that_ends_in_the_close_marker_has_had_its_trace(rules, text):
    assert play("\n|yes|\n", prompt="<think>|</think>", reasoning=THINKS, **rules).text == text


@pytest.mark.parametrize(
    ("format", "answer", "text"),
    [
        (YES_NO, "\n\n yes", "yes"),
        (Format("grammar", 'start: "yes" | "no"'), "\n\nyes", "yes"),
        (Format("json_schema", json.dumps(PERSON)), '\r\n\t{"name":"é"}', '{"name":"é"}'),
        (Format("regex", "é+!"), " éé!", "éé!"),
        # These may begin with white space, and take only what they need.
        (Format("regex", "[^.]{5}"), "\n\nParis", "Paris"),
        (Format("regex", r"\s*yes"), "\n\nyes", "yes"),
        (Format("regex", " yes|no"), "\n\n yes", " yes"),
        (Format("regex", r"\n {2}x"), "\n\n  x", "\n  x"),
    ],
)
def test_a_format_passes_over_it_and_changes_no_token_under_any_split(format, answer, text):
    rng = random.Random(0)
    for _ in range(15):
        script = split_anywhere(f"hm</think>{answer}".encode(), rng)
        played = after_trace(script, format=format)
        assert (played.reasoning_text, played.text, played.finish.truncated) == ("hm", text, False)
        assert played.tokens[: len(script)] == ids(model_with([*script, b"<think>"]), script)


@pytest.mark.parametrize("script", ["\n|<think>|hm|</think>|yes", "\n<think>hm</think>\nyes", "<think>hm</think>|yes"])
@pytest.mark.parametrize("regex", ["yes|no", r"[\s\S]{3}"])
def test_a_format_lets_the_trace_open_after_white_space_or_close_in_the_same_token(script, regex):
    played = play(script, reasoning=THINKS, format=Format("regex", regex))
    assert (played.reasoning_text, played.text) == ("hm", "yes")


def test_with_no_trace_a_format_keeps_the_white_space_that_it_allows():
    assert play(" |a", reasoning=THINKS, format=Format("regex", " ?a")).text == " a"
    assert play("\n| |a", reasoning=THINKS, format=Format("regex", " ?a")).text == " a"


def test_a_token_whose_text_only_begins_well_is_cut_down_and_counted():
    played = after_trace("</think>| yellow|e|s", format=YES_NO)
    assert (played.text, played.finish.overruled_tokens) == ("yes", 1)


def test_endless_white_space_gives_way_to_the_document():
    played = after_trace("</think>" + "|\n" * 200, format=YES_NO)
    assert (played.text, played.finish.reason) == ("no", Reason.FORMAT_COMPLETE)
    assert len(played.tokens) == 1 + LONGEST_GAP + 2


@pytest.mark.parametrize("regex", ["12", " 2", r"\s\s"])
@pytest.mark.parametrize("budget", range(3, 8))
def test_white_space_never_takes_the_room_to_close(regex, budget):
    played = after_trace("</think>" + "| " * 9, format=Format("regex", regex), max_tokens=budget)
    assert (len(played.text), len(played.tokens), played.finish.reason) == (2, budget, Reason.FORMAT_COMPLETE)


def test_white_space_that_was_chosen_before_the_budget_fell_is_no_fault():
    model = model_with([b"</think>"])
    generation = Generation(model, Rules(reasoning=THINKS, format=YES_NO), ids(model, [b"</think>"]))
    generation.steer(Steer(max_tokens=1))
    assert generation.advance(ids(model, [b"\n"])).finish.reason is Reason.MAX_TOKENS


def test_drafts_begin_with_the_document():
    script = split("</think>|\n|h|e|l|l|o")
    model = model_with([*script, b"<think>"])
    generation = Generation(model, Rules(reasoning=THINKS, format=Format("regex", "hello")), ids(model, [b"<think>"]))
    played = drive(generation, scripted(model, script), guess=lambda _: ())
    assert (played.text, played.tokens, played.drafted) == ("hello", ids(model, script), 3)


@pytest.mark.parametrize(("regex", "text"), [("[^.]{2}", "ab"), (" ab", " ab")])
def test_a_resume_may_fall_anywhere_in_it(regex, text):
    script = split("\n|<think>|</think>|\n|\n |a|b")
    model, rules = model_with(script), Rules(reasoning=THINKS, format=Format("regex", regex), resumable=True)
    played, snapshot = Played(), None
    for _ in script:
        generation = Generation(model, replace(rules, max_tokens=1), [70], resume=snapshot)
        snapshot = drive(generation, scripted(model, script), played=played).finish.snapshot
    assert (played.text, played.finish.reason) == (text, Reason.FORMAT_COMPLETE)


def test_a_document_of_the_first_release_keeps_the_white_space_that_it_began_with():
    script = split("</think>|\n\n|a|b|c")
    model, rules = model_with([*script, b"<think>"]), Rules(reasoning=THINKS, format=Format("regex", "[^.]{4}"))
    for said in (2, 3):
        stored = Snapshot(tokens=ids(model, script[:said]), stop_strings=(), answer_sent=said, trace_sent=0)
        generation = Generation(model, rules, ids(model, [b"<think>"]), resume=stored)
        assert drive(generation, scripted(model, script[said:])).text == "ab"[said - 2 :]
    with pytest.raises(InvalidRequest):
        Generation(model, rules, ids(model, [b"<think>"]), resume=replace(stored, passed_over=1_000))


def test_a_document_of_the_first_release_may_follow_white_space_before_the_open_marker():
    script = split("\n<think>|</think>|a|b|c")
    model, rules = model_with(script), Rules(reasoning=THINKS, format=Format("regex", "[^.]{3}"), resumable=True)
    snapshot = Snapshot(tokens=ids(model, script[:3]), stop_strings=(), answer_sent=1, trace_sent=0)
    for piece in script[3:]:
        played = drive(Generation(model, replace(rules, max_tokens=1), [70], resume=snapshot), scripted(model, [piece]))
        snapshot = played.finish.snapshot
        assert played.text == piece.decode()

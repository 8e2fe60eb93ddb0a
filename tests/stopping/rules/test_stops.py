"""End tokens, stop strings and limits, against the brute-force oracle."""

import random
import re

import pytest

from stopping import Generation, Reason, Rules
from tests.scripted import cases, oracle
from tests.scripted.tape import SPECIAL_TOKENS
from tests.stopping.playing import Played, drive, ids, model_with, play, scripted, split_anywhere

PIECES = [
    *(b"a", b"a", b"b", b"ab", b"ba", b"aab", b" ", b"\n", b"a\n", b"<", b"user>", b"<us", b"er>a"),
    *(b"\xe7", b"\xb5", b"\x82", b"\xb5\x82a", b"a\xe7", b"\xff", b"\xf0\x9f", b"\xed\xa0", b"\xef\xbf\xbd"),
    *(b"<user>", b"<user>", b"<assistant>", b"<eot>"),
]
STOP_PARTS = ["a", "a", "b", "b", " ", "\n", "終", "\ufffd", "<user>", "<", "~", "<eot>"]
MODEL = model_with(PIECES)


def random_case(rng):
    script = rng.choices(PIECES, k=rng.randint(1, 14))
    most = rng.choice([16, rng.randint(0, 10)])
    rules = {
        "stop_strings": ["".join(rng.choices(STOP_PARTS, k=rng.randint(1, 4))) for _ in range(rng.randint(0, 4))],
        "stop_tokens": rng.sample(PIECES, rng.choice([0, 0, 1])),
        "include_stop": rng.random() < 0.3,
        "ignore_eos": rng.random() < 0.2,
        "max_tokens": most,
        "min_tokens": rng.choice([0, rng.randint(0, min(most, 6))]),
    }
    return script + [b"<eos>"] * 16, rules


def rules_of(model, given):
    rest = {name: value for name, value in given.items() if not name.startswith("stop_")}
    stops, stop_tokens = tuple(given.get("stop_strings", ())), ids(model, given.get("stop_tokens", ()))
    return Rules(stop_strings=stops, stop_token_ids=stop_tokens, **rest)


def assert_as_the_oracle(model, script, given):
    expected = oracle.play(script, given, model.context - 1)
    played = drive(Generation(model, rules_of(model, given), [9]), scripted(model, script))
    got = (played.finish.reason.name, played.finish.matched_text, played.tokens, played.shown)
    assert got == (expected.reason, expected.matched_text, ids(model, expected.pieces), expected.shown), (script, given)
    assert played.finish.completion_tokens == len(expected.pieces)


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_the_text_after_every_token_is_the_oracles(count):
    rng = random.Random(count)
    cramped = model_with(PIECES, context=8)
    for _ in range(count):
        assert_as_the_oracle(rng.choice([MODEL, MODEL, cramped]), *random_case(rng))


@pytest.mark.parametrize("case", cases.CORE, ids=lambda case: case.name)
def test_the_scripted_cases_end_as_the_oracle_says(case):
    assert_as_the_oracle(model_with(case.script), case.script, case.rules)


def test_any_grouping_into_steps_gives_the_same_output():
    rng = random.Random(0)
    for _ in range(600):
        script, given = random_case(rng)
        rules = rules_of(MODEL, given)
        expected = drive(Generation(MODEL, rules, [9]), scripted(MODEL, script))
        generation, grouped, tokens = Generation(MODEL, rules, [9]), Played(), expected.tokens + ids(MODEL, script)
        grouped.add(generation.advance(()))
        while not grouped.finish:
            grouped.add(generation.advance(tokens[len(grouped.tokens) :][: rng.randint(1, 6)]))
        assert grouped == expected


def test_any_split_into_tokens_gives_the_same_text():
    rng = random.Random(0)
    for _ in range(150):
        script, given = random_case(rng)
        data = b"a" + b"".join(piece for piece in script if piece not in SPECIAL_TOKENS).replace(b"<user>", b"")
        rules = {"stop_strings": tuple(given["stop_strings"]), "include_stop": given["include_stop"]}
        runs = [play(split_anywhere(data, rng), stop_patterns=("b+ ",), **rules) for _ in range(3)]
        assert len({(run.text, run.finish.reason, run.finish.matched_text) for run in runs}) == 1, (data, rules)


def test_a_literal_pattern_behaves_as_that_stop_string():
    rng = random.Random(0)
    for _ in range(300):
        script, given = random_case(rng)
        stops = [stop for stop in given["stop_strings"] if "<" not in stop]
        expected = oracle.play(script, {"stop_strings": stops}, 100)
        rules = Rules(stop_strings=tuple(stops[:1]), stop_patterns=tuple(map(re.escape, stops[1:])))
        played = drive(Generation(MODEL, rules, [9]), scripted(MODEL, script))
        assert (played.shown, played.finish.matched_text) == (expected.shown, expected.matched_text)


def test_an_ending_token_is_named_and_counted():
    finish = play("a|<eom>").finish
    assert (finish.reason, finish.matched_token_id, finish.completion_tokens) == (Reason.EOS, 1, 2)


def test_nothing_may_follow_a_finish():
    generation = Generation(MODEL, Rules(max_tokens=0), [9])
    assert generation.advance(()).finish
    with pytest.raises(RuntimeError):
        generation.advance([9])

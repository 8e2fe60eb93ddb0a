"""Generations share what is costly to build, and none can tell."""

import json
import random
from dataclasses import replace

import pytest
from llguidance import LLParserLimits

from stopping import Format, Generation, Rules, Tool, Tools
from stopping.formats import originals, tokens
from stopping.formats.matchers import SharingMatcher
from stopping.formats.states import Seen
from stopping.request import compile_rules
from stopping.sharing import Shared
from tests.stopping.playing import allowed, drive, ids, model_with, scripted

NAMES = [f"name{number}" for number in range(90)]
LARGE = json.dumps({"type": "object", "properties": {name: {"type": "integer"} for name in NAMES}, "required": NAMES})
CALL = [bytes([byte]) for byte in b'<tool_call>\n{"name": "f", "arguments": {"a": "b"}}\n</tool_call>']


class Value:
    pass


def test_a_value_lasts_while_it_is_held_or_among_the_latest():
    shared, made = Shared(lambda _: 1, 2), []

    def get(key):
        return shared.get(key, lambda: made.append(key) or Value())

    held = get("held")
    for key in "abab" + "cd" + "a":
        get(key)
    assert get("held") is held
    assert made == ["held", "a", "b", "c", "d", "a"]


def wander(model, rules, compiled, seed):
    rng = random.Random(seed)

    def choose(_, constraint):
        return rng.choice(allowed(model, constraint).nonzero()[0])

    return drive(Generation(model, rules, [9], compiled=compiled), choose)


@pytest.mark.parametrize(
    "rules",
    [
        Rules(format=Format("json_schema", LARGE), max_tokens=1000),
        Rules(tools=Tools([Tool("f", LARGE)], choice="required", syntax="hermes"), max_tokens=150),
    ],
)
def test_choices_build_a_large_grammar_once_and_write_what_each_would_alone(rules, monkeypatch):
    model, built = model_with(), []
    compiled, build = compile_rules((), rules.format, rules.tools), model.format_vocabulary.matcher
    monkeypatch.setattr(model.format_vocabulary, "matcher", lambda lark: built.append(lark) or build(lark))
    together = [wander(model, rules, compiled, seed) for seed in range(2)]
    assert len(built) == 1
    monkeypatch.setattr(originals, "LARGE_GRAMMAR", 10**9)
    monkeypatch.setattr(originals, "LONG_CLOSING", 10**9)
    assert together == [wander(model, rules, compiled, seed) for seed in range(2)]
    assert len(built) == 3


@pytest.mark.parametrize("first", ["compute_bitmask", "validate_tokens", "consume_token"])
def test_a_sibling_that_overfills_the_lexer_fails_alone(first, monkeypatch):
    monkeypatch.setattr(tokens, "PARSER_LIMITS", LLParserLimits(max_lexer_states=200))
    vocabulary, lark, rng = model_with().format_vocabulary, "start: /[ab]*a[ab]{12}c|x[0-9]{9}/", random.Random(0)
    original, alone = SharingMatcher(vocabulary, lark), vocabulary.matcher(lark)
    greedy, modest = original.deep_copy(), original.deep_copy()
    x, one, *letters = (vocabulary.first_byte + byte for byte in b"x1ab")
    for matcher in (modest, alone):
        matcher.consume_token(x)
    while not greedy.is_error():
        greedy.compute_bitmask()
        greedy.consume_token(rng.choice(letters))
    arguments = {"compute_bitmask": (), "validate_tokens": ([one] * 9,), "consume_token": (one,)}[first]
    assert getattr(modest, first)(*arguments) == getattr(alone, first)(*arguments)
    assert (modest.compute_bitmask(), modest.is_error()) == (alone.compute_bitmask(), False)


def test_a_set_of_names_keeps_its_members_as_it_grows_and_its_earlier_selves_do_not_change():
    sets = [Seen()]
    for number in range(600):
        sets.append(sets[-1].plus(number).plus(0))
    for size in (0, 255, 256, 257, 600):
        assert (len(sets[size]), [number for number in range(700) if number in sets[size]]) == (size, [*range(size)])


@pytest.mark.parametrize("least", [0, len(CALL) - 1])
def test_a_call_is_the_same_beside_many_stop_tokens_and_asks_about_few(least, monkeypatch):
    crowd = [b"z%d" % number for number in range(2000)]
    model = model_with(crowd)
    rules = Rules(tools=Tools([Tool("f")], choice="required", syntax="hermes"), min_tokens=least)
    generation, asked = Generation(model, replace(rules, stop_token_ids=ids(model, [*crowd, b"b"])), [9]), []
    calls, after = generation._segments.calls, generation._segments.calls.after
    monkeypatch.setattr(calls, "after", lambda *given: asked.append(1) or after(*given))
    played = drive(generation, scripted(model, CALL))
    assert played == drive(Generation(model, rules, [9]), scripted(model, CALL))
    assert played.calls
    assert len(asked) < 3 * len(crowd)

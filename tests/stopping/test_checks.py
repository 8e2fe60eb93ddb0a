"""Refusals and warnings."""

import math
import re
from dataclasses import replace

import pytest

from stopping import EosRamp, Format, Generation, InvalidRequest, Reasoning, Repetition, Rules, Snapshot, checks
from stopping.errors import rename_fields
from stopping.request import Compiled, compile_rules
from tests.stopping.playing import ids, model_with

MODEL = model_with(context=100, cap=50)
DIGITS = Format("regex", "[0-9]{5}")


@pytest.mark.parametrize(
    ("rules", "says"),
    [
        (Rules(min_tokens=9, max_tokens=8), "stopping.min_tokens is 9 but stopping.max_tokens is 8"),
        (Rules(stop_strings=("a", "")), "stopping.stop_strings[1] is empty"),
        (Rules(stop_strings=("a" * (checks.MAX_STOP_LENGTH + 1),)), "stopping.stop_strings[0] has 4097"),
        (Rules(stop_strings=("a",) * (checks.MAX_STOP_STRINGS + 1)), "10001 stop strings"),
        (Rules(stop_strings=("a" * 4000,) * 40), "160000 characters"),
        (Rules(stop_token_ids=(1, 9999)), "stopping.stop_token_ids[1] is 9999"),
        (Rules(stop_token_ids=(-1,)), "stopping.stop_token_ids[0] is -1"),
        (Rules(stop_patterns=("a*",)), "stopping.stop_patterns[0]"),
        (Rules(eos_bias=math.nan), "stopping.eos_bias is nan"),
        (Rules(eos_ramp=EosRamp(target_tokens=5, start_tokens=5, bias=1)), "stopping.eos_ramp.target_tokens"),
        (Rules(eos_ramp=EosRamp(target_tokens=5, bias=0)), "stopping.eos_ramp.bias"),
        (Rules(repetition=Repetition(max_period=0, repeats=2)), "stopping.repetition.max_period"),
        (Rules(repetition=Repetition(max_period=1, repeats=1)), "stopping.repetition.repeats"),
        (Rules(reasoning=Reasoning(open=" ", close="x")), "reasoning.open"),
        (Rules(format=DIGITS, stop_strings=("a",)), "stopping.stop_strings cannot be combined"),
        (Rules(format=DIGITS, stop_patterns=("a",)), "stopping.stop_patterns cannot be combined"),
        (Rules(format=DIGITS, land_within=3), "stopping.land_within cannot be combined"),
        (Rules(format=DIGITS, max_tokens=4), "needs 5 tokens to close but the token limit is 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field(rules, says):
    with pytest.raises(InvalidRequest, match=re.escape(says)):
        Generation(MODEL, rules, [9])


@pytest.mark.parametrize("length", [0, 100, 101])
def test_a_prompt_that_is_empty_or_leaves_no_room_is_refused_with_both_numbers(length):
    with pytest.raises(InvalidRequest, match=f"{length} tokens and the model's context is 100"):
        Generation(MODEL, Rules(), [9] * length)


@pytest.mark.parametrize(
    "damage",
    [{"tokens": (9999,)}, {"tokens": (9, 0)}, {"answer_sent": 5}, {"trace_sent": -1}, {"forced": (9,)}],
    ids=str,
)
def test_a_snapshot_that_no_generation_could_have_left_is_refused(damage):
    snapshot = Snapshot(**{"tokens": (9,), "stop_strings": (), "answer_sent": 0, "trace_sent": 0} | damage)
    with pytest.raises(InvalidRequest, match="resume_token"):
        Generation(MODEL, Rules(), [9], resume=snapshot)


@pytest.mark.parametrize(
    ("rules", "prompt", "limit", "says"),
    [
        (Rules(), 1, 50, None),
        (Rules(max_tokens=0), 1, 0, None),
        (Rules(stop_strings=("\nUser:", "###"), stop_patterns=(r"\d+;",)), 1, 50, None),
        (Rules(max_tokens=60), 1, 50, "stopping.max_tokens is 60 but the server's cap is 50"),
        (Rules(max_tokens=40), 70, 30, "stopping.max_tokens is 40 but the context has room for 30"),
        (Rules(min_tokens=40), 70, 30, "stopping.min_tokens is 40 but the context has room for 30"),
        (Rules(stop_strings=(".",)), 1, 50, "the stop string '.' is common"),
        (Rules(stop_token_ids=ids(MODEL, [b" "])), 1, 50, "the stop token ' ' is common"),
        (Rules(stop_patterns=("[.!]",)), 1, 50, "a stop pattern matches '.'"),
        (Rules(resumable=True, land_within=5), 1, 50, "resumable switches off stopping.land_within"),
        (Rules(format=Format("grammar", 'start: "a"')), 1, 50, "a grammar has no closing plan"),
    ],
)
def test_what_may_surprise_is_obeyed_with_one_warning(rules, prompt, limit, says):
    generation = Generation(MODEL, rules, [9] * prompt)
    assert generation.token_limit == limit
    assert [says in warning for warning in generation.warnings] == ([True] if says else [])


def test_a_formats_warnings_open_with_its_field():
    format = Format("json_schema", "{}")
    compiled = Compiled(format=replace(compile_rules((), format).format, warnings=("a note",)))
    generation = Generation(MODEL, Rules(format=format), [9], compiled=compiled)
    assert generation.warnings == ("format.json_schema: a note",)
    assert rename_fields(generation.phrased_warnings[0], str.upper) == "FORMAT.JSON_SCHEMA: a note"

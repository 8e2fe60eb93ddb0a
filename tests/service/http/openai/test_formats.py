"""A format in each of its spellings, and whether it lands."""

import json

import pytest

from service.http.errors import Refusal
from stopline.v1 import generation_pb2 as pb
from stopping import Reason
from tests.service.http.openai.test_requests import error_of, read, warnings_of, with_schema
from tests.service.loading import begin

SCHEMA, GRAMMAR = {"type": "integer"}, 'root ::= "a"'
AS_SCHEMA, AS_OBJECT = {"json_schema": json.dumps(SCHEMA)}, {"json_schema": '{"type": "object"}'}
SPELLINGS = [
    ({"format": AS_SCHEMA}, AS_SCHEMA),
    ({"response_format": with_schema(SCHEMA)}, AS_SCHEMA),
    ({"guided_json": SCHEMA, "guided_decoding_backend": "auto"}, AS_SCHEMA),
    ({"guided_json": json.dumps(SCHEMA)}, AS_SCHEMA),
    ({"guided_json": SCHEMA, "structured_outputs": {"json": SCHEMA}}, AS_SCHEMA),
    ({"guided_regex": "a+", "response_format": {"type": "text"}}, {"regex": "a+"}),
    ({"guided_choice": ["a", "b", "a"]}, {"regex": "a|b"}),
    ({"guided_grammar": GRAMMAR}, {"grammar": GRAMMAR}),
    ({"structured_outputs": {"json_object": True, "disable_fallback": True}}, AS_OBJECT),
    ({"structured_outputs": {"regex": "a+", "json": None, "disable_any_whitespace": False}}, {"regex": "a+"}),
    ({"structured_outputs": {"choice": ["a"], "_backend": None, "_backend_was_auto": False}}, {"regex": "a"}),
    ({"structured_outputs": {"grammar": GRAMMAR, "json_object": False}}, {"grammar": GRAMMAR}),
]


def format_of(loaded, **body):
    return read(loaded, prompt="a", **body).starts[0].format


def passes(loaded, start, text):
    """Whether a model that says this text, and then ends, is left to do so."""
    generation = begin(loaded, start)[1]
    for token in (*loaded.tokenizer.encode(text).ids, min(loaded.model.end_tokens)):
        if not generation.constraint().mask[token >> 3] >> (token & 7) & 1:
            return False
        if finish := generation.advance([token]).finish:
            return finish.reason in (Reason.EOS, Reason.FORMAT_COMPLETE)
    return False


@pytest.mark.parametrize(("body", "format"), SPELLINGS)
def test_each_spelling_is_a_format_that_under_strict_lands_only_on_request(loaded, body, format):
    for strict, land, cut in [(False, None, False), (False, False, True), (True, None, True), (True, True, False)]:
        assert format_of(loaded, strict=strict, land=land, **body) == pb.Format(**format, no_landing=cut)
    assert warnings_of(loaded, prompt="a", **body) == []


def test_asking_to_land_on_time_is_asking_to_land(loaded):
    assert not format_of(loaded, strict=True, guided_json=SCHEMA, land_on_time=True).no_landing


@pytest.mark.parametrize("more", [0, 900], ids=["as a regex", "too many for a regex"])
def test_choices_are_literal_text_and_one_may_begin_another(loaded, more):
    ascii = "".join(map(chr, range(1, 128)))
    labels = ["no", "none", "a.b", "x|y", "", ascii, "é 終🌍\u2028", "\nroot ::= <b>", "\\d"]
    [start] = read(loaded, prompt="a", guided_choice=labels + [f"label {number}" for number in range(more)]).starts
    assert start.format.WhichOneof("kind") == ("grammar" if more else "regex")
    assert [label for label in labels if not passes(loaded, start, label)] == []
    assert [text for text in ("non", "axb", "x", "y", "7") if passes(loaded, start, text)] == []


def test_disable_additional_properties_closes_schemas_and_leaves_data_and_tests_alone(loaded):
    def schema(**closed):
        listed = {"properties": {"a": {}}}
        parts = {"properties": {"items": listed | closed}, "b": {"const": listed}, "c": {"not": listed}}
        kept = {"open": listed | {"additionalProperties": True}, "map": {"type": "object"}}
        return {"properties": parts | kept, "$defs": {"d": {"anyOf": [listed | closed]}}} | closed

    format = format_of(loaded, structured_outputs={"json": schema(), "disable_additional_properties": True})
    assert json.loads(format.json_schema) == schema(additionalProperties=False)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ({"guided_json": SCHEMA, "stop": "1"}, "stop"),
        ({"format": {"regex": "a"}, "stop_patterns": ["a"]}, "stop_patterns"),
        ({"guided_json": SCHEMA, "guided_decoding_backend": "outlines"}, "guided_decoding_backend"),
        ({"guided_json": SCHEMA, "guided_whitespace_pattern": ""}, "guided_whitespace_pattern"),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"}}, "structured_outputs.whitespace_pattern"),
        ({"structured_outputs": {"disable_any_whitespace": True}}, "structured_outputs.disable_any_whitespace"),
        ({"structured_outputs": {"disable_additional_properties": True}}, "structured_outputs.disable_additional"),
        ({"land": True}, "land"),
    ],
)
def test_a_field_that_does_nothing_gets_a_warning(loaded, body, name):
    [warning] = warnings_of(loaded, prompt="a", **body)
    assert (warning.startswith(name), "does nothing" in warning) == (True, True)
    assert read(loaded, prompt="a", **body).starts[0].stopping == pb.Stopping()


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"guided_json": SCHEMA, "guided_regex": "a"}, "guided_regex", "with guided_json"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice", "with response_format"),
        ({"structured_outputs": {"regex": "a"}, "format": {"regex": "b"}}, "structured_outputs.regex", "format.regex"),
        ({"structured_outputs": {"json": {}, "json_object": True}}, "structured_outputs.json_object", "outputs.json:"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "not supported"),
        ({"structured_outputs": {"choice": ["a", 1]}}, "structured_outputs.choice[1]", "a string"),
        ({"guided_choice": "ab"}, "guided_choice", "a list"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_json": []}, "guided_json", "an object or a string"),
        ({"guided_json": {"const": "\ud800"}}, "guided_json", "surrogate"),
        ({"land": True, "format": {"regex": "a", "no_landing": True}}, "land", "format.no_landing"),
        ({"land": False, "land_within": 3}, "land", "land_within"),
        ({"land": False, "land_on_time": True}, "land", "land_on_time"),
        ({"land": "yes"}, "land", "true or false"),
    ],
)
def test_a_conflict_or_a_bad_value_is_refused_by_name(loaded, body, param, words):
    with pytest.raises(Refusal, match=words) as caught:
        read(loaded, prompt="a", **body)
    assert caught.value.field == param


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"guided_json": "{"}, "guided_json"),
        ({"structured_outputs": {"json": "{", "disable_additional_properties": True}}, "structured_outputs.json"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        ({"guided_grammar": "start: absent"}, "guided_grammar"),
        ({"guided_choice": ["long"], "max_tokens": 1}, "guided_choice"),
    ],
)
def test_the_validators_errors_name_the_callers_spelling(loaded, body, param):
    error = error_of(loaded, prompt="a", **body)
    assert (error["param"], error["message"].startswith(param)) == (param, True)

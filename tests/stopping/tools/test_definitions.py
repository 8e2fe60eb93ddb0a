"""Tools that are refused, and schemas that are enforced in part."""

import json

import pytest

from stopping import InvalidRequest, Tool, Tools
from stopping.tools.definitions import MAX_TOOLS
from stopping.tools.reader import read_calls
from tests.stopping.tools.calling import Script, hermes

A, B = Tool("a"), Tool("b")


def refusal(tools, **options):
    with pytest.raises(InvalidRequest) as caught:
        Script("").begin(tools=tools, **options)
    return caught.value


@pytest.mark.parametrize(
    ("tools", "options", "field", "words"),
    [
        ([], {}, "tools.definitions", "is empty"),
        ([A, B, A], {}, "tools.definitions[2].name", "so is tools.definitions[0].name"),
        ([Tool('a"}')], {}, "tools.definitions[0].name", "letters, digits"),
        ([{"name": "a"}], {}, "tools.definitions[0]", "of type Tool"),
        ([Tool("a", {})], {}, "tools.definitions[0].parameters", "of type str"),
        ([Tool(f"t{n}") for n in range(MAX_TOOLS + 1)], {}, "tools.definitions", f"limit is {MAX_TOOLS}"),
        ([A], {"only": ["b"]}, "tools.only[0]", "not declared"),
        ([A], {"only": ["a"], "choice": "none"}, "tools.only", "drop one"),
        ([A], {"choice": "a"}, "tools.choice", "name a tool in tools.only"),
    ],
)
def test_a_mistake_is_refused_by_its_field(tools, options, field, words):
    error = refusal(tools, **options)
    assert error.field == field
    assert words in str(error)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "must be a JSON object"),
        ('{"type": "string"}', "must be object"),
        ('{"properties": {"x": {"type": "text"}}}', "at #/properties/x: type is"),
        ('{"properties": {"x": {"$ref": "#/$defs/y"}}}', "points at no schema"),
    ],
)
def test_a_broken_schema_is_refused_even_if_it_would_not_be_enforced(schema, words):
    error = refusal([A, Tool("b", schema)], choice="none")
    assert error.field == "tools.definitions[1].parameters"
    assert words in str(error)


def test_a_model_with_no_syntax_refuses_tools():
    with pytest.raises(InvalidRequest, match=r"tools\.syntax is unset.*hermes"):
        Script("", syntax="").begin()


@pytest.mark.parametrize(
    ("hard", "keyword", "value"),
    [
        ({"type": "string", "maxLength": 2, "pattern": r"(a)\1"}, "pattern", "zz"),
        ({"type": "array", "contains": {}, "maxContains": 1}, "maxContains", [1, 2]),
        ({"$ref": "https://example.com/other.json"}, "$ref", 1),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(hard, keyword, value):
    schema = json.dumps({"properties": {"x": hard, "n": {"type": "integer"}}})
    assert "at #/properties/x" in str(refusal([Tool("a", schema, strict=True)]))
    assert Script("").begin(tools=[Tool("a", schema)]).warnings == ()
    [warning] = Script("").begin(tools=[B, Tool("a", schema)], choice="required").warnings
    assert warning.startswith(f"tools.definitions[1].parameters: at #/properties/x: {keyword} is not enforced")
    tools = Tools([Tool("a", schema)], choice="required")
    assert read_calls("hermes", hermes("a", x=value, n=1), tools)
    assert not read_calls("hermes", hermes("a", x=value, n="1"), tools)


def test_an_enforced_tool_with_an_empty_list_of_properties_takes_nothing():
    tools = Tools([Tool("a", '{"type": "object", "properties": {}}'), B], choice="required")
    assert [bool(read_calls("hermes", hermes(name, x=1), tools)) for name in "ab"] == [False, True]


def test_gemmas_required_arguments_come_in_the_alphabetical_order_that_it_was_taught():
    schema = json.dumps({"properties": {"Z": {}, "a": {}}, "required": ["Z", "a"]})
    tools = Tools([Tool("f", schema)], choice="required", syntax="gemma4")
    assert read_calls("gemma4", "<|tool_call>call:f{a:1,Z:2}<tool_call|>", tools) == [("f", '{"a":1,"Z":2}')]

"""A format changes no valid answer, and lets no invalid one through, whatever logic its schema has."""

import json
import random

import jsonschema
import pytest

from stopping import Format, Generation, InvalidRequest, Reason, Rules
from stopping.formats import Document
from stopping.formats.walker import Walker
from tests.stopping.formats import documents, logic
from tests.stopping.formats.driving import accepts, after, allowed, compiled, land_badly, single_bytes, sweep
from tests.stopping.playing import drive, model_with, scripted, split, split_anywhere

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
RANGE = {"type": "object", "properties": {"end": INTEGER, "start": INTEGER}}
PERSON = {"type": "object", "properties": {"name": STRING, "age": INTEGER}, "required": ["age", "name"]}
SET = {"type": "array", "uniqueItems": True}
CAT, DOG = ({"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog"))
TAGGED = {"discriminator": {"propertyName": "kind"}}
COLOURS = SET | {"items": {"enum": ["red", "green"]}}


def play(schema, pieces, **rules):
    model = model_with(pieces)
    generation = Generation(model, Rules(format=Format("json_schema", json.dumps(schema)), **rules), [5])
    return drive(generation, scripted(model, pieces))


@sweep(range(60), range(60, 1500))
def test_a_valid_document_comes_through_byte_for_byte(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema, draw = documents.generate(rng)
        text = documents.written(draw(), rng)
        played = play(schema, split_anywhere(text.encode(), rng))
        assert (played.text, played.finish.truncated, played.finish.overruled_tokens) == (text, False, 0), seed


@sweep(range(15), range(15, 1200))
def test_a_document_is_allowed_in_some_order_exactly_when_it_is_valid(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        schema = logic.schema(rng)
        is_valid, values = jsonschema.Draft202012Validator(schema).is_valid, [logic.value(rng) for _ in range(25)]
        try:
            format = compiled(schema)
        except InvalidRequest as refusal:
            assert "no document satisfies" in str(refusal) and not any(map(is_valid, values)), seed  # noqa: PT017, PT018
            continue
        for value in values:
            is_allowed = any(accepts(format, json.dumps(each)) for each in logic.orders(value))
            assert is_allowed == is_valid(value) or (format.warnings and not is_allowed), (seed, value)
        for spare in (0, 20):
            assert is_valid(json.loads(land_badly(format, rng, spare, single_bytes()))), seed


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (RANGE, ['{"start":10,"end":25}', '{"x":1,"end":2}'], ['{"end":1,"start":2,"end":3}']),
        (PERSON, ['{"name":"A","age":1,"x":1}'], ['{"age":1,"name":"A"}', '{"x":1,"name":"A","age":1}']),
        (PERSON | {"additionalProperties": True}, ['{"x":1,"name":"A","y":2,"age":1}'], ['{"age":1,"name":"A"}']),
        (RANGE | {"anyOf": [{"required": ["end", "start"]}]}, ['{"start":1,"end":2}'], ['{"start":1}']),
        ({"anyOf": [PERSON, {"type": "null"}]}, ['{"name":"A","age":1}'], ['{"age":1,"name":"A"}']),
        ({"const": {"a": 1, "b": 2}}, ['{"b":2,"a":1}'], ['{"b":2}']),
        (STRING | {"nullable": True}, ["null", '""'], ["1"]),
        ({"enum": ["a"], "nullable": True}, ["null"], ['"b"']),
        ({"$ref": "#/$defs/p", "$defs": {"p": PERSON}, "nullable": True}, ["null"], ["{}"]),
        (STRING | {"nullable": False}, ['""'], ["null"]),
        ({"not": STRING | {"nullable": True}}, ["1"], ["null", '""']),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}, ['{"ab":5}'], ['{"ab":4}', '{"ab":5.5}']),
        (SET, ["[1,true,[1],[true]]", '[{"a":1},{"a":2}]'], ["[1,1.0]", '["é","\\u00e9"]', "[0,-0]", "[[],[ ]]"]),
        (SET, ['[{"a":1},{"a":1,"b":2}]'], ['[{"a":1,"b":2},{"b":2,"a":1}]', '[{"a":1},{"a":2,"a":1}]']),
        (
            {"anyOf": [SET | {"items": STRING}, {"items": {"const": "a"}}]},
            ['["a","a"]', '["a","b"]'],
            ['["a","a","b"]'],
        ),
        ({"minProperties": 3}, ['{"a":1,"b":1,"c":1}'], ['{"a":1,"b":1}', '{"a":1,"b":1,"a":1}']),
        ({"oneOf": [{"format": "date"}, {"format": "date-time"}]}, ['"2024-02-29"', '"2024-02-29T10:00:00Z"'], ["1"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, ["1.5"], ["1", "1.0"]),
        (TAGGED | {"oneOf": [CAT, DOG, {"type": "null"}]}, ["null", '{"kind":"dog"}'], ["{}", "1"]),
        (TAGGED | {"oneOf": [CAT | {"nullable": True}, DOG]}, ["null", '{"kind":"cat"}'], ["{}"]),
        (TAGGED | {"oneOf": [CAT | {"nullable": True}, DOG | {"nullable": True}]}, ['{"kind":"cat"}'], ["null"]),
        (
            TAGGED | {"oneOf": [CAT, RANGE | {"required": ["end"], "additionalProperties": False}]},
            ['{"kind":"cat","end":1}'],
            ['{"end":1}'],
        ),
        (
            TAGGED | {"oneOf": [CAT | {"required": ["kind"]}, RANGE | {"additionalProperties": False}]},
            ['{"kind":"cat"}', '{"end":1}'],
            ['{"kind":"dog"}'],
        ),
        ({"oneOf": [{"const": n, "title": f"Option {n}"} for n in range(2000)]}, ["0", "1999"], ["2000"]),
        ({"oneOf": [{"enum": [1, 2, 2, "a"], "type": "integer"}, {"enum": [1.0, True]}]}, ["2", "true"], ["1", '"a"']),
        ({"anyOf": [{"const": 1}, {"const": 1}, {"const": None}]}, ["1", "null"], ["2"]),
        (
            {"dependencies": {f"a{n}": {"required": [f"b{n}"]} for n in range(20)}},
            ['{"a3":1,"b3":1}', '{"b4":1}', "1"],
            ['{"a3":1,"b4":1}'],
        ),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, ['{"b":1,"a":1}'], ['{"a":1}']),
        (
            {"maxProperties": 1, "allOf": [{"not": {"propertyNames": {"pattern": start}}} for start in ("^a", "^b")]},
            ['{"z":1}'],
            ['{"a":1}', "{}"],
        ),
        ({"format": "uri"}, ['"s3://2024-logs/x"'], ['"http://a.123/"', '"http://a.0xf/"']),
        (INTEGER | {"minimum": 0, "maximum": 2**256 - 1}, [str(2**256 - 1)], [str(2**256)]),
        (INTEGER | {"maximum": 10**30, "multipleOf": 3}, [str(10**30 - 1)], [str(10**30 - 2)]),
        ({"contains": {"const": 1}, "minContains": 0}, ["[]", "[2]"], []),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "not": {"$ref": "#/s", "maxLength": 1}, "s": STRING},
            ["1"],
            ['"ab"'],
        ),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    format = compiled(schema)
    assert [text for text in good + bad if accepts(format, text)] == good


@pytest.mark.parametrize("count", [62, 64, 65, pytest.param(300, marks=pytest.mark.slow)])
def test_any_number_of_optional_properties_come_once_each_in_any_order(count):
    names = [f"p{n}" for n in range(count)]
    format = compiled({"properties": dict.fromkeys(names, INTEGER), "required": ["p1"], "additionalProperties": False})
    text = json.dumps(dict.fromkeys(names[::-1], 1))
    assert accepts(format, text)
    assert not after(format, text[:-1]).allows(ord(","))
    assert not any(accepts(format, f'{{"p1":1,"{name}":1,"{name}":1}}') for name in (names[0], names[-1]))


def test_the_mask_alone_holds_an_object_to_its_names_and_counts():
    for seed in range(30):
        rng = random.Random(seed)
        names = rng.sample("abcde", rng.randint(1, 5))
        schema = {"type": "object", "properties": {name: {"const": 0} for name in names}, "required": names[3:]}
        schema |= {"additionalProperties": rng.random() < 0.5, "anyOf": [{"required": names[:1]}, {"required": ["e"]}]}
        format = compiled(schema | rng.choice([{}, {"maxProperties": 3}, {"minProperties": len(names[3:]) + 1}]))
        document, walker = Document(format, single_bytes()), Walker(format.outline, b"")
        state = walker.start
        for _ in range(40):
            assert list(allowed(document)) == [b for b in range(256) if walker.advance(state, bytes([b]))], seed
            if not (choices := [byte for byte in allowed(document) if byte in b'{}":,0abcdex']):
                break
            document.push(byte := int(rng.choice(choices)))
            state = walker.advance(state, bytes([byte]))


@pytest.mark.parametrize(
    ("schema", "begun", "closing"),
    [
        (SET | {"items": STRING}, '["a","a', 'a"]'),
        (SET | {"items": INTEGER}, "[0,1,", "2]"),
        (COLOURS, '["red",', '"green"]'),
        (SET | {"items": {"enum": [1, 2, 3]}, "minItems": 3}, "[3,1", ",2]"),
        (SET | {"items": RANGE | {"additionalProperties": False}}, "[{},{", '"end":0}]'),
        (RANGE | {"dependentRequired": {"end": ["start"]}}, '{"end":1', ',"start":0}'),
        ({"contains": {"const": 7}}, "[1", ",7]"),
    ],
)
def test_a_closing_keeps_the_rules_that_no_grammar_holds(schema, begun, closing):
    assert bytes(after(compiled(schema), begun).plan()).decode() == closing


def test_a_closing_of_different_items_avoids_reserved_tokens():
    document = Document(compiled(SET | {"items": INTEGER}), single_bytes(), frozenset(b"0"))
    for byte in b"[1,1":
        document.push(byte)
    assert bytes(document.plan()) == b"1]"


@pytest.mark.slow
def test_a_hundred_different_items_land_from_any_point():
    schema = SET | {"items": {"type": "integer", "minimum": 1, "maximum": 100}, "minItems": 100}
    assert sorted(json.loads(land_badly(compiled(schema), random.Random(0), 5, single_bytes()))) == list(range(1, 101))


@pytest.mark.parametrize(("begun", "byte"), [('["red","', "r"), ('["red","green"', ",")])
def test_a_way_that_can_only_end_in_a_repeat_is_barred_where_it_starts(begun, byte):
    document = after(compiled(COLOURS), begun)
    assert ord(byte) in allowed(document)
    assert document.bar(ord(byte))
    assert ord(byte) not in allowed(document)


@pytest.mark.parametrize("rules", [{}, {"resumable": True}])
def test_a_model_that_would_repeat_an_item_chooses_again_and_has_not_landed(rules):
    played = play(SET | {"items": STRING}, split('["|a|","|a|"]|"]'), **rules)
    assert (played.text, played.finish.reason, played.finish.overruled_tokens) == (
        '["a","a~"]',
        Reason.FORMAT_COMPLETE,
        1,
    )


@pytest.mark.parametrize(
    ("schema", "warning"),
    [
        ({"properties": {"a": {"format": "phone"}}}, "at #/properties/a: the format 'phone' is not known"),
        ({"items": {"not": SET}}, "at #/items/not: a value that is valid only because it breaks this uniqueItems"),
        ({"patternProperties": dict.fromkeys("abcdefgh", INTEGER)}, "at #: patternProperties overlap"),
        ({"items": {"multipleOf": 2**20, "maximum": 2**36}}, "at #/items: multipleOf needs too many states to allow"),
    ],
)
def test_what_is_not_enforced_exactly_gets_a_warning_with_its_place(schema, warning):
    [given] = Generation(model_with(), Rules(format=Format("json_schema", json.dumps(schema))), [5]).warnings
    assert given.startswith(f"format.json_schema: {warning}")


@pytest.mark.parametrize(
    "fault",
    [
        {"type": "text"},
        {"unevaluatedProperties": False},
        {"pattern": "("},
        {"$ref": "#/missing"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "array", "minItems": 10**9},
        {"type": "array", "minItems": 10_000},
        {"patternProperties": {"(": {}}},
        {"anyOf": [{"minimum": n} for n in range(600)]},
    ],
)
def test_a_refusal_names_its_place(fault):
    schema = {"type": "object", "properties": {"a/b": {"$ref": "#/$defs/x"}}, "required": ["a/b"]}
    inner = {"type": "array", "items": fault, "minItems": 1}
    with pytest.raises(InvalidRequest, match=r"^format\.json_schema: at #/\$defs/x/items: "):
        compiled(schema | {"$defs": {"x": inner}})

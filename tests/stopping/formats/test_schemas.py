"""What a schema allows, and which schemas are refused."""

import datetime
import decimal
import enum
import ipaddress
import json
import random
import uuid
from typing import Annotated, Any, Literal, Optional

import jsonschema
import pytest
from pydantic import AnyUrl, BaseModel, ConfigDict, Field, ValidationError

from stopping.errors import InvalidRequest
from stopping.formats import Format, compile_format
from stopping.formats.automaton import determinize
from stopping.formats.limits import MAX_SOURCE_CHARACTERS, MAX_WHITE_SPACE
from stopping.formats.patterns import read_pattern
from stopping.formats.regexes import RegexTable
from stopping.formats.scalars import Text
from stopping.formats.string_formats import STRING_FORMATS
from tests.stopping.formats.checkers import CHECKERS, FORMAT_CHECKER
from tests.stopping.formats.driving import accepts, compiled, land_badly, single_bytes


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(gt=0, lt=100)


class Person(BaseModel):
    """Someone."""

    model_config = ConfigDict(extra="forbid")
    name: str = Field(min_length=1, max_length=30, description="In full", examples=["Ada"])
    born: datetime.date
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    friend: Optional["Person"] = None
    colours: dict[Colour, int] = {}


Stock = dict[Annotated[str, Field(pattern="^s")], Annotated[int, Field(multiple_of=5)]]


class Order(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    code: str = Field(pattern=r"^[A-Z]{3}-\d+$")
    place: tuple[float, float, str]
    stock: Stock = Field(json_schema_extra={"additionalProperties": False})
    host: ipaddress.IPv4Address
    link: AnyUrl
    notes: list[Any] = Field(max_length=3)


class Understated(BaseModel):
    """Pydantic checks more of these fields than their schemas say, so only the schema can be promised."""

    price: decimal.Decimal = Field(max_digits=6, decimal_places=2)
    stock: Stock


SAFE = 9007199254740991
ZOD = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)"
            r"([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        "id": {"type": "string", "format": "cuid", "pattern": r"^[cC][^\s-]{8,}$"},
        "age": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
        "scores": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "number"}},
        "nick": {"anyOf": [{"not": {}}, {"type": ["string", "null"]}]},
        "both": {"allOf": [{"properties": {"a": {"type": "null"}}, "required": ["a"]}, {"required": ["b"]}]},
        "again": {"$ref": "#/properties/age"},
    },
    "required": ["email", "id", "age", "scores", "nick", "both", "again"],
    "additionalProperties": False,
}
DRAFT_7 = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$ref": "#/definitions/a~1pair",
    "definitions": {
        "a/pair": {"type": "array", "items": [{"type": "string"}, {"$ref": "#"}], "additionalItems": False}
    },
}
# Each is what some widely used schema or generator has, or a way in which they combine.
ODD = [
    {"type": "object", "properties": {"a": False, "b": {"type": "string", "minLength": 2, "maxLength": 1}}},
    {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2, "additionalProperties": False},
    {"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "required": ["c"], "maxProperties": 2},
    {"type": "object", "properties": {"long": {}}, "propertyNames": {"maxLength": 2}},
    {"type": "array", "prefixItems": [{"type": "null"}, False]},
    {"type": "array", "items": False},
    {"type": "object", "maxProperties": 100_000, "additionalProperties": {"type": "null"}},
    {"enum": [1, "a", "abc", [1], [1, 2], {"a": 1}], "minLength": 2, "minItems": 2, "minimum": 2, "required": ["b"]},
    {"oneOf": [{"type": "string"}, {"type": "integer", "maximum": 0}, {"type": "integer", "exclusiveMinimum": 0}]},
    {"allOf": [{"properties": {"a": {}}, "additionalProperties": False}, {"properties": {"b": {}}, "type": "object"}]},
    {"type": "string", "x-guidance": {"lenient": True, "whitespace_pattern": ".*"}},
    {"type": "string", "pattern": r"^[\s\S]{2}\W\D$"},
]


@pytest.mark.parametrize("model", [Person, Order])
def test_a_landed_document_loads_into_its_pydantic_model(model):
    schema, rng = model.model_json_schema(), random.Random(0)
    format = compiled(schema)
    for spare in range(0, 90, 6):
        text = land_badly(format, rng, spare)
        jsonschema.validate(json.loads(text), schema, format_checker=FORMAT_CHECKER)
        model.model_validate_json(text)


def test_a_rule_that_pydantic_leaves_out_of_its_schema_is_not_enforced():
    schema, text = Understated.model_json_schema(), '{"price":1234567,"stock":{"x":null}}'
    jsonschema.validate(json.loads(text), schema)
    assert accepts(compiled(schema), text)
    with pytest.raises(ValidationError) as caught:
        Understated.model_validate_json(text)
    assert {error["loc"][0] for error in caught.value.errors()} == {"price", "stock"}


@pytest.mark.parametrize("schema", [ZOD, DRAFT_7, Understated.model_json_schema(), *ODD])
def test_zod_style_and_odd_schemas_land(schema):
    format, rng = compiled(schema), random.Random(0)
    for spare in range(0, 60, 6):
        jsonschema.validate(json.loads(land_badly(format, rng, spare)), schema, format_checker=FORMAT_CHECKER)


def wander(text, rng):
    """A random match. All classes of characters are as likely, so that rare turns such as `~1` are taken."""
    scan, written = text.start, ""
    for _ in range(rng.randrange(150)):
        character = chr(rng.randint(*rng.choice(rng.choice(text.automaton.classes[1:]))))
        if len(written) < 45 and character.isascii() and (following := text.step(scan, ord(character))):
            scan, written = following, written + character
    return written + text.ending(scan, b"").decode()


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_string_format_passes_its_checker(name):
    check, format, rng = CHECKERS[name], compiled({"type": "string", "format": name}), random.Random(0)
    for spare in (0, 3, 10, 40, 150):
        check(json.loads(land_badly(format, rng, spare, single_bytes())))
    regexes = RegexTable()
    regex = read_pattern(regexes, STRING_FORMATS[name], whole=True)
    text = Text(regex, determinize(regexes, regex))
    for _ in range(200):
        check(wander(text, rng))


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_string_format_has_a_checker_that_can_refuse(name):
    assert not FORMAT_CHECKER.conforms("no @ such ( value", name)


@pytest.mark.parametrize(("name", "form"), [("email", "{}"), ("idn-email", "{}"), ("name-email", "Ada King <{}>")])
def test_the_longest_valid_email_address_passes(name, form):
    longest = f"{'a' * 64}@{'b' * 63}.{'c' * 63}.{'d' * 61}"
    assert accepts(compiled({"type": "string", "format": name}), json.dumps(form.format(longest)))


def test_an_email_address_may_have_a_pattern_that_counts():
    assert accepts(compiled({"type": "string", "format": "email", "pattern": "^.{1,254}$"}), '"ada@example.com"')


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_the_usual_ways_of_writing_json_all_pass(style, ensure_ascii):
    friend = Person(name='"🌍"\n/', born=datetime.date(2024, 2, 29), pet=Dog(weight=1e-05))
    person = Person(name="Zoë", born=datetime.date(1815, 12, 10), pet=Cat(), friend=friend, colours={Colour.GREEN: -1})
    text = json.dumps(person.model_dump(mode="json"), ensure_ascii=ensure_ascii, **style)
    assert accepts(compiled(Person.model_json_schema()), text)


def test_white_space_is_bounded_and_never_trails():
    format, most = compiled({"type": "array"}), " " * MAX_WHITE_SPACE
    assert accepts(format, f"{most}[{most}1{most},{most}[{most}]]")
    assert not any(accepts(format, text) for text in (f" {most}[]", f"[{most}\n]", f"[1{most} ,1]", "[] "))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, [r'"\ud83c\uDF0D\u0041\/"'], [r'"\ud83c"', r'"\udf0d"', '"\n"', r'"\x"']),
        ({"type": "string", "maxLength": 1}, [r'"\ud83c\udf0d"', '"🌍"'], ['"ab"']),
        ({"type": "number"}, ["-0", "1e300", "1.5E-7", "12e3"], ["1e400", "01", "1.", "9" * 400]),
        ({"type": "number", "exclusiveMaximum": 1}, ["0.9999999999999999"], ["0.99999999999999999", "1.0", "1e0"]),
        (
            {"type": "number", "exclusiveMinimum": 0},
            ["1e-300", "0.001"],
            ["0", "-0.0", "1e-400", "0." + "0" * 400 + "1"],
        ),
        ({"type": "number", "minimum": 0.1, "maximum": 0.3}, ["0.1", "0.30"], ["0.31", "0.09"]),
        ({"type": "number", "minimum": 2**53 + 1}, [str(2**53 + 1)], [f"{2**53 + 1}.0"]),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, ["2"], ["1"]),
        ({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 1}, ["0.2", "0.3", "1", "1.0"], ["0.25"]),
        ({"type": "integer", "multipleOf": 86400}, ["0", "-172800"], ["8640", "00"]),
        ({"properties": {"a": {"type": "null"}}}, ['{"a":null,"b":1}'], ['{"a":null,"a":1}', r'{"\u0061":1}']),
        ({"type": "string", "format": "date"}, ['"2000-02-29"'], ['"1900-02-29"', '"2001-04-31"', '"0000-01-01"']),
    ],
)
def test_only_what_every_reader_takes_as_valid_is_allowed(schema, good, bad):
    format = compiled(schema)
    assert [text for text in good + bad if accepts(format, text)] == good


def test_a_plain_number_is_allowed_exactly_when_it_is_valid():
    rng = random.Random(0)
    for _ in range(25):
        low = rng.randint(-1200, 1200) / rng.choice([1, 8, 100])
        schema = {"type": rng.choice(["number", "integer"])} | rng.choice(
            [{}, {}, {"multipleOf": 3}, {"multipleOf": 0.25}]
        )
        schema[rng.choice(["minimum", "exclusiveMinimum"])] = low
        schema[rng.choice(["maximum", "exclusiveMaximum"])] = high = low + rng.choice([4, 10.5, 995])
        format, validator = compiled(schema), jsonschema.Draft202012Validator(schema)
        for value in (edge + n / 4 for edge in (low, high, int(low), int(high), 0) for n in range(-5, 6)):
            value = int(value) if value == int(value) else value
            assert accepts(format, str(value)) == validator.is_valid(value), (schema, value)


@pytest.mark.parametrize(
    ("kind", "source"), [("json_schema", '{"type": "null"}'), ("regex", "null"), ("grammar", 'root ::= "null"')]
)
def test_a_byte_order_mark_is_tolerated(kind, source):
    assert accepts(compile_format(Format(kind, "\ufeff" + source)), "null")


CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {n: {"type": "array", "items": {"$ref": f"#/$defs/{(n + 1) % 1000}"}} for n in range(1000)},
}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"items": {"unevaluatedItems": False}, "x-guidance": {"lenient": True}}, "keyword unevaluatedItems"),
        ({"contains": {}, "maxContains": 2}, "maxContains"),
        ({"type": "object", "minProperties": 100}, "minProperties"),
        ({"type": "array", "uniqueItems": True, "minItems": 1000}, "minItems"),
        ({"type": "array", "uniqueItems": True, "minItems": 3, "items": {"type": "boolean"}}, "no document satisfies"),
        ({"allOf": [{"if": {"required": [f"a{n}"]}, "then": {"required": ["b"]}} for n in range(12)]}, "alternatives"),
        ({"pattern": r"(a)\1"}, "backreference"),
        ({"pattern": "("}, "not a valid regular expression"),
        ({"$ref": "other.json#/a"}, "remote"),
        ({"$ref": "#/$defs/missing"}, "points at no schema"),
        ({"anyOf": [{"$ref": "#"}, {}]}, "cycle"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no document satisfies"),
        ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no document satisfies"),
        (False, "no document satisfies"),
        ({"type": "text"}, "type is"),
        ({"minLength": "3"}, "minLength is"),
        ({"type": "array", "minItems": 10**9}, "minItems"),
        ({"const": "\ud800"}, "surrogate"),
        ([], "an object or a boolean"),
        ('{"type": ', "not valid JSON"),
        ('{"maximum": 1e999}', "finite"),
        (CHAIN, "rules in a chain"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        pytest.param(" " * (MAX_SOURCE_CHARACTERS + 1), "over the limit", id="long"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(schema, words):
    with pytest.raises(InvalidRequest, match=rf"^format\.json_schema: .*{words}") as refusal:
        compile_format(Format("json_schema", schema if isinstance(schema, str) else json.dumps(schema)))
    assert len(str(refusal.value)) < 300

"""Whatever the model does, the document closes, is valid, and is within the budget."""

import json
import pickle
import random

import jsonschema
import pytest

from stopping.errors import InvalidRequest
from stopping.formats import Document, FormatVocabulary
from stopping.formats.limits import MAX_NESTING
from stopping.formats.walker import Walker
from stopping.text.vocabulary import Vocabulary
from tests.stopping.formats import schemas
from tests.stopping.formats.checkers import FORMAT_CHECKER, DecimalValidator
from tests.stopping.formats.driving import (
    accepts,
    after,
    allowed,
    compiled,
    land,
    land_badly,
    single_bytes,
    smol,
    sweep,
    tokenizer,
    troublemaker,
)

ITEMS = {
    "type": "object",
    "properties": {"items": {"type": "array", "items": {"type": "string"}}, "n": {"type": "integer"}},
    "required": ["items", "n"],
    "additionalProperties": False,
}


@sweep(range(40), range(40, 1500))
def test_every_walk_ends_in_a_valid_document_and_first_plans_are_short(seeds):
    short = 0
    for seed in seeds:
        rng = random.Random(seed)
        schema, shortest = schemas.generate(rng)
        validator = DecimalValidator(schema, format_checker=FORMAT_CHECKER)
        validator.validate(shortest)
        format, text = compiled(schema), schemas.compact(shortest)
        assert accepts(format, text), seed
        short += len(Document(format, smol()).plan()) <= 2 * len(tokenizer().encode(text).ids)
        for spare in (0, rng.randint(1, 8), rng.randint(9, 60)):
            validator.validate(json.loads(land_badly(format, rng, spare)))
    assert short >= 0.95 * len(seeds)


@sweep(range(2000, 2025), range(2025, 2400))
def test_masks_and_plans_agree_on_every_byte(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        format = compiled(schemas.generate(rng)[0])
        document, walker = Document(format, single_bytes()), Walker(format.outline, b"")
        state = walker.start
        for _ in range(80):
            assert list(allowed(document)) == [b for b in range(256) if walker.advance(state, bytes([b]))], seed
            assert document.may_end == (walker.closing(state) == b""), seed
            if document.complete:
                break
            byte = troublemaker(document, single_bytes(), rng)
            document.push(byte)
            state = walker.advance(state, bytes([byte]))


def test_a_replay_on_another_replica_has_the_same_mask_and_plan():
    for seed in range(15):
        rng = random.Random(seed)
        format = compiled(schemas.generate(rng)[0])
        first, second = Document(format, smol()), Document(pickle.loads(pickle.dumps(format)), smol())
        for _ in range(25):
            if first.complete:
                break
            token = troublemaker(first, smol(), rng)
            token = token if first.fits(token, 10**6) and rng.random() < 0.7 else (first.plan() or [token])[0]
            first.push(token)
            second.push(token)
        assert (first.mask(), first.plan(), first.pointer()) == (second.mask(), second.plan(), second.pointer())


@pytest.mark.parametrize("budget", range(20, 50))
def test_the_model_keeps_its_choice_for_as_long_as_a_plan_fits(budget):
    script = ('{"items":["ab","c\\"d","é\\n",' + '"x",' * 8).encode()
    document, wanted = after(compiled(ITEMS), ""), iter(script)
    text = land(document, single_bytes(), budget, lambda: next(wanted))
    jsonschema.validate(json.loads(text), ITEMS)
    assert text.startswith(script[: budget - 13].decode(errors="ignore"))


def test_a_document_that_just_fits_is_left_alone():
    text = '{"items":["a"],"n":12}'
    document = after(compiled(ITEMS), "")
    assert land(document, single_bytes(), len(text), iter(text.encode()).__next__) == text
    assert document.complete


@pytest.mark.parametrize(
    ("schema", "begun", "closing"),
    [
        ({"type": "string"}, b'"\xf0\x9f', b'\x80\x80"'),
        ({"type": "string"}, b'"\\ud83c', b'\\udc00"'),
        ({"type": "string", "minLength": 3}, b'"\\', b'"aa"'),
        ({"type": "string", "pattern": "^(ab)+$", "minLength": 3, "maxLength": 5}, b'"a', b'bab"'),
        ({"type": "integer", "minimum": 1300, "maximum": 1400}, b"14", b"00"),
        ({"type": "integer", "multipleOf": 7}, b"13", b"3"),
        ({"type": "number", "exclusiveMinimum": 0}, b"0.00", b"1"),
        ({"enum": ["reddish", "redo"]}, b'"re', b'do"'),
        (ITEMS, b'{"it', b'ems":[],"n":0}'),
    ],
)
def test_closing_works_from_the_middle_of_anything(schema, begun, closing):
    assert bytes(after(compiled(schema), begun).plan()) == closing


@pytest.mark.parametrize("begun", ['{"ab":1,"ab', '{"":1,', '{"é":1,"\\u00e9'])
def test_closing_does_not_overwrite_a_member(begun):
    text = begun + bytes(after(compiled({"type": "object"}), begun).plan()).decode()
    assert len(json.loads(text)) == 2


def test_two_hundred_required_items_have_a_plan():
    schema = {"type": "array", "items": ITEMS, "minItems": 200}
    jsonschema.validate(json.loads(land_badly(compiled(schema), random.Random(0), 30)), schema)


def test_nesting_stops_before_a_parser_would_overflow():
    document = after(compiled({}), "")
    text = land(document, single_bytes(), 4 * MAX_NESTING, lambda: ord("["))
    assert text == "[" * MAX_NESTING + "]" * MAX_NESTING


def test_unions_that_look_alike_at_every_level_do_not_multiply():
    pair = [{"type": "array", "prefixItems": [{"$ref": "#"}, {"const": n}], "minItems": 2} for n in (1, 22)]
    assert bytes(after(compiled({"anyOf": [*pair, {"type": "null"}]}), "[" * 60).plan()) == b"null" + b",1]" * 60


def test_reserved_tokens_are_in_no_mask_and_no_plan():
    schema = {"type": "array", "prefixItems": [{"type": "string", "minLength": 2}, {"type": "integer"}], "minItems": 2}
    document = Document(compiled(schema), single_bytes(), frozenset(b"a0 "))
    assert ord(" ") not in allowed(document)
    assert not document.allows(ord(" "))
    assert bytes(document.plan()) == b'["11",1]'
    assert Document(compiled(schema), single_bytes(), frozenset(b"]")).plan() is None


def test_a_token_that_needs_a_missing_byte_does_not_fit():
    vocabulary = FormatVocabulary(Vocabulary([b'"', b"a", b"\xc3", b"", b"<s>"], special=[4]))
    document = Document(compiled({"type": "string"}), vocabulary)
    document.push(0)
    assert document.mask() == bytes([0b111, 0, 0, 0])
    assert document.fits(1, 100)
    assert not document.fits(2, 100)


def test_every_tokenization_of_fixed_text_is_allowed():
    document = Document(compiled({"const": "information"}), smol())
    document.push(smol().pieces.index(b'"'))
    assert {b"i", b"in", b"inform", b"information"} <= {smol().pieces[token] for token in allowed(document)}


@pytest.mark.parametrize("token", [ord("x"), 255, 256, -1, 10**12])
def test_a_token_that_is_not_allowed_is_refused_and_changes_nothing(token):
    document = after(compiled(ITEMS), "{")
    assert not document.fits(token, 100)
    with pytest.raises(InvalidRequest, match=r"format\.json_schema"):
        document.push(token)
    assert bytes(document.plan()) == b'"items":[],"n":0}'


def test_a_root_number_may_end_before_it_is_complete():
    format = compiled({"type": "integer", "maximum": 99})
    assert (after(format, "1").may_end, after(format, "1").complete) == (True, False)
    assert after(format, "12").complete


@pytest.mark.parametrize(
    ("begun", "refused", "pointer"),
    [
        ('{"items":["a","b', "c", "/items/1"),
        ('{"items":["a"', ",", "/items"),
        ('{"items":[', '"', "/items"),
        ('{"items":["a",', " ", "/items/1"),
        ('{"items":[]', " ", "/n"),
        ('{"ite', None, "/items"),
        ('{"items":[],"n":130', "0", "/n"),
        ('{"items":[],"n":130', None, "/n"),
        ('{"items":[],"n":130', ",", ""),
        ('{"items":[],"n":130,"a/~":[1', "2", "/a~1~0/0"),
        ('{"items":[],"n":130,"a":[true', None, "/a"),
        ("", " ", ""),
    ],
)
def test_the_pointer_names_the_first_value_that_is_cut_or_filled_in(begun, refused, pointer):
    document = after(compiled(ITEMS | {"additionalProperties": True}), begun)
    assert document.pointer(refused and ord(refused)) == pointer


def test_a_tokenizer_without_fixed_bytes_is_refused():
    with pytest.raises(InvalidRequest, match="format needs a tokenizer"):
        FormatVocabulary(Vocabulary([b"a"], decode=lambda tokens: ""))

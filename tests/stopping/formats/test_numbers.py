"""Which spellings of numbers are allowed, held against decimal arithmetic."""

import json
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from stopping.formats.automaton import determinize
from stopping.formats.numbers import Bounds, number_regex
from stopping.formats.regexes import RegexTable
from stopping.formats.scalars import Text
from tests.stopping.formats.driving import accepts, compiled, land_badly, single_bytes


def numbers(bounds):
    regexes = RegexTable()
    regex = number_regex(regexes, bounds)
    return Text(regex, determinize(regexes, regex))


def is_valid(bounds, text):
    value = Fraction(text)
    for bound, sign in ((bounds.lower, 1), (bounds.upper, -1)):
        if bound and ((gap := sign * (value - Fraction(repr(bound[0])))) < 0 or (bound[1] and gap == 0)):
            return False
    if bounds.integer and not text.lstrip("-").isdigit():
        return False
    if any(value % Fraction(repr(step)) for step in bounds.multiples):
        return False
    return all(value % Fraction(repr(step)) for step in bounds.non_multiples)


def wander(text, rng):
    scan, written = text.start, b""
    for byte in rng.choices(b"-0000123456789999..e", k=rng.randrange(40)):
        if following := text.step(scan, byte):
            scan, written = following, written + bytes([byte])
    return (written + text.ending(scan, b"")).decode()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, "19.99 0.07 4.35 19.90 19.900 -0.29 7 9999999999999.99", "19.991 0.001 1.234e1 1."),
        ({"multipleOf": 0.01}, "99999999999999.9 999999999999999", "99999999999999.99"),
        ({"multipleOf": 0.01, "minimum": 0.07, "maximum": 0.3}, "0.07 0.3 0.30", "0.06 0.31"),
        ({"multipleOf": 0.1, "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.4}, "0.2 0.3", "0.1 0.4 0.25"),
        ({"multipleOf": 0.05}, "0.15 1.1 19.95", "0.16"),
        ({"multipleOf": 2.5}, "7.5 10 10.0 -2.50", "7 7.25"),
        ({"multipleOf": 1e-8}, "0.00000001 1e-08 2.5E-7 12391239123.5", "1e-9 1.5e-8 0.000000015"),
        ({"multipleOf": 1e-8, "type": "integer"}, "12391239123 " + "9" * 30, "0.5"),
        ({"multipleOf": 0.123456789, "type": "integer"}, "0 123456789 -246913578", "1"),
        pytest.param(
            {"multipleOf": 997, "minimum": 0}, "0 997 997.0 996999003", "998 996999004", marks=pytest.mark.slow
        ),
        ({"multipleOf": 997, "minimum": 10**12, "maximum": 10**12 + 10**5}, "1000000000916", "1000000000918"),
        ({"multipleOf": 1 / 3, "maximum": 1}, "0 0.3333333333333333 0.6666666666666666", "0.3 1"),
        ({"multipleOf": 86400}, "1700006400 -86400", "8640 1700006401"),
        ({"multipleOf": 1000000}, "3000000 1700000000000000000", "300000 3000001"),
        ({"multipleOf": 0.5, "minimum": 1e20}, "100000000000000000001", "100000000000000000000.5"),
        ({"multipleOf": 0.01, "enum": [19.99, 0.001]}, "19.99", "0.001"),
        ({"minimum": 2e-5, "maximum": 5e-3}, "2e-5 2e-05 3e-4 5e-3 4.99E-3 5.0e-3", "1.9e-5 5.01e-3 1e-2"),
        ({"minimum": -5e6, "exclusiveMaximum": 1e6}, "-5e6 -2.5e+06 9.9e5", "-5.1e6 1e6 9.99999999999999999e5"),
    ],
)
def test_a_valid_number_comes_through_and_lands(schema, good, bad):
    schema = {"type": "number"} | schema
    format, rng = compiled(schema), random.Random(0)
    assert [text for text in f"{good} {bad}".split() if accepts(format, text)] == good.split()
    for spare in (0, 3, 20):
        text = land_badly(format, rng, spare, single_bytes())
        assert "multipleOf" not in schema or Fraction(text) % Fraction(repr(schema["multipleOf"])) == 0


def test_a_number_is_allowed_exactly_when_it_is_valid():
    rng = random.Random(0)
    steps = [0.01, 0.05, 0.1, 0.25, 0.3, 1, 1.0, 1.5, 2, 3, 20, 1e-4]
    for _ in range(60):
        low = round(rng.randint(-1200, 1200) / rng.choice([1, 8, 100, 10_000]), 4)
        high = round(low + rng.choice([0.07, 4, 10.5, 995]), 4)
        bounds = Bounds(
            rng.choice([None, (low, False), (low, True)]),
            rng.choice([None, (high, False), (high, True)]),
            tuple(rng.sample(steps, rng.choice([0, 0, 1, 1, 2]))),
            rng.random() < 0.2,
            tuple(rng.sample(steps, rng.choice([0, 0, 1, 2]))),
        )
        text = numbers(bounds)
        for edge in (low, high, int(low), int(high), 0, 600):
            for unit in ("1", "0.25", "0.01", "0.00005"):
                for value in (Decimal(repr(edge)) + n * Decimal(unit) for n in range(-4, 5)):
                    for spelling in (f"{value:f}", f"{value.normalize():f}"):
                        valid = is_valid(bounds, spelling)
                        assert text.automaton.matches(spelling) == valid, (bounds, spelling)
                        assert bounds.integer or bounds.admits(json.loads(spelling)) == valid
        for _ in range(30 * text.possible):
            spelling = wander(text, rng)
            assert is_valid(bounds, spelling), (bounds, spelling)
            assert bounds.admits(json.loads(spelling)), (bounds, spelling)


def test_a_number_that_is_no_integer_is_not_read_as_one():
    matches = numbers(Bounds(non_multiples=(1,))).automaton.matches
    good, bad = ["1.5", "-0.001", "1e-07", "1.00000000000001"], ["1", "1.0", "1e2", "1.00000000000000001", "-0.0"]
    assert list(filter(matches, good + bad)) == good

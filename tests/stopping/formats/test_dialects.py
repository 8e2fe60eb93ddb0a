"""A schema's pattern is ECMAScript's. A regex format is Python's."""

import random
import re
from itertools import product

import pytest

from stopping.formats import Format, compile_format
from tests.stopping.formats.driving import accepts, compiled, land_badly, single_bytes
from tests.stopping.formats.test_patterns import matcher


@pytest.mark.parametrize(
    ("pattern", "narrow", "only_wide", "neither"),
    [
        ("^.$", ["a", "\x85", "🐲"], ["\r", "\u2028", "\u2029"], ["\n"]),
        ("^(?!.)", ["\n"], ["\r"], ["a"]),
        (r"a\b", ["a", "a-", "a—"], ["aé"], ["ab"]),
        (r"(?<!\w)a", ["a", "-a"], ["éa"], ["ba"]),
        (r"^\B", ["-"], ["", "é"], ["a"]),
        ("(?s)^.$", ["\r", "\n"], [], []),
        ("^[^]$", ["\n", "é"], [], ["", "ab"]),
        ("^[^]+[0-9]$", ["a]1"], [], ["a"]),
        ("^[^]]$", ["a"], [], ["]", "a]"]),
        ("^(a[]|b)$", ["b"], [], ["a", "a[]"]),
        (r"^\cC[\cj]$", ["\x03\n"], [], ["cCc"]),
        (r"^[\w-.]+$", ["a-."], [], [","]),
        (r"^[+-\d]$", ["+", "-", "7"], [], [","]),
        (r"^\ud83d\udc32$", ["🐲"], [], ["🐉"]),
        (r"^[^\ud83d\udc00-\ud83d\udc32]$", ["a"], [], ["🐲", "🐉"]),
        ("^[[a||b&&+--]$", ["[", "|", "&", ","], [], ["c"]),
        (r"^\p{Letter}\p{digit}\p{gc=Lu}\P{ASCII}\p{LC}$", ["π৪Aéa"], [], ["π৪Aaa"]),
        (r"^[\P{Any}a]\p{Any}$", ["a\n"], [], ["b\n"]),
    ],
)
def test_a_schema_s_pattern_means_what_it_does_in_ecmascript(pattern, narrow, only_wide, neither):
    texts = narrow + only_wide + neither
    assert list(filter(matcher(pattern, whole=False), texts)) == narrow
    assert list(filter(matcher(pattern, whole=False, wide=True), texts)) == narrow + only_wide


def test_only_a_schema_s_dot_stops_at_a_carriage_return():
    assert accepts(compile_format(Format("regex", "..")), "\r\u2028")
    format = compiled({"type": "string", "pattern": "^.$"})
    assert [text for text in ('"a"', r'"\r"', '"\u2028"', r'"\u2029"') if accepts(format, text)] == ['"a"']


@pytest.mark.parametrize(
    "pattern",
    [
        "^((?!ab).)*$",
        "^(?:(?!aa)(?=.a|.b|.$)[^,]){2,20}$",
        "a((?!b,)[^a])+$",
        "^(a*(,|$))*$",
        "^([^,]+(,|$)){3,}$",
        "^(a?$|^|b){3,}$",
        "^((^|,)a)+b",
        "^(a$|\n|b)*$",
        "^((?=.b|b).){2}",
        r"\ba+\b",
        r"^,*\b.*a\B.?",
        "^(?!,)[ab,]{1,4}(?<!,)$",
        r"a?(?<=[^b])(\b,|b){2}",
    ],
)
def test_anchors_and_lookarounds_match_as_in_python(pattern):
    texts = ["".join(text) for length in range(6) for text in product("ab,\n", repeat=length)]
    ends_only_at_the_end = pattern.replace("$", r"\Z")
    for judge, wide in ((ends_only_at_the_end, False), (pattern, True)):
        matches = matcher(pattern, whole=False, wide=wide)
        assert list(filter(matches, texts)) == list(filter(re.compile(judge).search, texts))
    format, rng = compile_format(Format("regex", pattern)), random.Random(0)
    for spare in (0, 4, 12):
        assert re.fullmatch(pattern, land_badly(format, rng, spare, single_bytes()))
